"""How the loss is put together: its shapes, its sign, its terms and what it counts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import some
from ..findings import Finding, Findings, check, error, warning
from ..probe import Probe
from ..probe.terms import STOCK, Term
from ..probe.trace import Op, tensors_in
from .scores import LAYOUT

ELEMENTWISE = {"sub", "rsub", "add", "mul", "div", "truediv", "gaussian_nll_loss", "poisson_nll_loss", *STOCK}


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


def _misplaced_classes(term: Term, between: list[Op]) -> Finding:
    head = term.heads[0]
    for op in between:
        if op.name == "log_softmax" and op.parents == [head] and op.out.logsumexp(head.axis).abs().max() > 0.05:
            message = f"the log-softmax runs over another axis of {list(op.shape)} than the classes"
            return error(message, op.where, f"normalize over dim={head.axis}")
    message = f"the head's class axis in {list(head.shape)} is not axis {term.axis} of what {term.name} gets"
    return error(message, term.op.where, "move the class axis with permute or transpose, not view or reshape")


@check(explained_by=["not_log_probabilities", "softmax_before_loss"])
def loss_layout(probe: Probe) -> Findings:
    """A reshape scrambles the class axis, or pairs scores with other examples' labels."""
    for term in probe.terms:
        between = [op for op in term.path if not op.layer]
        rearranged = all(op.name in LAYOUT | {"log_softmax", "getitem"} for op in between)
        if not (term.direct and term.expects and rearranged):
            continue
        head = term.heads[0]
        if term.kind == "classes" and head.shape[head.axis] == term.classes and (between or len(head.shape) > 2):
            first = term.given(head.fill(F.one_hot(torch.tensor(1), term.classes))) if term.classes > 1 else term.scores
            if (term.rows(first).argmax(1) == 1).float().mean() < 0.9:
                yield _misplaced_classes(term, between)
                continue
        labels = probe.trace.fields[term.field] if term.field else None
        if labels is None or labels.ndim != 2 or len(head.shape) != 3 or head.axis != -1 or not term.labelled:
            continue
        if head.shape[:2] == labels.shape[::-1] != labels.shape and all(op.name in LAYOUT for op in between):
            order = torch.arange(labels.numel(), device=labels.device).view_as(labels) % min(251, term.classes)
            marked = order.T[..., None].to(head.out).expand(head.shape)
            placed = probe.trace.replay([(labels, order), (head.out, marked)])
            if not term.rows(placed(term.scores))[:, 0].long().equal(placed(term.target).flatten()):
                message = f"scores {list(head.shape)} and labels {list(labels.shape)} flatten in different axis order"
                yield error(f"{message}, so they do not align", term.op.where, "transpose one before flattening")


def _hot(term: Term) -> Tensor:
    """The target in the shape of the scores."""
    if term.kind != "classes":
        return term.target.reshape(term.scores.shape).float().nan_to_num()
    rest = term.scores.movedim(term.axis, -1).shape
    return F.one_hot(term.target.flatten().clamp(min=0), term.classes).view(rest).movedim(-1, term.axis).float()


@check(explained_by=["loss_broadcast", "not_log_probabilities"])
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
            right = _hot(term) if term.kind == "values" else 6 * _hot(term) - 3
            wrong = term.loss(-right) < term.blank_loss < term.loss(right)
        if wrong:
            name = term.op.name if term.expects else "the error"
            certain = len(probe.terms) == 1 and probe.loss < 0
            message = f"the loss has the wrong sign: it falls as {name} rises, so training maximizes it"
            yield (error if certain else warning)(message, probe.trace.tail[-1].where, "negate that term")


@check(explained_by=["loss_not_finite", "loss_broadcast", "loss_sign", "constant_target"])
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
            blank, where = term.blank_loss, probe.trace.tail[-1].where
            pulls = [term.gradient(term.scores, target) for target in (term.target, term.target.roll(1, 0))]
            for sign in (1, -1):
                near, far = (term.loss(torch.full_like(term.scores, k * sign)) for k in (30, 3000))
                if far < 50 * near < -50 or 0 <= abs(near) < 1e-4 * blank:
                    message = f"the loss is unbounded or one-sided: a constant takes it from {blank:.3g} to {far:.3g}"
                    help = "square the error, apply log_softmax, or count the negative class too"
                    yield warning(message, where, help)
                    return
            if pulls[0].equal(pulls[1]) and not term.target.equal(term.target.roll(1, 0)):
                message = "the loss's gradient does not depend on the target: a threshold or argmax cuts the graph"
                yield warning(message, where, "compare the target with probabilities, not with decisions")


@check(explained_by=["every_label_ignored"])
def ignored_class(probe: Probe) -> Findings:
    """ignore_index or a zero weight hides a class that whole examples have."""
    for term in probe.terms:
        if not term.labelled or not term.expects or not term.origin or probe.trace.fields[term.origin].ndim > 1:
            continue
        labels, counted = probe.trace.fields[term.origin].long(), term.target.flatten()[term.counted]
        if term.field:
            weight, labels = term.op.kwargs.get("weight"), probe.train.values(term.field).long()
            hidden = [term.ignored, *([] if weight is None else torch.where(weight == 0)[0].tolist())]
        elif len(counted) < len(labels) and torch.isin(labels, counted).sum() == len(counted):  # masked by its value
            hidden = labels[~torch.isin(labels, counted)].tolist() if len(labels) - len(counted) > 3 else []
        else:
            continue
        lost = labels[torch.isin(labels, labels.new_tensor(hidden)) & (labels >= 0) & (labels < term.classes)]
        if len(lost):
            message = f"{term.name} ignores class {some(lost.unique().tolist())}"
            help = "leave ignore_index at -100, and neither mask nor zero-weight a real class"
            yield warning(f"{message}: {len(lost) / len(labels):.0%} of the examples", term.op.where, help)


@check(explained_by=["constant_target", "sorted_data", "sampler_repeats", "loss_layout"])
def head_too_wide(probe: Probe, times: float = 3.0) -> Findings:
    """The head has several times more outputs than the examples have classes."""
    for term in probe.terms:
        if term.labelled and term.direct and term.field and probe.trace.fields[term.field].ndim == 1:
            classes, counts = probe.train.values(term.field).unique(return_counts=True)
            if counts.min() >= 5 and 1 < classes.max() + 1 == len(classes) <= term.classes / times:
                message = f"the head has {term.classes} outputs, but {probe.train} have only {len(classes)} classes"
                yield warning(message, term.heads[0].where, "size the last layer from the data")
