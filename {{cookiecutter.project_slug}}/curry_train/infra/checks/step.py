"""Stage 1: the step runs, and gives one finite loss with finite gradients."""

import math
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import some
from ..findings import Findings, check, error
from ..probe import Probe
from ..probe.trace import OURS, TORCH, Op, OutOfRange, Trace, index_limit, tensors_in


def _show(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}"


def _finite(value: Any) -> bool:
    return all(bool(t.isfinite().all()) for t in tensors_in([value]) if t.layout == torch.strided)


def _extreme_runs(probe: Probe) -> list[Trace]:
    """The step on the batches whose ids or labels look out of range. Only running it shows whether they are."""
    runs = []
    for op in probe.trace.used:
        if (found := index_limit(op)) is None:
            continue
        for name in op.sources:
            if (first := probe.trace.fields[name]).is_floating_point() or not first.numel():
                continue
            if (last := int(first.max())) >= found[1] and last != op.kwargs.get("ignore_index"):
                continue  # these are not the indices themselves
            for scan in probe.scans:
                values = scan.values(name)
                odd = values[((values < 0) | (values >= found[1])) & (values != op.kwargs.get("ignore_index", -100))]
                if len(odd) and not (first == odd[0]).any():
                    holds = [name in batch and bool((batch[name] == odd[0]).any()) for batch in scan.fields]
                    runs.append(probe.run(scan.batches[holds.index(True)]))
    return runs


@check(stage=1)
def label_out_of_range(probe: Probe) -> Findings:
    """A class label or token id lies outside what the head or the embedding allows, in any batch read."""
    for run in [probe.attempt] if probe.attempt.failure else _extreme_runs(probe):
        if isinstance(run.failure, OutOfRange) and run.failed:
            yield error(str(run.failure), run.failed.where, "number them from 0, and size the layer from the data")
            return


@check(stage=1, explained_by=["label_out_of_range"])
def step_raises(probe: Probe) -> Findings:
    """The forward pass or the loss raises: shapes, dtypes or devices disagree."""
    trace = probe.attempt
    if trace.failure is None:
        return
    reason = f"{type(trace.failure).__name__}: {str(trace.failure).strip().partition(chr(10))[0]}"
    if trace.failed is None:
        frames = traceback.extract_tb(trace.failure.__traceback__)
        frame = next((f for f in reversed(frames) if not f.filename.startswith((TORCH, OURS))), frames[-1])
        place = [*map(trace.describe, trace.stack[-1:]), f"{Path(frame.filename).name}:{frame.lineno}"]
        shapes = some(f"{name} {_show(t)}" for name, t in trace.fields.items())
        yield error(f"the step raised {reason} (given {shapes})", ", ".join(place), "fit the step to these batches")
        return
    given = list(tensors_in((*trace.failed.args, *trace.failed.kwargs.values())))
    differ = "devices" if len({t.device for t in given}) > 1 else "dtypes" if "type" in reason[8:] else "shapes"
    message = f"{trace.failed.name} raised {reason} (given {some(map(_show, given))})"
    yield error(message, trace.failed.where, f"make the {differ} of its arguments agree, and their values valid")


@check(stage=1, explained_by=["step_raises"])
def loss_not_scalar(probe: Probe) -> Findings:
    """The step returns something other than a tensor of one value."""
    result = probe.attempt.result
    if probe.attempt.failure is None and not (isinstance(result, Tensor) and result.numel() == 1):
        given = f"has shape {list(result.shape)}" if isinstance(result, Tensor) else f"is a {type(result).__name__}"
        yield error(f"the loss {given}, not a scalar tensor", "the step", "return one tensor: .mean(), and no .item()")


@check(stage=1)
def loss_detached(probe: Probe) -> Findings:
    """The loss is not tied to the autograd graph."""
    if probe.trace.result.grad_fn:  # requires_grad_() on the loss only hides the fault
        return
    if not probe.parameters:
        yield error("every parameter is frozen, so there is no gradient", "model", "set requires_grad on some")
        return
    cuts = [op for op in probe.trace.used if op.name in ("detach", "data", "argmax", "tensor", "long", "gt", "eq")]
    where = f"{cuts[-1].name} at {cuts[-1].where}" if cuts else "the step"
    help = "remove the .detach(), .item(), argmax, NumPy call or no_grad between the model and the loss"
    yield error("the loss is cut off from the graph, so no parameter gets a gradient", where, help)


@check(stage=1)
def parameters_not_finite(probe: Probe) -> Findings:
    """A parameter holds NaN or infinity."""
    named = {name: p for name, p in probe.model.named_parameters() if not nn.parameter.is_lazy(p)}
    if bad := [name for name, p in named.items() if not p.detach().sum().isfinite() and not _finite(p)]:
        yield error(f"{some(bad)}: parameter values are not finite", bad[0], "initialize or load them again")


@check(stage=1, explained_by=["parameters_not_finite"])
def data_not_finite(probe: Probe) -> Findings:
    """An example holds NaN or infinity that the step does not mask."""
    for scan in probe.scans:
        for name in scan.fields[0] if scan.fields else ():
            if not scan.fields[0][name].is_floating_point() or scan.values(name).sum().isfinite():
                continue
            holes = [(i, ~batch[name].isfinite()) for i, batch in enumerate(scan.fields) if name in batch]
            for index, hole in [(i, hole) for i, hole in holes if hole.any()][:1]:
                run = probe.run(scan.batches[index])
                if run.failure or not _finite(run.result) or not math.isfinite(sum(probe.gradient_norms(run).values())):
                    row, *column = hole.nonzero()[0].tolist() or [0]
                    place = f"example {sum(scan.sizes[:index]) + row} as read" + f", column {column}" * bool(column)
                    kind = "inputs" if name in probe.trace.inputs else "targets"
                    count = sum(int(hole.sum()) for _, hole in holes)
                    message = f"the {scan.name} data's {kind} are not finite: {count} NaN or infinite in {scan}"
                    yield error(message, f"{name}, {place}", "fill in or drop them; check any division by a zero std")
                    return


@check(stage=1)
def every_label_ignored(probe: Probe) -> Findings:
    """The loss ignores every label."""
    for term in probe.terms:
        ignored = term.ignored
        if not term.labelled or (term.target != ignored).any():
            continue
        everywhere = term.origin and bool((probe.train.values(term.origin) == ignored).all())
        if everywhere or not _finite(term.op.out):
            extent = str(probe.train) if everywhere else "the first batch"
            message = f"every label in {extent} is {ignored}, which {term.name} ignores"
            yield error(message, term.op.where, "mask only the padding or prompt, and truncate after the answer")


@check(
    stage=1, explained_by=["parameters_not_finite", "data_not_finite", "every_label_ignored", "target_outside_domain"]
)
def loss_not_finite(probe: Probe) -> Findings:
    """An output or the loss is NaN or infinite. Names the operation where that starts."""
    if _finite(probe.trace.result):
        return
    bad: set[Op] = set()
    run = probe.run(probe.batch, lambda op: None if _finite(op.out) else bad.add(op))
    chain = [run.maker(run.result) or probe.trace.ops[-1]]
    while earlier := [parent for parent in chain[-1].parents if parent in bad]:  # a masked -inf ends the chain
        chain.append(earlier[0])
    message = f"the initial loss is not finite ({run.result.item()}), starting from the output of {chain[-1].name}"
    help = "keep its arguments in its domain: no log, root or division of zero, no overflow, no fully masked row"
    yield error(message, chain[-1].where, help)


@check(stage=1, explained_by=["loss_not_finite", "loss_detached"])
def gradient_not_finite(probe: Probe) -> Findings:
    """The backward pass raises, or gives NaN or infinity from a finite loss."""
    if probe.backward_failure:
        reason = str(probe.backward_failure).partition(" Hint:")[0]
        yield error(f"the backward pass raised: {reason}", "the step", "avoid in-place changes to what it needs")
        return
    if not (bad := [name for name, p in probe.parameters.items() if not math.isfinite(probe.gradients.get(p, 0))]):
        return
    culprits: list[Op] = []

    def watch(op: Op) -> None:
        if isinstance(op.out, Tensor) and op.out.grad_fn:
            op.out.grad_fn.register_hook(lambda given, _: None if _finite(given) else culprits.append(op))

    probe.gradient_norms(probe.run(probe.batch, watch))
    source, where = (f", starting from {culprits[0].name}", culprits[0].where) if culprits else ("", some(bad))
    help = "add an epsilon inside sqrt, log, acos, pow or a division; torch.where does not shield a gradient"
    yield error(f"the loss is finite but the gradient is not finite{source}", where, help)
