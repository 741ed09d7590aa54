"""What the loss is given, against what it expects."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..findings import Findings, check, error, warning
from ..probe import Probe
from ..probe.terms import STOCK, Term
from ..probe.trace import Op, tensors_in
from . import some

ELEMENTWISE = {"sub", "rsub", "add", "mul", "div", "truediv", "gaussian_nll_loss", "poisson_nll_loss", *STOCK}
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


@check
def loss_broadcast(probe: Probe) -> Findings:
    """Outputs and targets of different shapes broadcast, so each output is compared with every target."""
    for op in probe.trace.tail:
        pair = list(tensors_in(op.args[:2]))
        if op.name not in ELEMENTWISE or not op.learned or len(pair) < 2 or pair[0].ndim == pair[1].ndim:
            continue
        a, b = pair
        makers = [probe.trace.maker(t) for t in pair]
        if a.numel() != b.numel() or op.name in ("cross_entropy", "nll_loss") or None in makers:
            continue
        shape = torch.broadcast_shapes(a.shape, b.shape)
        if shape.numel() > a.numel() and (op.name in STOCK or not all(m and m.learned for m in makers)):
            message = f"{op.name} broadcasts shapes {list(a.shape)} and {list(b.shape)} to {list(shape)}"
            meant = op.name not in STOCK and any(m and m.name in ("unsqueeze", "getitem") for m in makers)
            help = "give both the same shape, with squeeze(-1) or unsqueeze(-1)"
            yield (warning if meant else error)(f"{message}: every output meets every target", op.where, help)
            return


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
            message = (
                f"{op.name} needs targets of 1 or -1, but {(signs == 0).float().mean():.0%} are 0 and teach nothing"
            )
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
        elif low < -1e-3 or high > 1 + 1e-3:
            wrong = (target < -1e-3) | (target > 1 + 1e-3)
            masked = not term.reduced or term.op.kwargs.get("weight") is not None
            if not masked or (term.pull[wrong] != 0).any():
                message = f"{term.name} needs targets within 0 to 1, but they run from {low:.4g} to {high:.4g}"
                yield error(message, term.origin or term.op.where, "map the targets to 0..1, or to probabilities")
        elif term.kind == "classes" and ((total := target.sum(term.axis).float().mean()) - 1).abs() > 0.1:
            if term.reduced and not any(
                _sums_to_one(target, dim) for dim in range(1, target.ndim) if term.op.name == "kl_div"
            ):
                message = f"{term.name} needs a distribution over axis {term.axis}, but the targets sum to {total:.3g}"
                help = "put the classes on that axis; for several labels an example, use a binary loss"
                yield warning(message, term.origin or term.op.where, help)


@check(explained_by=["softmax_before_loss", "sigmoid_before_loss", "not_log_probabilities", "degenerate_norm"])
def output_range(probe: Probe, unreachable: float = 0.05) -> Findings:
    """An activation after the head keeps the output from the values that the loss needs."""
    for term in probe.terms:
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


@check(explained_by=["not_log_probabilities", "softmax_before_loss"])
def loss_layout(probe: Probe) -> Findings:
    """A reshape scrambles the class axis, or pairs scores with other examples' labels."""
    for term in probe.terms:
        between = [op for op in term.path if not op.layer]
        if (
            not term.direct
            or not term.expects
            or any(op.name not in LAYOUT | {"log_softmax", "getitem"} for op in between)
        ):
            continue
        head = term.heads[0]
        if term.kind == "classes" and head.shape[head.axis] == term.classes and (between or len(head.shape) > 2):
            first = term.given(head.fill(F.one_hot(torch.tensor(1), term.classes))) if term.classes > 1 else term.scores
            if (term.rows(first).argmax(1) == 1).float().mean() < 0.9:
                message = (
                    f"the head's class axis in {list(head.shape)} is not axis {term.axis} of what {term.name} gets"
                )
                yield error(
                    message, term.op.where, "move the class axis with permute or transpose, not view or reshape"
                )
                continue
        labels = probe.trace.fields[term.field] if term.field else None
        if labels is None or labels.ndim != 2 or len(head.shape) != 3 or head.axis != -1 or not term.labelled:
            continue
        if head.shape[:2] == labels.shape[::-1] != labels.shape and all(op.name in LAYOUT for op in between):
            order = torch.arange(labels.numel(), device=labels.device).view_as(labels) % 251  # exact in any float
            placed = probe.trace.replay(
                [(labels, order), (head.out, order.T[..., None].to(head.out).expand(head.shape))]
            )
            if not term.rows(placed(term.scores))[:, 0].long().equal(placed(term.target).flatten()):
                message = (
                    f"scores {list(head.shape)} and labels {list(labels.shape)} are flattened in different axis order"
                )
                yield error(f"{message}, so they do not align", term.op.where, "transpose one before flattening")


def _hot(term: Term) -> Tensor:
    """The target in the shape of the scores."""
    if term.kind != "classes":
        return term.target.reshape(term.scores.shape).float().nan_to_num()
    rest = term.scores.movedim(term.axis, -1).shape
    return F.one_hot(term.target.flatten().clamp(min=0), term.classes).view(rest).movedim(-1, term.axis).float()


@check(explained_by=["loss_broadcast"])
def loss_sign(probe: Probe) -> Findings:
    """Lowering the loss moves predictions away from the targets."""
    result = probe.trace.result
    for term in probe.terms:
        if term.expects:
            if term.op.out is result:
                continue
            raised = probe.trace.replay([(term.op.out, term.op.out.detach() * 1.1 + 0.01)])(result)
            wrong = bool(raised < probe.trace.replay([(term.op.out, term.op.out.detach())])(result))
        else:
            pull, hot = (t.flatten().float() - t.float().mean() for t in (term.pull, _hot(term)))
            wrong = bool(F.cosine_similarity(pull, hot, dim=0) > 0.5)
        if wrong:
            name = term.op.name if term.expects else "the error"
            certain = len(probe.terms) == 1 and probe.loss < 0
            message = f"the loss has the wrong sign: it falls as {name} rises, so training maximizes it"
            yield (error if certain else warning)(message, probe.trace.tail[-1].where, "negate that term")


@check(explained_by=["loss_broadcast", "loss_sign", "constant_target"])
def loss_degenerate(probe: Probe) -> Findings:
    """A hand-written loss is best for a constant output, or a term of a combined loss sends no gradient."""
    for term in probe.terms:
        if term.expects:
            plain = [op for op in term.op.children if op.name in ("detach", "data") and op in probe.trace.tail]
            if plain and not [op for op in term.op.children if op not in plain and op in probe.trace.tail]:
                message = f"the {term.name} term is detached, so it adds to the loss but gives no gradient"
                yield warning(message, plain[0].where, "remove the .detach()")
        elif len(probe.terms) == 1 and len(probe.trace.heads) == 1 and _hot(term).std() > 0:
            if len(probe.trace.tail[-1].sources - set(probe.trace.inputs)) > 1:
                continue  # rewards or weights, which may have either sign
            blank = term.blank_loss
            for level in (30.0, -30.0):
                near, far = (term.loss(torch.full_like(term.scores, level * k)) for k in (1, 100))
                if blank + 1e-6 >= 0 and (far < 50 * near < -50 or (blank > 0 and 0 <= abs(near) < 1e-4 * blank)):
                    message = f"the loss falls from {blank:.3g} to {far:.3g} for a constant output, whatever the target"
                    help = "penalize both directions: square the error, apply log_softmax, count the negative class"
                    yield warning(f"{message}: it is unbounded or one-sided", probe.trace.tail[-1].where, help)
                    break


@check(explained_by=["every_label_ignored"])
def ignored_class(probe: Probe) -> Findings:
    """ignore_index or a zero weight hides a class that whole examples have."""
    for term in probe.terms:
        if not term.labelled or not term.expects or not term.field or probe.trace.fields[term.field].ndim > 1:
            continue
        weight, labels = term.op.kwargs.get("weight"), probe.train.values(term.field)
        hidden = [term.op.kwargs.get("ignore_index", -100)] + (
            [] if weight is None else (weight == 0).nonzero().flatten().tolist()
        )
        lost = labels[torch.isin(labels, torch.tensor(hidden)) & (labels >= 0) & (labels < term.classes)]
        if len(lost):
            message = f"{term.name} ignores class {some(lost.unique().tolist())}: {len(lost) / len(labels):.0%} of the examples"
            yield warning(message, term.op.where, "leave ignore_index at -100, and give every class a weight")
