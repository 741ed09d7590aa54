"""Tasks that predict the next token or value: the shift, the padding and the view of the future."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..batches import fields, transform
from ..findings import Findings, Skip, check, error, warning
from ..probe import Probe, measurement
from ..probe.terms import Term, find_terms
from ..probe.trace import Op, Trace
from .parameters import ROUTING
from .wiring import differ, first_difference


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
        for axis in range(given.ndim if given.ndim > 1 else 0):
            length, rest = divmod(term.target.numel() * given.shape[axis], given.numel())
            if rest or length < 4 or not 0 <= given.shape[axis] - length <= 2:
                continue
            alignment = Alignment(term, given, source, axis, 0)
            x, y = given.detach().movedim(axis, 0).flatten(1), alignment.by_time(term.target)
            counted = alignment.by_time(term.counted) if term.labelled else torch.ones_like(y, dtype=torch.bool)
            for shift in (1, 0, 2, -1) if term.labelled else (1,):
                at = torch.arange(max(0, -shift), min(len(y), len(x) - shift))
                wanted, seen = y[at][counted[at]], x[at + shift][counted[at]]
                changing = (
                    (wanted != wanted.mode().values) if len(wanted) else wanted.bool()
                )  # padding matches any shift
                if changing.sum() >= 6 and (wanted == seen)[changing].float().mean() > (0.75 if shift == 1 else 0.97):
                    found.append(Alignment(term, given, source, axis, shift))
    return min(found, key=lambda alignment: alignment.shift != 1, default=None)


@measurement
def _shifts(probe: Probe) -> dict[int, Alignment]:
    return {alignment.shift: alignment for term in probe.terms if (alignment := _align(term))}


@check
def labels_not_shifted(probe: Probe) -> Findings:
    """Each position's label is a token that the model has just been given."""
    shifts = _shifts(probe)
    if 1 not in shifts and (found := shifts.get(0) or shifts.get(-1)):
        token = "the input token at the same position" if found.shift == 0 else "the previous input token"
        report = warning if _look_ahead(probe, found) else error  # an autoencoder sees everything, and may mean it
        message = f"the labels are not shifted ahead: each equals {token}, so the model only has to copy"
        yield report(message, found.term.op.where, "shift once: inputs ids[:, :-1] and labels ids[:, 1:]")


@check
def labels_shifted_twice(probe: Probe) -> Findings:
    """Each position is scored on the token two places ahead."""
    shifts = _shifts(probe)
    if 1 not in shifts and 2 in shifts:
        message = "the labels are shifted twice: each position is scored on the token two places ahead"
        yield error(
            message, shifts[2].term.op.where, "shift in the data or in the loss; transformers models shift inside"
        )


def _look_ahead(probe: Probe, found: Alignment) -> str:
    """Change the input's later positions, and name the first place where an earlier prediction feels it."""
    batch = probe.few(4) if found.axis else probe.batch
    field, time = fields(batch)[found.source], found.given.shape[found.axis]
    axes = [
        axis for axis in (found.axis, *range(field.ndim)) if axis < field.ndim and 0 <= field.shape[axis] - time <= 2
    ]
    if not axes:
        raise Skip("the sequence is laid out anew inside the step")
    counted = found.by_time(found.term.counted).nonzero()[:, 0] if found.term.labelled else torch.arange(time)
    cut = min(int(counted.median()) + 1, time - 1)
    changed = field.clone()
    later = changed.movedim(axes[0], 0)[cut:]
    later.copy_(later + 1 if field.is_floating_point() else torch.where(later == field.max(), later - 1, field.max()))

    def earlier(watch: Callable[[Op], None] | None, values: Tensor) -> Tensor:
        run = probe.run(transform(lambda t: values if t is field else t, batch), watch)
        if run.failure or len(terms := find_terms(run)) != len(probe.terms):
            raise Skip("the step gives no such loss in eval mode")
        term = terms[probe.terms.index(found.term)]
        given = next(ids for ids, source in _sequences(run, term.labelled) if source == found.source and ids.ndim > 1)
        part = replace(found, given=given)
        if not term.labelled:
            return part.by_time(term.scores)[:cut]
        rows = part.by_time(torch.arange(term.target.numel(), device=field.device))[:cut].flatten()
        return term.rows(term.scores)[rows[part.by_time(term.counted)[:cut].flatten()]]

    def last_safe(op: Op) -> Tensor | None:
        return op.out.select(found.axis, cut - 1) if len(op.shape) > 2 and op.shape[found.axis] == time else None

    with probe.inference():
        before, after = earlier(None, field), earlier(None, changed)
        if before.shape != after.shape or not differ(before, after) or differ(before, earlier(None, field)):
            return ""
        first = first_difference(lambda watch: earlier(watch, field), lambda watch: earlier(watch, changed), last_safe)
    return first.where if first else "model"


@check(explained_by=["loss_layout", "not_log_probabilities"])
def future_leak(probe: Probe) -> Findings:
    """A prediction of the next token or value depends on later inputs, through attention, an RNN or a convolution."""
    found = _shifts(probe).get(1)
    if found is None or len([1 for _, source in _sequences(probe.trace, True) if source == found.source]) > 2:
        return
    if where := _look_ahead(probe, found):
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
            message = (
                f"{part:.0%} of the labels that the loss counts are padding: id {int(filler)} fills the sequences' ends"
            )
            yield warning(message, term.op.where, f"pass ignore_index={int(filler)}, or set those labels to -100")
