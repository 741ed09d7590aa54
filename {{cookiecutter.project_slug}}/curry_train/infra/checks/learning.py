"""What the optimizer's first steps do."""

import math

import torch
import torch.nn.functional as F

from ..findings import Findings, Skip, check, error, warning
from ..probe import Probe
from ..probe.summary import rms
from . import some
from .signal import SILENCERS, UPSTREAM

HALF = (torch.float16, torch.bfloat16)
SCALE = (*UPSTREAM, "exploding_signal", "no_prior_bias", "loss_sign", "loss_degenerate", "not_in_optimizer")


@check(explained_by=["scheduler_not_linked"])
def learning_rate_zero(probe: Probe) -> Findings:
    """The learning rate is zero over the whole schedule, or collapses at once."""
    if probe.resumed:
        raise Skip("the model is part-way through training")
    peaks = [max(rates[1:] or rates) for rates in zip(*probe.rates)]
    groups = [
        i for i, group in enumerate(probe.optimizer.param_groups) if peaks[i] <= 0 and group.get("lr") is not None
    ]
    if groups := [i for i in groups if any(p.requires_grad for p in probe.optimizer.param_groups[i]["params"])]:
        message = f"the learning rate never rises above zero in {len(probe.rates):,} steps of the schedule"
        report = error if max(peaks) <= 0 else warning
        yield report(message, f"parameter group {some(groups)}", "check the rate, and the scheduler's number of steps")
    elif 0 < sum(probe.rates[:11][-1]) < 1e-8 * sum(peaks) and sum(probe.rates[-1]) < sum(probe.rates[10]):
        message = (
            f"the learning rate falls from {max(peaks):g} to {max(probe.rates[10]):.1e} in 10 steps of the schedule"
        )
        yield warning(message, type(probe.scheduler).__name__, "decay it more slowly")


@check
def low_precision(probe: Probe, lost: float = 0.5) -> Findings:
    """Half-precision weights round the optimizer's eps, or its updates, away."""
    help = "keep the weights in float32, and use torch.autocast"
    for group in probe.optimizer.param_groups:
        eps = group.get("eps")
        if isinstance(eps, float) and any(p.dtype == torch.float16 and p.requires_grad for p in group["params"]):
            if torch.tensor(eps).half() == 0 and not group.get("fused"):
                yield error(
                    f"the optimizer's eps, {eps:g}, is zero in float16, so it divides by zero", "optimizer", help
                )
                return
    half = [name for name, p in probe.parameters.items() if p.dtype in HALF]
    trial = probe.trial if half else None
    if trial and (moves := [trial.update[n][trial.gradient[n] != 0] for n in half if n in trial.update]):
        if (share := float((torch.cat(moves) == 0).float().mean())) > lost:
            dtype = str(probe.parameters[half[0]].dtype).removeprefix("torch.")
            yield warning(f"{dtype} precision rounds {share:.0%} of the updates away", some(half), help)


@check(explained_by=[*SCALE, *SILENCERS, "zero_gradient"])
def weight_decay(probe: Probe, largest_share: float = 0.005) -> Findings:
    """Weight decay, or a penalty in the loss, outweighs the gradient."""
    help = "lower it; 0.01 to 0.1 suits AdamW, and 1e-4 suits SGD and Adam"
    for group, rates in zip(probe.optimizer.param_groups, zip(*probe.rates)):
        if (decay := group.get("weight_decay") or 0) * max(rates) > largest_share and decay > 0.1:
            message = f"weight decay {decay:g} takes {decay * max(rates):.1%} off every weight in each step"
            yield warning(message, "optimizer", help)
            return
    trial = probe.trial
    weights = [
        name
        for name in trial.update
        if probe.parameters[name].ndim > 1 and trial.gradient[name].count_nonzero() > len(trial.gradient[name]) / 2
    ]
    inward = [
        name for name in weights if F.cosine_similarity(trial.update[name], -trial.start[name].float(), dim=0) > 0.6
    ]
    if len(inward) > len(weights) / 2 and sum(len(trial.start[name]) for name in inward) > 100:
        message = f"weight decay or a regularization penalty outweighs the data: {len(inward)} of {len(weights)} weights only shrink"
        yield warning(message, some(inward), help)


@check(explained_by=[*SCALE, "low_precision", "weight_decay"])
def learning_rate_diverges(probe: Probe, growth: float = 10.0) -> Findings:
    """The loss blows up at the schedule's peak learning rate."""
    chance = sum(term.blank_loss for term in probe.terms if term.reduced and term.kind != "values")

    def blown(losses: list[float], usual: float = 0.0) -> bool:
        limit = growth * max(chance, abs(probe.loss), abs(losses[0]), usual, 1e-2)
        if probe.trained and 0 < probe.loss < 0.7 * chance:  # to fall behind chance is to lose what it knew
            limit = max(1.2 * chance, 2 * losses[0], 2 * usual)
        return not all(loss < limit for loss in losses)

    if probe.resumed:
        raise Skip("the model is part-way through training")
    peak = max(map(max, probe.rates))
    if (not probe.costly or blown(probe.trial.losses)) and blown(losses := probe.rehearsal.losses):
        untrained = [abs(float(run.result.detach())) for run in probe.other_runs(len(losses))]
        if blown(losses, max(untrained, default=0.0)) and math.isfinite(sum(untrained)):  # and not just a hard batch
            worst = max(losses, key=lambda loss: loss if math.isfinite(loss) else math.inf)
            message = f"the learning rate, {peak:g}, is too high: the loss diverges from {losses[0]:.3g} to {worst:.3g}"
            certain = not math.isfinite(worst) and max(probe.rates[0]) == peak
            yield (error if certain else warning)(f"{message} in {len(losses)} steps", "optimizer", "lower it tenfold")


@check(
    explained_by=[*SCALE, *SILENCERS, "learning_rate_zero", "low_precision", "learning_rate_diverges", "zero_gradient"]
)
def update_size(probe: Probe, smallest: float = 1e-6, largest: float = 1e3) -> Findings:
    """A step changes the weights by too little or too much, relative to their size."""
    peak, trial = max(map(max, probe.rates)), probe.trial
    sizes = {
        name: size
        for name in trial.update
        if probe.parameters[name].ndim > 1 and (size := rms(trial.start[name])) > 1e-4
    }
    ratios = {name: rms(trial.update[name]) / size for name, size in sizes.items()}
    if not ratios or probe.resumed:
        return
    name = max(ratios, key=lambda name: ratios[name])
    if not smallest <= ratios[name] <= largest:
        verdict, help = (
            ("too low", "raise it; a LambdaLR multiplies the base rate")
            if ratios[name] < smallest
            else ("too high", "lower it")
        )
        message = f"the learning rate, {peak:g}, is {verdict}: the largest update is {ratios[name]:.1e} of its weight"
        yield warning(message, name, help)


BLOCKERS = ("update_size", "ignored_input", "no_gradient", "unregistered_parameters", "output_range", "examples_mix")


@check(explained_by=[*BLOCKERS, *SCALE, *SILENCERS, "zero_gradient", "weight_decay", "learning_rate_zero"])
def overfit_one_batch(probe: Probe, least_drop: float = 0.2) -> Findings:
    """The model cannot lower the loss on a few examples, with the user's optimizer or with Adam."""

    def drop(losses: list[float]) -> float:
        return (losses[0] - min(losses)) / max(abs(losses[0]), 1e-12)

    losses = probe.measurements["overfit"] = probe.trial.losses
    if drop(losses) >= least_drop or probe.trained:
        return
    if not probe.terms and min(losses) != max(losses):
        raise Skip("the loss has no known floor to reach")
    if probe.costly and losses[-1] < losses[0]:
        raise Skip("the model is too costly to train far here, and its loss does fall")
    losses = probe.measurements["overfit"] = probe.overfit(False).losses
    if drop(losses) < least_drop and losses[0] - min(losses) < least_drop * (losses[0] - _least_loss(probe)):
        message = f"the model cannot overfit a few examples: the loss goes from {losses[0]:.4g} to {min(losses):.4g}"
        help = "check that the inputs differ, and that enough of the model is trainable"
        yield warning(f"{message} in {len(losses)} steps", "model", help)


def _least_loss(probe: Probe) -> float:
    """What the loss could reach if the heads were free to give anything. Soft targets keep it above zero."""
    trace = probe.run(probe.few(4 if probe.costly else 8))
    free = [head.out.detach().float().clone().requires_grad_() for head in trace.heads]
    if not free:
        return 0.0
    optimizer, least = torch.optim.Adam(free, lr=0.1), math.inf
    for _ in range(60):
        loss = trace.replay(zip((head.out for head in trace.heads), free))(trace.result)
        least = min(least, float(loss.detach()))
        if loss.requires_grad:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return least
