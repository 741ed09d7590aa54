"""The head's bias: the best constant prediction, which depends on the targets' marginal distribution alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..findings import Skip
from ..probe.scan import Scan
from ..probe.terms import Term

SMOOTHING = 0.5  # examples added to each class, so that an absent one gets a finite bias
LEAST_CLASS_WEIGHT = 1e-6  # the same for a class whose weight is zero
LEAST_MEAN = 1e-3  # and for the logarithm of a mean
ROUNDING = 1.001  # a loss within this factor of another is no higher
# In median deviations. A normal spread is 1.5 of them; one far above that comes from a few rare values.
USUAL_SPREAD = 2.0

BISECTIONS = 30
SATURATED = 30.0  # a bias at which any squashing activation has long been flat
REACH = 8.0  # the largest bias that leaves a sigmoid some gradient
BISECTION_TOLERANCE = 0.01


@dataclass
class Spread:
    """How far a regression head's targets lie from their mean, in the units of the head's output."""

    overall: float = 1.0  # the standard deviation
    usual: float = 1.0  # that of a usual batch, which is far less if the targets are nearly all the same


def target_spread(term: Term, scan: Scan) -> Spread:
    target = _targets_by_unit(term, scan)
    mean = target.nanmean(0)
    if not term.expects:
        mean_helps = term.loss(term.heads[0].fill(mean)) < ROUNDING * term.blank_loss
        if not mean_helps:
            return Spread()  # a hand-written loss that does not read the output as the target itself

    deviations = (target - mean).abs()
    overall = float(deviations.square().nanmean().sqrt())
    if not overall > 0:
        return Spread()
    by_unit = float(deviations.nanmedian(0).values.square().nanmean().sqrt())
    usual = min(overall, USUAL_SPREAD * by_unit) or overall
    gain = max(term.gain, 1.0)
    return Spread(overall / gain, usual / gain)


def prior_bias(term: Term, scan: Scan) -> Tensor:
    """The head output that gives the best constant scores, through whatever lies between the head and the loss."""
    head = term.heads[0]
    units = head.shape[head.axis]
    wanted = _best_scores(term, scan).nan_to_num().to(head.out.device)
    one_for_all = len(wanted) == 1 and term.kind != "classes"
    if len(wanted) != units and not one_for_all:
        raise Skip("the head's units are not the loss's classes")
    wanted = wanted.expand(units)

    if not term.expects and term.kind == "values":
        return _least_loss(term, wanted)
    if term.kind == "classes" or term.path == term.heads:
        return wanted
    if term.scores.numel() != head.out.numel():
        raise Skip("the loss takes only a part of the head's output")
    return _invert(term, wanted)


def _targets_by_unit(term: Term, scan: Scan) -> Tensor:
    """The training targets as [examples, head units], or as flat labels."""
    if term.labelled:
        labels = scan.values(term.field) if term.field else term.target.flatten().cpu()
        counted = (labels >= 0) & (labels < term.classes) & (labels != term.ignored)
        return labels[counted].long()

    target = term.target
    column = scan.column(term.field) if term.field else None
    if column is not None and column[0].numel() * len(target) == target.numel():
        target = column  # every example that was read, not just this batch's
    target = target.detach().float().cpu()

    head = term.heads[0]
    if term.target.numel() != head.out.numel():
        return target.reshape(-1, 1)
    as_output = target.reshape(-1, *head.shape[1:])
    return as_output.movedim(head.axis, -1).reshape(-1, head.shape[head.axis])


def _best_scores(term: Term, scan: Scan) -> Tensor:
    """For each unit, the constant score with the least loss, with class weights and label smoothing counted."""
    target = _targets_by_unit(term, scan)
    options = term.op.kwargs if term.expects else {}
    if term.kind == "values":
        return target.nanmedian(0).values if term.op.name == "l1_loss" else target.nanmean(0)

    if term.kind == "binary":
        positives = target.nansum(0) + SMOOTHING
        negatives = (1 - target).nansum(0) + SMOOTHING
        if options.get("pos_weight") is not None:
            positives = positives * options["pos_weight"].cpu().flatten()
        logits = (positives / negatives).log()
        return logits.sigmoid() if term.expects == "probabilities" else logits

    if options.get("log_target"):
        target = target.exp()
    counts = target.bincount(minlength=term.classes) if term.labelled else target.sum(0)
    counts = counts + SMOOTHING
    evenly = torch.tensor(1 / len(counts))
    shares = torch.lerp(counts / counts.sum(), evenly, options.get("label_smoothing", 0.0))
    if options.get("weight") is not None:
        shares = shares * options["weight"].cpu().clamp_min(LEAST_CLASS_WEIGHT)
    logits = shares.log()
    return logits - logits.mean()


def _least_loss(term: Term, mean: Tensor) -> Tensor:
    """A hand-written loss may read the output as the target's mean, or as something else, such as its logarithm."""
    candidates = [torch.zeros_like(mean), mean, mean.clamp_min(LEAST_MEAN).log()]
    losses = torch.tensor([term.loss(term.heads[0].fill(bias)) for bias in candidates])
    return candidates[int(losses.nan_to_num(torch.inf).argmin())]


def _invert(term: Term, wanted: Tensor) -> Tensor:
    """The bias that gives the wanted scores through any rising activation or rescaling, or zero if none does."""
    head = term.heads[0]

    def scores(bias: Tensor) -> Tensor:
        given = term.given(head.fill(bias)).reshape(head.shape).float()
        return given.movedim(head.axis, -1).reshape(-1, len(wanted)).mean(0)

    far = torch.full_like(wanted, SATURATED)
    unbounded = scores(2 * far) > scores(far) + 1
    high = torch.where(unbounded, REACH + 2 * wanted.abs(), REACH)
    low = -high
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        too_low = scores(middle) < wanted
        low = torch.where(too_low, middle, low)
        high = torch.where(too_low, high, middle)
    found = (scores(high) - wanted).abs() < BISECTION_TOLERANCE * (1 + wanted.abs())
    return torch.where(found, high, 0.0)
