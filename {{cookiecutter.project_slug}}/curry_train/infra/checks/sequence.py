"""Tasks that predict the next token or value: the shift, the padding and the view of the future."""

from ..findings import Findings, check, error, warning
from ..probe import Probe
from ..probe.alignment import (
    NEXT,
    PREVIOUS,
    SAME,
    TWO_AHEAD,
    Alignment,
    alignments,
    is_also_encoded,
    sees_its_label,
    sight_of_the_future,
)
from ..probe.padding import scored_padding
from ..probe.routing import routes


@check
def labels_not_shifted(probe: Probe) -> Findings:
    """Each position's label is a token that the model can see there, or the shift runs along the batch."""
    help = "shift once, along time: inputs ids[:, :-1] and labels ids[:, 1:]"
    shifts = alignments(probe)
    if NEXT in shifts:
        if _runs_along_the_batch(probe, shifts[NEXT]):
            message = "the labels are shifted along the batch: each row has the next example's"
            yield error(message, shifts[NEXT].term.op.where, help)
        return
    copied = shifts.get(SAME) or shifts.get(PREVIOUS)
    if copied and sees_its_label(probe, copied):
        token = "the input token at the same position" if copied.shift == SAME else "the previous input token"
        message = f"the labels are not shifted ahead: each equals {token}, so the model only has to copy"
        # A model that reads the whole sequence is an autoencoder, which may mean it.
        report = warning if sight_of_the_future(probe, copied) else error
        yield report(message, copied.term.op.where, help)


def _runs_along_the_batch(probe: Probe, alignment: Alignment) -> bool:
    as_loaded = alignment.given.shape == probe.trace.fields[alignment.source].shape  # not turned time-first
    return alignment.axis == 0 and as_loaded and probe.stacked


@check
def labels_shifted_twice(probe: Probe) -> Findings:
    """Each position is scored on the token two places ahead."""
    shifts = alignments(probe)
    if TWO_AHEAD in shifts and NEXT not in shifts:  # with both, it predicts several tokens on purpose
        message = "the labels are shifted twice: each position is scored on the token two places ahead"
        help = "shift in the data or in the loss; transformers models shift inside"
        yield error(message, shifts[TWO_AHEAD].term.op.where, help)


@check(explained_by=["loss_layout", "not_log_probabilities", "labels_not_shifted"])
def future_leak(probe: Probe) -> Findings:
    """A prediction of the next token or value depends on later inputs, through attention, an RNN or a convolution."""
    alignment = alignments(probe).get(NEXT)
    if alignment is None or is_also_encoded(probe, alignment):
        return
    where = sight_of_the_future(probe, alignment)
    if where:
        message = "the model sees the future: changing later positions changes its earlier predictions"
        help = "use a causal mask (mind which way its booleans go), a one-way RNN, or padding on the left only"
        report = warning if routes(probe.trace) else error  # positions may only be competing for experts
        yield report(message, where, help)


@check(explained_by=["every_label_ignored", "constant_target"])
def padding_in_loss(probe: Probe, share: float = 0.1) -> Findings:
    """One label fills the ends of the sequences, and the loss counts it."""
    for padding in scored_padding(probe):
        if padding.share > share:
            message = (
                f"{padding.share:.0%} of the labels that the loss counts are padding: id {padding.label} fills the ends"
            )
            # Many tokenizers pad with the end-of-text id, and a model that is never scored on it never stops.
            help = (
                f"set the labels to {padding.term.ignored} at the padded positions, by the mask or the lengths; "
                f"if id {padding.label} also ends a text, keep the first one"
            )
            yield warning(message, padding.term.op.where, help)
