"""What the loss is given, against what it expects."""

import math

import torch
from torch import Tensor

from ..findings import Findings, check, error, warning
from ..probe import Probe
from ..probe.terms import Term
from ..probe.trace import PRODUCTS, Op

SIGNED = {"soft_margin_loss": 1, "hinge_embedding_loss": 1, "cosine_embedding_loss": 2, "margin_ranking_loss": 2}
LAYOUT = {"view", "reshape", "permute", "transpose", "flatten", "unflatten", "contiguous", "squeeze", "unsqueeze"}
LAYOUT |= {"movedim", "T", "mT", "t", "float", "to"}


def _sums_to_one(values: Tensor, axis: int) -> bool:
    values = values.detach()
    return bool(((values.sum(axis, dtype=torch.float32) - 1).abs() < 0.02).all() and values.min() >= 0)


def _culprit(term: Term) -> Op:
    """The last operation that changed the scores' values."""
    return next((op for op in term.path if op.name not in LAYOUT), term.op)


def _reach(term: Term) -> tuple[float, float]:
    """The least and greatest scores that any output of the head can give."""
    if not term.direct or not term.expects or _culprit(term).layer:
        return -math.inf, math.inf
    out = term.heads[0].out.detach()
    noise = torch.randn_like(out) * 1e3
    scores = torch.cat([term.given(values).flatten() for values in (noise, -noise)]).float().nan_to_num()
    return float(scores.min()), float(scores.max())


def _is_cosine(op: Op) -> bool:
    factors = [parent.ancestors(lambda o: o.name in LAYOUT)[-1].name for parent in op.parents]
    return op.name == "cosine_similarity" or (op.name in (*PRODUCTS, "linear") and factors == ["normalize"] * 2)


@check
def loss_over_one_class(probe: Probe) -> Findings:
    """A softmax loss over a single class is always zero."""
    for term in probe.terms:
        if term.kind == "classes" and term.expects and term.classes == 1:
            message = f"{term.name} is given one class (shape {list(term.scores.shape)}), so it is always zero"
            yield error(message, term.op.where, "use binary_cross_entropy_with_logits, or one output for each class")


@check(explained_by=["loss_over_one_class"])
def softmax_before_loss(probe: Probe) -> Findings:
    """Probabilities go into a loss that applies softmax itself."""
    for op in probe.trace.tail:
        if op.name in ("cross_entropy", "log_softmax", "softmax", "logsumexp") and op.learned and op.args:
            scores, maker = op.args[0], probe.trace.maker(op.args[0])
            while maker and maker.name in LAYOUT and maker.parents:
                maker = maker.parents[0]
            if maker is None or maker.layer or scores.detach().min() < 0:
                continue
            axes = [axis for axis in range(scores.ndim) if scores.shape[axis] > 1 and _sums_to_one(scores, axis)]
            if axes and (op.name == "cross_entropy" or not op.owned or op.name == "log_softmax"):
                message = f"{op.name} was given probabilities: every row sums to 1"
                yield error(message, maker.where, f"remove the softmax; {op.name} applies it itself")
                return


@check(explained_by=["degenerate_norm"])
def softmax_on_many_labels(probe: Probe) -> Findings:
    """A binary loss is given probabilities that sum to 1, for targets that do not."""
    for term in probe.terms:
        if term.expects == "probabilities" and term.scores.ndim > 1 and _sums_to_one(term.scores, 1):
            if _culprit(term).name != "sigmoid" and not _sums_to_one(term.target, 1):
                message = "a softmax makes the outputs sum to 1, but an example can have several labels, or none"
                yield error(message, _culprit(term).where, "use a sigmoid for each label")


@check(explained_by=["softmax_before_loss"])
def sigmoid_before_loss(probe: Probe) -> Findings:
    """Scores squashed into 0..1 go into a loss that expects logits."""
    for term in probe.terms:
        low, high = _reach(term) if term.expects == "logits" else (-1.0, 2.0)
        if 0 <= low < 0.01 and 0.99 < high <= 1:
            message = f"{term.name} expects logits but was given probabilities: a sigmoid holds them within 0 to 1"
            yield error(message, _culprit(term).where, f"remove the sigmoid; {term.name} needs unbounded scores")
    for op in probe.trace.tail:
        if op.name in ("sigmoid", "log_sigmoid") and op.learned and op.parents and op.parents[0].name == "sigmoid":
            yield error("a sigmoid is applied to probabilities from another sigmoid", op.where, "remove one of them")


@check(explained_by=["loss_over_one_class"])
def not_log_probabilities(probe: Probe) -> Findings:
    """nll_loss, kl_div or ctc_loss is given scores that are not log-probabilities over the classes."""
    for op in probe.trace.tail:
        if op.name not in ("nll_loss", "kl_div", "ctc_loss") or not op.learned:
            continue
        scores = op.args[0].detach().float()
        axis = 1 if op.name == "nll_loss" and scores.ndim > 1 else -1
        normal = [dim for dim in range(scores.ndim) if scores.logsumexp(dim).abs().max() < 0.05]
        maker = probe.trace.maker(op.args[0])
        where = (maker or op).where
        if axis % scores.ndim in normal or (op.name == "kl_div" and normal and normal != [0]):
            continue
        if normal:
            message = f"the log-softmax runs over axis {normal[0]} of {list(scores.shape)}, not over the classes"
            yield error(message, where, f"normalize over dim={axis}")
        elif scores.max() > 1e-3:  # negative scores may be log-probabilities that were weighted, as in a focal loss
            given = "probabilities" if _sums_to_one(scores, axis) else "raw scores"
            message = f"{op.name} expects log-probabilities but was given {given}, up to {scores.max():.3g}"
            yield error(message, where, "end the model with log_softmax, and no softmax")


@check(explained_by=["loss_over_one_class"])
def target_outside_domain(probe: Probe) -> Findings:
    """Targets are not what the loss expects: outside 0..1, not a distribution, or swapped with the scores."""
    for op in probe.trace.tail:
        if op.name in SIGNED and (signs := op.args[SIGNED[op.name]]).min() == 0:
            message = f"{op.name} needs targets of 1 or -1, but {(signs == 0).float().mean():.0%} are 0"
            yield warning(message, op.where, "pass 2 * target - 1")
    for term in probe.terms:
        if term.kind == "values" or not term.expects or term.labelled:
            continue
        target = term.target.detach().exp() if term.op.kwargs.get("log_target") else term.target.detach()
        values = probe.train.values(term.field) if term.field and not term.op.kwargs.get("log_target") else target
        low, high = float(values.min()), float(values.max())
        maker = probe.trace.maker(term.scores)
        if not term.supervised and not (maker and maker.learned) and term.op.name != "kl_div":
            message = f"{term.name} is given the target first and the model's output second"
            yield error(message, term.op.where, "swap the arguments")
        elif term.op.kwargs.get("log_target") and high > 1.001:
            message = f"kl_div has log_target=True, but its targets are not log-probabilities: they reach {math.log(high):.3g}"
            yield error(message, term.op.where, "pass log_target=False, or take their log_softmax")
        elif low < -1e-3 or high > 1 + 1e-3:
            wrong = (target < -1e-3) | (target > 1 + 1e-3)
            masked = not term.reduced or term.op.kwargs.get("weight") is not None
            if not masked or (term.pull[wrong] != 0).any():
                message = f"{term.name} needs targets within 0 to 1, but they run from {low:.4g} to {high:.4g}"
                yield error(message, term.origin or term.op.where, "map the targets to 0..1, or to probabilities")
        elif term.kind == "classes" and ((total := target.sum(term.axis).float().mean()) - 1).abs() > 0.1:
            elsewhere = term.op.name == "kl_div" and any(_sums_to_one(target, dim) for dim in range(1, target.ndim))
            if term.reduced and not elsewhere:
                message = f"{term.name} needs a distribution over axis {term.axis}, but the targets sum to {total:.3g}"
                help = "put the classes on that axis; for several labels an example, use a binary loss"
                yield warning(message, term.origin or term.op.where, help)


@check(explained_by=["softmax_before_loss", "sigmoid_before_loss", "not_log_probabilities", "degenerate_norm"])
def output_range(probe: Probe, unreachable: float = 0.05) -> Findings:
    """An activation after the head keeps the output from the values that the loss needs."""
    for op in probe.trace.tail:
        if op.name == "poisson_nll_loss" and op.kwargs["log_input"]:
            if (before := op.parents[0].name) in ("softplus", "exp", "relu"):
                message = f"{op.name} takes exp of a rate that {before} has made positive, so it cannot go below 1"
                yield warning(message, op.where, "pass log_input=False")
    for term in probe.terms:
        if term.expects == "logits" and term.path and _is_cosine(_culprit(term)):
            message = "the logits are cosines, bounded to the range -1 to 1, so no prediction can be confident"
            yield warning(message, _culprit(term).where, "divide them by a temperature, such as 0.07")
            continue
        low, high = _reach(term)
        op, help = _culprit(term), "remove the activation after the last layer"
        if term.expects == "logits" and low > -1.01 and math.isfinite(high) and high > low:
            limit = "be negative" if low >= 0 and high > 10 else f"leave the range {low:.2g} to {high:.3g}"
            yield warning(f"the logits cannot {limit}: they pass through a {op.name} activation", op.where, help)
        elif term.expects == "probabilities" and (low > 0.1 or high < 0.9):
            yield warning(f"the probabilities cannot leave the range {low:.2g} to {high:.2g}", op.where, help)
        elif term.expects == "values" and term.supervised:
            target = (probe.train.values(term.field) if term.field else term.target).detach().float()
            margin = 0.1 * float(target.std())
            share = float(((target < low - margin) | (target > high + margin)).float().mean())
            if share > unreachable and term.reduced and (abs(low) < 100 or abs(high) < 100):
                bounds = f"{low if low > -100 else -math.inf:.3g} to {high if high < 100 else math.inf:.3g}"
                message = f"{share:.0%} of the targets are out of reach: {op.name} bounds the output to {bounds}"
                yield warning(message, op.where, f"{help}, or scale the targets into its range")
