"""The head's bias: the best constant prediction, which depends on the targets' marginal distribution alone."""

import torch
from torch import Tensor

from ..findings import Skip
from ..probe.scan import Scan
from ..probe.terms import Term

SMOOTHING = 0.5  # examples added to each class, so that an absent one gets a finite bias


def targets_by_unit(term: Term, scan: Scan) -> Tensor:
    """The training targets as [examples, head units], or as flat labels."""
    head = term.heads[0]
    whole = scan.column(term.field) if term.field else None
    if term.labelled:
        labels = scan.values(term.field) if term.field else term.target.flatten().cpu()
        return labels[(labels >= 0) & (labels < term.classes) & (labels != term.ignored)].long()
    target = whole if whole is not None and whole[0].numel() * len(term.target) == term.target.numel() else term.target
    if term.target.numel() != head.out.numel():
        return target.detach().float().cpu().reshape(-1, 1)
    shaped = target.detach().float().cpu().reshape(-1, *head.shape[1:])
    return shaped.movedim(head.axis, -1).reshape(-1, head.shape[head.axis])


def target_spread(term: Term, scan: Scan) -> float:
    """The targets' standard deviation, in the units of the head's output."""
    target = targets_by_unit(term, scan)
    spread = float((target - target.nanmean(0)).square().nanmean().sqrt())
    if not term.expects and not term.loss(term.heads[0].fill(target.nanmean(0))) < term.blank_loss * 1.001:
        return 1.0  # a hand-written loss that does not read the output as the target itself
    return spread / max(term.gain, 1) if spread > 0 else 1.0


def best_scores(term: Term, scan: Scan) -> Tensor:
    """For each unit, the constant score with the least loss, with class weights and label smoothing counted."""
    target, options = targets_by_unit(term, scan), term.op.kwargs if term.expects else {}
    if term.kind == "values":
        return target.nanmedian(0).values if term.op.name == "l1_loss" else target.nanmean(0)
    if term.kind == "binary":
        positive, negative = target.nansum(0) + SMOOTHING, (1 - target).nansum(0) + SMOOTHING
        if (weight := options.get("pos_weight")) is not None:
            positive = positive * weight.cpu().flatten()
        logit = (positive / negative).log()
        return logit.sigmoid() if term.expects == "probabilities" else logit
    if options.get("log_target"):
        target = target.exp()
    counts = (target.bincount(minlength=term.classes) if term.labelled else target.sum(0)) + SMOOTHING
    shares = torch.lerp(counts / counts.sum(), torch.tensor(1 / len(counts)), options.get("label_smoothing", 0.0))
    scores = (shares if options.get("weight") is None else shares * options["weight"].cpu().clamp_min(1e-6)).log()
    return scores - scores.mean()


def prior_bias(term: Term, scan: Scan) -> Tensor:
    """The head output that gives those scores, through whatever lies between the head and the loss."""
    head = term.heads[0]
    units = head.shape[head.axis]
    wanted = best_scores(term, scan).nan_to_num().to(head.out.device)
    if len(wanted) not in (1, units) or (term.kind == "classes" and len(wanted) != units):
        raise Skip("the head's units are not the loss's classes")
    if not term.expects and term.kind == "values":
        return _least_loss(term, wanted.expand(units))
    if term.kind == "classes" or term.path == term.heads:
        return wanted.expand(units)
    if term.scores.numel() != head.out.numel():
        raise Skip("the loss takes only a part of the head's output")

    def scores(bias: Tensor) -> Tensor:
        given = term.given(head.fill(bias)).reshape(head.shape).float()
        return given.movedim(head.axis, -1).reshape(-1, units).mean(0)

    # Bisection inverts any rising activation or rescaling; its range keeps a sigmoid or a ReLU alive.
    reach = torch.full((units,), 1.0, device=wanted.device)
    reach = torch.where(scores(reach * 60) > scores(reach * 30) + 1, 8 + 2 * wanted.abs(), 8 * reach)
    low, high = -reach, reach
    for _ in range(30):
        middle = (low + high) / 2
        low, high = torch.where(under := scores(middle) < wanted, middle, low), torch.where(under, high, middle)
    return torch.where((scores(high) - wanted).abs() < 0.01 * (1 + wanted.abs()), high, 0)


def _least_loss(term: Term, mean: Tensor) -> Tensor:
    """A hand-written loss may read the output as the target's mean, or as something else, such as its logarithm."""
    candidates = [torch.zeros_like(mean), mean, mean.clamp_min(1e-3).log()]
    return min(candidates, key=lambda bias: torch.tensor(term.loss(term.heads[0].fill(bias))).nan_to_num(torch.inf))
