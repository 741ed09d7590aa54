"""The loss before training, against the same loss on a prediction that knows nothing."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..findings import Finding, Findings, Skip, check, error, warning
from ..probe import Probe
from ..probe.summary import rms
from ..probe.terms import Term, find_terms
from ..probe.weights import looks_random, matrices

CAUSES = (
    *("data_not_finite", "loss_broadcast", "loss_over_one_class", "softmax_before_loss", "sigmoid_before_loss"),
    *("not_log_probabilities", "target_outside_domain", "output_range", "loss_sign", "loss_degenerate"),
    *("labels_not_shifted", "input_scale", "constant_target", "data_changes", "degenerate_norm", "dropout_rate"),
)


@dataclass
class Losses:
    measured: float
    blank: float  # of zero scores
    biased: float  # of the model's own mean scores
    built_in: float  # with every head's output at zero: what skip paths, margins and squashing leave
    targets: int

    def __add__(self, other: "Losses") -> "Losses":
        return Losses(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))


def _measure(term: Term) -> Losses:
    blank = built_in = term.blank_loss
    if term.heads and term.path != term.heads:
        with torch.no_grad():
            silent = term.trace.replay((head.out, torch.zeros_like(head.out)) for head in term.heads)
            built_in = term.loss(silent(term.scores))
    built_in = built_in if math.isfinite(built_in) else blank
    return Losses(term.own_loss, blank, term.loss(term.average), built_in, term.target.numel())


def _judged(term: Term) -> bool:
    """Distilled values and comparisons of two embeddings have no uninformed level."""
    return term.kind == "classes" or (term.supervised and (term.direct or not term.heads or term.kind == "binary"))


@check(explained_by=CAUSES)
def init_loss(probe: Probe, low: float = 0.7, warn_above: float = 1.5, error_above: float = 2.0) -> Findings:
    """The initial loss is far from an uninformed model's: ln C, ln 2, ln N, mean(y²), or H(p) with a prior bias."""
    if probe.resumed:
        raise Skip("the model is part-way through training")
    terms = [(index, term) for index, term in enumerate(probe.terms) if _judged(term)]
    if not math.isfinite(probe.loss) or not terms:
        raise Skip("the loss compares no head with a target, so it has no uninformed level")
    for index, term in terms:
        losses, runs = _measure(term), 1
        finding = _judge(probe, term, losses, runs, (low, warn_above, error_above))
        if finding and losses.targets < 64:  # a few targets can be unlucky
            for run in probe.other_runs(min(64 // losses.targets, len(probe.train.batches) - 1, 16)):
                if len(again := find_terms(run)) == len(probe.terms):
                    losses, runs = losses + _measure(again[index]), runs + 1
            finding = _judge(probe, term, losses, runs, (low, warn_above, error_above))
        if finding:
            yield finding
            return


def _judge(probe: Probe, term: Term, losses: Losses, runs: int, bands: tuple[float, float, float]) -> Finding | None:
    low, warn_above, error_above = bands
    measured, blank, biased, built_in = (value / runs for value in list(vars(losses).values())[:4])
    if not term.reduced and (blank <= 0 or measured < 0 or not math.isfinite(blank)):
        return None  # a density or a reward: its zero means nothing
    if probe.num_classes and term.kind == "classes":
        blank = built_in = blank * math.log(probe.num_classes) / math.log(max(term.classes, 2))
    expected, basis = blank, "a constant prediction"
    if term.kind != "values" and math.isclose(blank, math.log(probe.num_classes or term.classes), rel_tol=0.01):
        basis = f"ln {probe.num_classes or term.classes}"
    if 0 < biased < 0.85 * blank:
        expected, basis = biased, "the prior in the head's bias"
    elif built_in > 1.1 * blank and measured > blank:
        expected, basis = built_in, "the head's output at zero"
    name = "loss" if not term.reduced or math.isclose(term.own_loss, probe.loss, rel_tol=1e-3) else f"{term.name} term"
    if probe.terms[0] is term or "init_loss" not in probe.measurements:
        probe.measurements["init_loss"] = {"name": name, "measured": measured, "expected": expected, "basis": basis}
    ratio = measured / expected if expected > 0 else math.inf if measured else 0.0
    figures = f"the initial loss is {measured:.4g}, {ratio:.4g} times the expected {expected:.4g} ({basis})"
    where = term.heads[0].where if term.heads else term.op.where
    if probe.trained and not any(map(probe.is_fresh, term.heads)):
        return None
    if measured < 0:
        return error(f"{figures}: scores or targets lie outside the loss's domain", where, _DOMAIN)
    if ratio < 1e-4:
        return error(f"{figures}: the answer is given away, or there is nothing to predict", where, _LEAK)
    if ratio < low:
        explained = probe.trained or not term.direct or (term.kind == "values" and built_in < low * blank)
        message = f"{figures}: the untrained model already knows the targets, so the labels may leak into its input"
        return None if explained or losses.targets < 16 else warning(message, where, _LEAK)
    slack = 3 if term.heads and not term.direct else 1  # a temperature sharpens similarities on purpose
    if ratio <= warn_above * slack or (term.kind != "values" and measured - expected < 0.1 * blank):
        return None
    certain = ratio > error_above * slack * (5 if probe.trained else 1)  # trained features can be large
    cause, help = _why_high(probe, term, measured, biased, expected)
    return (error if certain else warning)(f"{figures}: {cause}", where, help)


_LEAK = "keep the target out of the inputs; if the weights are trained, pass pretrained=True"
_DOMAIN = "give the loss the kind of scores and targets that it documents"


def _why_high(probe: Probe, term: Term, measured: float, biased: float, expected: float) -> tuple[str, str]:
    if probe.num_classes and term.kind == "classes" and term.classes != probe.num_classes:
        return f"the head has {term.classes} outputs for {probe.num_classes} classes", "size the head from the data"
    sizes = [rms(op.sample) for op in probe.trace.layers if op.sample is not None]
    size = f"the scores are too large (rms {rms(term.scores.detach()):.3g})"
    if len(sizes) > 2 and sizes[-2] > 30 * sizes[0]:
        return f"{size}, as activations explode from rms {sizes[0]:.3g} to {sizes[-2]:.3g}", "use Kaiming, or init=auto"
    bias = max((rms(w.detach()) for head in term.heads for w in head.weights if w.ndim == 1), default=0.0)
    if biased - expected > 0.8 * (measured - expected) and bias > 0.3 * rms(term.scores.detach()):
        return f"{size}, as the head's bias is far from the prior", "start it at the prior; init=auto does"
    return size, "scale the head's weights down (std 0.02 for a tied embedding), or use init=auto"


def _entropy(shares: Tensor) -> float:
    return float(torch.special.entr(shares).sum())


@check(explained_by=[*CAUSES, "init_loss", "padding_in_loss", "sorted_data"])
def no_prior_bias(probe: Probe, share_of_loss: float = 0.3, spread: float = 300.0) -> Findings:
    """The labels are rare, or the targets far from zero, and the head's bias does not hold their prior."""
    for term in probe.terms:
        if not term.direct or not term.supervised or not probe.is_fresh(term.heads[0]) or not term.origin:
            continue
        target = (probe.train.values(term.field) if term.field else term.target.detach().flatten().cpu()).float()
        target = target[target.isfinite()]
        where, help = term.heads[0].where, "start the head's bias at the prior; init=auto does"
        if term.kind == "values" and term.field and len(target) > 1:
            mean, std, start = float(target.mean()), float(target.std()), float(term.scores.detach().mean())
            reach = 1.0 if term.heads[0].incoming is None else max(1.0, rms(term.heads[0].incoming))
            if term.reduced and std > spread * reach * max(1, term.gain):
                message = f"the targets' scale, mean {mean:.4g} and std {std:.4g}, is too large for the output to reach"
                yield warning(message, where, "standardize the targets")
            elif term.reduced and abs(mean - start) > max(std, 10):
                message = f"the targets have mean {mean:.4g} and std {std:.4g}, but the output starts at {start:.2g}"
                yield warning(message, where, f"standardize the targets, or {help}")
        elif term.reduced and all(term.op.kwargs.get(key) is None for key in ("weight", "pos_weight")):
            if term.labelled and term.field:
                shares = target[target != term.ignored].unique(return_counts=True)[1]
                shares = shares / shares.sum()
            elif term.kind == "binary" and (term.field or len(target) > 500):
                shares = torch.stack([target.mean(), 1 - target.mean()])
            else:
                continue
            best, blank = _entropy(shares), math.log(term.classes)
            skewed = 0 < best < share_of_loss * blank and shares.max() > 0.8
            if skewed and term.loss(term.average) > 0.8 * term.blank_loss:
                message = f"the labels are imbalanced ({shares.max():.1%} in one class) and the head has no prior bias"
                yield warning(f"{message}: it starts at {blank:.3g} where a constant scores {best:.3g}", where, help)


@check(explained_by=[*CAUSES, "labels_shifted_twice"])
def pretrained_not_loaded(probe: Probe, chance: float = 0.93) -> Findings:
    """Weights declared pretrained look freshly initialized, or the whole model scores at chance."""
    if probe.resumed:
        return
    help = "load with strict=True, after any re-initialization; list only the trained submodules in `pretrained`"
    whole = [t for t in probe.terms if t.direct and t.supervised and t.reduced and not probe.is_fresh(t.heads[0])]
    ratio = min((t.own_loss / max(t.blank_loss, 1e-12) for t in whole), default=math.nan)
    if ratio < chance:
        return
    for name, module in probe.declared.items():
        some = matrices(module, name)
        random = [n for n, p in some.items() if looks_random(p)]
        if sum(some[n].numel() for n in random) > sum(p.numel() for p in some.values()) / 2:
            message = f"{len(random)} of {len(some)} pretrained matrices tested look random: not loaded, or overwritten"
            yield warning(message, random[0], help)
            return
    if probe.declared and chance <= ratio < 1.25 and whole[0].kind != "values":
        message = f"the pretrained model scores at chance ({ratio:.2f} of an uninformed loss): is its head loaded?"
        yield warning(message, whole[0].heads[0].where, help)
