"""Tasks that predict the next token or value: the shift, the padding and the view of the future."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..core.batches import fields, transform
from ..findings import Findings, Skip, check, error, warning
from ..probe import Probe, measurement
from ..probe.terms import Term, find_terms
from ..probe.trace import Op, Trace
from .parameters import ROUTING
from .wiring import Watch, differ, first_difference, swap


@dataclass
class Alignment:
    """A target that repeats an input, `shift` places ahead."""

    term: Term
    given: Tensor
    source: str  # the batch field behind the input
    axis: int  # of time
    shift: int

    def by_time(self, values: Tensor) -> Tensor:
        """Values that lie as the target does, as [time, everything else]."""
        shape = [-1 if axis == self.axis else n for axis, n in enumerate(self.given.shape)]
        return values.reshape(shape).movedim(self.axis, 0).flatten(1)


def _sequences(trace: Trace, tokens: bool) -> list[tuple[Tensor, str]]:
    if not tokens:
        return [(trace.fields[name], name) for name in trace.inputs if trace.fields[name].is_floating_point()]
    lookups = [op for op in trace.used if op.name in ("embedding", "one_hot") and op.args and op.args[0] is not None]
    makers = [(op.args[0], trace.maker(op.args[0])) for op in lookups if op.body]
    return [(ids, min(maker.sources)) for ids, maker in makers if maker and maker.sources]


def _align(term: Term) -> Alignment | None:
    found = []
    for given, source in _sequences(term.trace, term.labelled) if term.supervised else ():
        for axis in [*range(1, given.ndim), 0] if given.ndim > 1 else ():
            length, rest = divmod(term.target.numel() * given.shape[axis], given.numel())
            if rest or length < 4 or not 0 <= given.shape[axis] - length <= 2:
                continue
            alignment = Alignment(term, given, source, axis, 0)
            x, y = given.detach().movedim(axis, 0).flatten(1), alignment.by_time(term.target)
            counted = alignment.by_time(term.counted) if term.labelled else torch.ones_like(y, dtype=torch.bool)
            for shift in (1, 0, 2, -1) if term.labelled else (1,):
                at = torch.arange(max(0, -shift), min(len(y), len(x) - shift))
                wanted, seen = y[at][counted[at]], x[at + shift][counted[at]]
                telling = wanted != wanted.mode().values if len(wanted) else wanted.bool()  # padding fits any shift
                if telling.sum() >= 6 and (wanted == seen)[telling].float().mean() > (0.75 if shift == 1 else 0.97):
                    found.append(Alignment(term, given, source, axis, shift))
    return min(found, key=lambda alignment: alignment.shift != 1, default=None)


@measurement
def _shifts(probe: Probe) -> dict[int, Alignment]:
    return {alignment.shift: alignment for term in probe.terms if (alignment := _align(term))}


@check
def labels_not_shifted(probe: Probe) -> Findings:
    """Each position's label is a token that the model can see there, or the shift runs along the batch."""
    shifts, help = _shifts(probe), "shift once, along time: inputs ids[:, :-1] and labels ids[:, 1:]"
    if found := shifts.get(1):
        if found.axis == 0 and probe.stacked and found.given.shape == probe.trace.fields[found.source].shape:
            message = "the labels are shifted along the batch: each row has the next example's"
            yield error(message, found.term.op.where, help)
    elif found := shifts.get(0) or shifts.get(-1):
        at = _middle(found)
        if _felt(probe, found, slice(at + found.shift, at + found.shift + 1), slice(at, at + 1)):
            token = "the input token at the same position" if found.shift == 0 else "the previous input token"
            sees_all = _felt(probe, found, slice(at + 1, None), slice(at + 1))  # an autoencoder, which may mean it
            message = f"the labels are not shifted ahead: each equals {token}, so the model only has to copy"
            yield (warning if sees_all else error)(message, found.term.op.where, help)


@check
def labels_shifted_twice(probe: Probe) -> Findings:
    """Each position is scored on the token two places ahead."""
    shifts = _shifts(probe)
    if 1 not in shifts and 2 in shifts:
        message = "the labels are shifted twice: each position is scored on the token two places ahead"
        help = "shift in the data or in the loss; transformers models shift inside"
        yield error(message, shifts[2].term.op.where, help)


def _middle(found: Alignment) -> int:
    """A position that is scored, with others after it."""
    time = found.given.shape[found.axis]
    scored = found.by_time(found.term.counted).nonzero()[:, 0] if found.term.labelled else torch.arange(time)
    return max(1, min(int(scored.median()), time - 2))


def _felt(probe: Probe, found: Alignment, changed: slice, observed: slice) -> str:
    """Change the input at some positions. If the predictions at others change, name the first place that feels it."""
    batch = probe.few(4) if found.axis else probe.batch
    field, time = fields(batch)[found.source], found.given.shape[found.axis]
    axes = [axis for axis in (found.axis, *range(field.ndim)) if axis < field.ndim]
    if not (axes := [axis for axis in axes if 0 <= field.shape[axis] - time <= 2]):
        raise Skip("the sequence is laid out anew inside the step")
    other = field.clone()
    part = other.movedim(axes[0], 0)[changed]
    part.copy_(part + 1 if field.is_floating_point() else torch.where(part == field.max(), part - 1, field.max()))

    def scores(values: Tensor, watch: Watch | None = None) -> Tensor:
        run = probe.run(transform(swap(field, values), batch), watch)
        if run.failure or len(terms := find_terms(run)) != len(probe.terms):
            raise Skip("the step gives no such loss in eval mode")
        term = terms[probe.terms.index(found.term)]
        given = next(ids for ids, source in _sequences(run, term.labelled) if source == found.source and ids.ndim > 1)
        by_time = replace(found, given=given).by_time
        if not term.labelled:
            return by_time(term.scores)[observed]
        rows = by_time(torch.arange(term.target.numel(), device=field.device))[observed]
        return term.rows(term.scores)[rows[by_time(term.counted)[observed]]]

    def last_observed(op: Op) -> Tensor | None:
        along_time = len(op.shape) > 2 and op.shape[found.axis] == time
        return op.out.select(found.axis, observed.stop - 1) if along_time else None

    with probe.inference():
        if not differ(before := scores(field), scores(other)) or differ(before, scores(field)):
            return ""
        first = first_difference(partial(scores, field), partial(scores, other), last_observed)
    return first.where if first else "model"


@check(explained_by=["loss_layout", "not_log_probabilities", "labels_not_shifted"])
def future_leak(probe: Probe) -> Findings:
    """A prediction of the next token or value depends on later inputs, through attention, an RNN or a convolution."""
    found = _shifts(probe).get(1)
    if found is None or len([1 for _, source in _sequences(probe.trace, True) if source == found.source]) > 2:
        return
    if where := _felt(probe, found, slice(_middle(found) + 1, None), slice(_middle(found) + 1)):
        routed = any(op.name in ROUTING and op.learned for op in probe.trace.ops if op.owned)
        help = "use a causal mask (mind which way its booleans go), a one-way RNN, or padding on the left only"
        message = "the model sees the future: changing later positions changes its earlier predictions"
        yield (warning if routed else error)(message, where, help)


@check(explained_by=["every_label_ignored", "constant_target"])
def padding_in_loss(probe: Probe, share: float = 0.1) -> Findings:
    """One label fills the ends of the sequences, and the loss counts it."""
    for term in probe.terms:
        if not term.labelled or not term.field or (labels := probe.trace.fields[term.field]).ndim != 2:
            continue
        counted = term.target.flatten()[term.counted]
        if not len(counted):
            continue
        filler = counted.mode().values
        filled = labels == filler
        at_ends = max(int(side.cummin(1).values.sum()) for side in (filled, filled.flip(1)))
        part = float((counted == filler).float().mean())
        runs = int((filled[:, 0] | filled[:, -1]).sum())
        if part > share and at_ends > 0.95 * filled.sum() and at_ends > 2 * runs > 2 and len(counted.unique()) > 2:
            message = f"{part:.0%} of the labels that the loss counts are padding: id {int(filler)} fills the ends"
            yield warning(message, term.op.where, f"pass ignore_index={int(filler)}, or set those labels to -100")
