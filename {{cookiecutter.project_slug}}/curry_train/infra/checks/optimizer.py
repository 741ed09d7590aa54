"""The optimizer's settings, and the size of its updates."""

from collections import Counter

import torch
import torch.nn.functional as F

from ..core.errors import some
from ..findings import Findings, Skip, check, error, warning
from ..probe import Probe
from ..probe.summary import rms
from .signal import SIGNAL

SCALE = (*SIGNAL, "no_prior_bias", "loss_sign", "loss_degenerate", "not_in_optimizer", "optimizer_settings")


@check
def optimizer_settings(probe: Probe) -> Findings:
    """A parameter is listed twice, or eps or momentum has a value that cannot work."""
    counts = Counter(probe.optimized)
    if twice := [name for name, p in probe.parameters.items() if counts[p] > 1]:
        yield warning("a parameter is in the optimizer twice, so it is updated twice", some(twice), "list it once")
    for group in probe.optimizer.param_groups:
        eps = group["eps"] if isinstance(group.get("eps"), float | int) else 1e-3
        if eps > 1 or group.get("momentum", 0) >= 1:
            setting = f"eps, {eps:g}, swamps every update" if eps > 1 else "momentum is 1 or more, so updates only grow"
            yield warning(f"the optimizer's {setting}", "optimizer", "use the default")
            return
        if torch.tensor(eps).half() == 0 and not group.get("fused"):
            if any(p.dtype == torch.float16 and p.requires_grad for p in group["params"]):
                message = f"the optimizer's eps, {eps:g}, is zero in float16, so it divides by zero"
                yield error(message, "optimizer", "keep the weights in float32, and use torch.autocast")
                return


@check(explained_by=["scheduler_not_linked"])
def learning_rate_zero(probe: Probe) -> Findings:
    """The learning rate is zero over the whole schedule, or collapses at once."""
    if probe.resumed:
        raise Skip("the model is part-way through training")
    rates, help = probe.rates, "check the rate, and the scheduler's number of steps"
    peaks = [max(each[1:] or each) for each in zip(*rates)]
    live = [g.get("lr") is not None and any(p.requires_grad for p in g["params"]) for g in probe.optimizer.param_groups]
    if groups := [index for index, peak in enumerate(peaks) if peak <= 0 and live[index]]:
        message = "the learning rate is zero" + f" at each of the next {len(rates) - 1:,} steps" * (len(rates) > 1)
        yield (warning if max(map(max, rates)) > 0 else error)(message, f"parameter group {some(groups)}", help)
    elif len(rates) > 11 and sum(rates[-1]) < sum(rates[10]) < 1e-8 * sum(peaks):
        message = f"the learning rate falls from {max(rates[0]):g} to {max(rates[10]):.1e} in 10 steps of the schedule"
        yield warning(message, type(probe.scheduler).__name__, help)


@check(explained_by=["optimizer_settings", "learning_rate_zero"])
def low_precision(probe: Probe, lost: float = 0.5) -> Findings:
    """Half-precision weights round their updates away."""
    half = [name for name, p in probe.parameters.items() if p.dtype in (torch.float16, torch.bfloat16)]
    if not probe.optimizer or not half:
        return
    moves = [update[probe.trial.gradient[name] != 0] for name, update in probe.trial.update.items() if name in half]
    if moves and (share := float((torch.cat(moves) == 0).float().mean())) > lost:
        message = f"{str(probe.parameters[half[0]].dtype)[6:]} precision rounds {share:.0%} of the updates away"
        yield warning(message, some(half), "keep the weights in float32, and use torch.autocast")


@check(explained_by=SCALE)
def weight_decay(probe: Probe, largest_share: float = 0.005) -> Findings:
    """Weight decay, or a penalty in the loss, outweighs the gradient."""
    help = "lower it; 0.01 to 0.1 suits AdamW, and 1e-4 suits SGD and Adam"
    for group, rates in zip(probe.optimizer.param_groups, zip(*probe.rates)):
        if (decay := group.get("weight_decay") or 0) * max(rates) > largest_share and decay > 0.1:
            message = f"weight decay {decay:g} takes {decay * max(rates):.1%} off every weight in each step"
            yield warning(message, "optimizer", help)
            return
    trial = probe.trial
    matrices = {name: g for name, g in trial.gradient.items() if probe.parameters[name].ndim > 1}
    fed = [name for name, g in matrices.items() if g.count_nonzero() > len(g) / 2]
    inward = [name for name in fed if F.cosine_similarity(trial.update[name], -trial.start[name].float(), dim=0) > 0.6]
    if len(inward) > len(fed) / 2 and sum(len(trial.start[name]) for name in inward) > 100:
        message = "weight decay or a regularization penalty outweighs the data"
        yield warning(f"{message}: {len(inward)} of {len(fed)} weights only shrink", some(inward), help)


@check(explained_by=[*SCALE, "learning_rate_zero", "low_precision", "learning_rate_diverges"])
def update_size(probe: Probe, smallest: float = 1e-6, largest: float = 1e3) -> Findings:
    """A step changes the weights by too little or too much, relative to their size."""
    peak, trial = max(map(max, probe.rates)), probe.trial
    sizes = {name: rms(trial.start[name]) for name in trial.update if probe.parameters[name].ndim > 1}
    ratios = {name: rms(trial.update[name]) / size for name, size in sizes.items() if size > 1e-4}
    if ratios and not probe.resumed and not smallest <= (ratio := max(ratios.values())) <= largest:
        message = f"the learning rate, {peak:g}, is too {'low' if ratio < smallest else 'high'}"
        help = "aim for about 1e-3; mind that a LambdaLR multiplies the base rate"
        yield warning(f"{message}: the largest update is {ratio:.1e} of its weight", "optimizer", help)
