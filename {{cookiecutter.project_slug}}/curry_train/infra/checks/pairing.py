"""Whether each score meets its own target in the loss."""

import torch

from ..findings import Finding, Findings, check, error, warning
from ..probe import Probe
from ..probe.ops import Op, tensors_in
from ..probe.replays import LAYOUT, log_normalized_axes, meets_own_labels, pairs_that_count, share_on_class_axis
from ..probe.terms import STOCK, Term

ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv"}
BROADCASTING = {*ARITHMETIC, *STOCK, "gaussian_nll_loss", "poisson_nll_loss"} - {"cross_entropy", "nll_loss"}
ADD_AN_AXIS = {"unsqueeze", "getitem"}
KEEP_CLASSES_APART = {*LAYOUT, "log_softmax", "getitem"}
NEARLY_ALL = 0.9  # of the rows; a scrambled class axis leaves about one row in C right


@check
def loss_broadcast(probe: Probe) -> Findings:
    """Outputs and targets of different shapes broadcast, so each output is compared with every target."""
    for op in probe.trace.tail:
        finding = _broadcast(probe, op) if op.name in BROADCASTING and op.learned else None
        if finding:
            yield finding
            return


def _broadcast(probe: Probe, op: Op) -> Finding | None:
    pair = list(tensors_in(op.args[:2]))
    makers = [maker for maker in map(probe.trace.maker, pair) if maker]
    if len(makers) != 2:
        return None
    one, other = pair
    if one.ndim == other.ndim or one.numel() != other.numel():
        return None
    shape = torch.broadcast_shapes(one.shape, other.shape)
    if shape.numel() == one.numel():
        return None
    report = error
    if op.name not in STOCK:
        if all(maker.learned for maker in makers):
            return None  # outputs are compared with each other
        if 0 < pairs_that_count(probe, op) <= one.numel():
            return None  # the loss picks the matching pairs out of the table
        if any(maker.name in ADD_AN_AXIS for maker in makers):
            report = warning  # an axis that was added by hand may be meant
    shapes = f"{list(one.shape)} and {list(other.shape)} to {list(shape)}"
    message = f"{op.name} broadcasts shapes {shapes}: every output meets every target"
    return report(message, op.where, "give both the same shape, with squeeze(-1) or unsqueeze(-1)")


@check(explained_by=["not_log_probabilities", "softmax_before_loss"])
def loss_layout(probe: Probe) -> Findings:
    """A reshape scrambles the class axis, or pairs scores with other examples' labels."""
    for term in probe.terms:
        between = [op for op in term.path if not op.layer]
        if not term.direct or not term.expects or any(op.name not in KEEP_CLASSES_APART for op in between):
            continue
        finding = _classes_scrambled(probe, term, between) or _positions_scrambled(probe, term, between)
        if finding:
            yield finding


def _classes_scrambled(probe: Probe, term: Term, between: list[Op]) -> Finding | None:
    head = term.heads[0]
    if term.kind != "classes" or term.classes < 2 or head.shape[head.axis] != term.classes:
        return None
    nothing_to_scramble = not between and len(head.shape) <= 2
    if nothing_to_scramble or share_on_class_axis(probe, term) >= NEARLY_ALL:
        return None
    class_axis = head.axis % len(head.shape)
    for op in between:
        if op.name == "log_softmax" and op.parents == [head] and class_axis not in log_normalized_axes(op.out):
            message = f"the log-softmax runs over another axis of {list(op.shape)} than the classes"
            return error(message, op.where, f"normalize over dim={head.axis}")
    message = f"the head's class axis in {list(head.shape)} is not axis {term.axis} of what {term.name} gets"
    return error(message, term.op.where, "move the class axis with permute or transpose, not view or reshape")


def _positions_scrambled(probe: Probe, term: Term, between: list[Op]) -> Finding | None:
    """For a head that gives [time, batch, classes] against labels [batch, time], or the other way round."""
    head = term.heads[0]
    if not term.labelled or not term.field or head.axis != -1 or any(op.name not in LAYOUT for op in between):
        return None
    labels = tuple(probe.trace.fields[term.field].shape)
    positions = head.shape[:-1]
    transposed = len(labels) == 2 and positions != labels and positions == labels[::-1]
    if not transposed or meets_own_labels(probe, term, term.field):
        return None
    shapes = f"scores {list(head.shape)} and labels {list(labels)}"
    message = f"{shapes} flatten in different axis order, so they do not align"
    return error(message, term.op.where, "transpose one before flattening")
