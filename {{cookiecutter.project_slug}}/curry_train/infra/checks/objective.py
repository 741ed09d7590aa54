"""What the loss rewards: its sign, its terms and the classes that it counts."""

from ..core.errors import some
from ..findings import Finding, Findings, check, error, warning
from ..probe import Probe
from ..probe.replays import (
    ConstantLoss,
    constant_losses,
    detaching_copy,
    gradient_ignores_target,
    rewards_error,
    target_as_scores,
)
from ..probe.targets import class_sizes, hidden_classes
from ..probe.terms import Term

CLEARLY_NEGATIVE = -1.0  # so that rounding about zero is not taken for a fall
KEEPS_FALLING = 50  # for outputs 100 times larger; a loss with a floor gains nothing from them
SOLVED = 1e-4  # of the uninformed loss, which is zero but for rounding
SMALLEST_CLASS = 5  # examples; with rarer classes, more of them may simply not have been read


@check(explained_by=["loss_broadcast", "not_log_probabilities"])
def loss_sign(probe: Probe) -> Findings:
    """Lowering the loss moves predictions away from the targets."""
    for term in probe.terms:
        if not rewards_error(probe, term):
            continue
        name = term.op.name if term.expects else "the error"
        message = f"the loss has the wrong sign: it falls as {name} rises, so training maximizes it"
        certain = len(probe.terms) == 1 and probe.loss < 0  # one term among several may be an adversary's
        report = error if certain else warning
        yield report(message, probe.trace.tail[-1].where, "negate that term")


@check(explained_by=["loss_not_finite", "loss_broadcast", "loss_sign", "constant_target"])
def loss_degenerate(probe: Probe) -> Findings:
    """A hand-written loss is best for a constant output, or a term of a combined loss sends no gradient."""
    for term in probe.terms:
        finding = _detached(probe, term) if term.expects else _needs_no_target(probe, term)
        if finding:
            yield finding


def _detached(probe: Probe, term: Term) -> Finding | None:
    copy = detaching_copy(probe, term)
    if copy is None:
        return None
    message = f"the {term.name} term is detached, so it adds to the loss but gives no gradient"
    return warning(message, copy.where, "remove the .detach()")


def _needs_no_target(probe: Probe, term: Term) -> Finding | None:
    last = probe.trace.tail[-1]
    # Beside the target, the loss may read rewards or weights, which can have either sign.
    read_by_the_loss = last.sources - set(probe.trace.inputs)
    stands_alone = len(probe.terms) == 1 and len(probe.trace.heads) == 1 and len(read_by_the_loss) <= 1
    if not stands_alone or not target_as_scores(term).std() > 0:
        return None
    blank = term.blank_loss
    for constant in constant_losses(probe, term):
        if _has_no_floor(constant) or abs(constant.near) < SOLVED * blank:
            message = f"the loss is unbounded or one-sided: a constant takes it from {blank:.3g} to {constant.far:.3g}"
            return warning(message, last.where, "square the error, apply log_softmax, or count the negative class too")
    if gradient_ignores_target(probe, term):
        message = "the loss's gradient does not depend on the target: a threshold or argmax cuts the graph"
        return warning(message, last.where, "compare the target with probabilities, not with decisions")
    return None


def _has_no_floor(constant: ConstantLoss) -> bool:
    return constant.near < CLEARLY_NEGATIVE and constant.far < KEEPS_FALLING * constant.near


@check(explained_by=["every_label_ignored"])
def ignored_class(probe: Probe) -> Findings:
    """ignore_index or a zero weight hides a class that whole examples have."""
    for term in probe.terms:
        hidden = hidden_classes(probe, term)
        if hidden:
            yield warning(
                f"{term.name} ignores class {some(hidden.classes)}: {hidden.share:.0%} of the examples",
                term.op.where,
                "leave ignore_index at -100, and neither mask nor zero-weight a real class",
            )


@check(explained_by=["constant_target", "sorted_data", "sampler_repeats", "loss_layout"])
def head_too_wide(probe: Probe, times: float = 3.0) -> Findings:
    """The head has several times more outputs than the examples have classes."""
    for term in probe.terms:
        sizes = class_sizes(probe, term) if term.direct else None
        if sizes is None or len(sizes) < 2 or min(sizes) < SMALLEST_CLASS:
            continue
        if term.classes >= times * len(sizes):
            message = f"the head has {term.classes} outputs, but {probe.train} have only {len(sizes)} classes"
            yield warning(message, term.heads[0].where, "size the last layer from the data")
