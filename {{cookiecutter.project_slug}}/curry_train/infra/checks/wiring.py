"""What each output depends on, measured by changing the model's inputs and running it again."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.batches import fields, size, take, transform
from ..core.seeding import seed_all
from ..findings import Findings, Skip, check, error, warning
from ..probe import Probe, measurement
from ..probe.trace import RECURRENT, Op, Trace
from .parameters import ROUTING
from .signal import SILENCERS

Watch = Callable[[Op], None]
BROKEN = ("loss_not_finite", "degenerate_norm", "dropout_rate")


def same(tensor: Tensor) -> Tensor:
    return tensor


def differ(a: Tensor, b: Tensor) -> bool:
    """By more than rounding."""
    tolerance = 1e-5 if a.dtype in (torch.float32, torch.float64) else 0.02
    a, b = (t.float().nan_to_num(0, 0, 0) for t in (a, b))
    return a.shape == b.shape and bool(a.numel()) and bool((a - b).abs().max() > tolerance * a.abs().max())


def first_difference(
    one: Callable[[Watch], Any], other: Callable[[Watch], Any], part: Callable[[Op], Tensor | None]
) -> Op | None:
    """The first operation where a part of the output differs between two runs."""
    seen: list[list[tuple[Op, Tensor]]] = []

    def watch(op: Op) -> None:
        op.out, whole = (op.out[0] if isinstance(op.out, tuple | list) else op.out), op.out
        if op.learned and isinstance(op.out, Tensor) and (values := part(op)) is not None:
            seen[-1].append((op, values.clone()))
        op.out = whole

    for run in (one, other):
        seen.append([])
        run(watch)
    return next((op for (op, a), (_, b) in zip(*seen) if differ(a, b)), None)


@dataclass
class Call:
    """The step's call of the model, to repeat with other arguments."""

    model: nn.Module
    module: nn.Module
    arguments: Any
    count: int  # of examples

    def run(self, change: Callable[[Tensor], Tensor] = same, watch: Watch | None = None, seed: int = 0) -> Trace:
        args, kwargs = given = transform(lambda t: change(t).clone(), self.arguments)
        seed_all(seed)
        trace = Trace(self.model, given, watch, samples=False).record(lambda: self.module(*args, **kwargs))
        if trace.failure:
            raise Skip("the model cannot run on changed inputs in eval mode")
        return trace

    def outputs(self, trace: Trace) -> list[Tensor]:
        """What the model gives for each example."""
        for found in (fields(trace.result).values(), [head.out for head in trace.heads]):
            each = [t for t in found if t.shape[:1] == (self.count,) and t.is_floating_point() and not t.is_sparse]
            if each := [t for t in each if (op := trace.maker(t)) and not _pairs(op, self.count)]:
                return each
        raise Skip("the model gives no output for each example")

    @property
    def inputs(self) -> list[Tensor]:
        return [t for t in fields(self.arguments).values() if t.shape[:1] == (self.count,) and not t.is_sparse]


def _pairs(op: Op, count: int) -> bool:
    """Whether this is a table of similarities between the examples."""
    return op.shape == (count, count) and any(
        o.name in ("matmul", "mm", "einsum") and not o.layer for o in op.ancestors(lambda o: not o.layer)
    )


@measurement
def _baseline(probe: Probe) -> tuple[Call, Trace]:
    calls = [call for call in probe.trace.calls if size(call[1:]) and any(True for _ in call[0].parameters())]
    if not calls:
        raise Skip("the step calls no module of the model")
    module, *arguments = calls[0]
    arguments = transform(Tensor.detach, arguments)
    with probe.inference():
        with suppress(Skip):
            few = take(arguments, 3 if probe.costly else 7)
            call = Call(probe.model, module, few, size(few))
            return call, call.run()
        call = Call(probe.model, module, arguments, size(arguments))
        return call, call.run()


def swap(old: Tensor, new: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda tensor: new if tensor is old else tensor


def _changes(probe: Probe, change: Callable[[Tensor], Tensor]) -> bool:
    """Whether this change of the inputs changes any output. Fresh norms can hide it in eval mode, so try both."""
    call, base = _baseline(probe)
    for training in (False, True):
        with probe.inference(training):
            before, after = call.run() if training else base, call.run(change)
        pairs = zip(fields(before.result).values(), fields(after.result).values())
        if any(a.shape != b.shape or not a.equal(b) for a, b in pairs):
            return True
    return False


def _drops(op: Op) -> bool:
    """Whether this is dropout in any spelling."""
    if op.name in ("rand", "rand_like"):
        return any(child.name in ("gt", "lt", "ge", "le") for child in op.children)
    rate = op.argument(4, "dropout_p") if op.name == "scaled_dot_product_attention" else op.kwargs.get("dropout_p")
    return bool(rate) or "dropout" in op.name or op.name.startswith("bernoulli")


@check(explained_by=[*BROKEN, "norm_settings"])
def eval_mode_ignored(probe: Probe) -> Findings:
    """Dropout or batch statistics stay on in eval mode."""
    call, base = _baseline(probe)
    draws = [op for op in base.used if _drops(op)]
    for op in base.used:
        if op.name == "batch_norm" and op.kwargs["training"] and op.args[1] is not None:
            message = "batch_norm stays in training mode in eval, so it ignores and changes its running statistics"
            yield warning(message, op.where, "pass training=self.training")
            return
    if any(op.kwargs.get("training", True) for op in draws):
        with probe.inference():
            first = first_difference(partial(call.run, same), partial(call.run, same, seed=1), lambda op: op.out)
        if first and not any(op.name.startswith(("randn", "normal", "randint")) for op in first.ancestors()):
            message = f"dropout stays on in eval mode, so the output of {first.name} is random"
            yield warning(message, first.where, "pass training=self.training, or use nn.Dropout")


@check(explained_by=[*BROKEN, "not_log_probabilities", "loss_layout"])
def examples_mix(probe: Probe) -> Findings:
    """One example's output depends on other examples in the batch, in eval mode."""
    call, base = _baseline(probe)
    count, given = call.count, fields(call.arguments).values()
    ids = [t for t in given if t.ndim and not t.is_floating_point()]
    if count < 2 or any(len(t) not in (1, count, t.shape[-1]) for t in ids):
        raise Skip("the batch is not a stack of several examples")
    if any(t.is_sparse or t.shape == (count, count) for t in (*given, *probe.model.buffers())) and count > 7:
        raise Skip("the examples are nodes of one graph")
    if any(op.name == "batch_norm" and op.kwargs.get("training") for op in base.ops):
        raise Skip("a norm uses batch statistics in eval mode too")
    moved = (count - 1) // 2
    others = torch.arange(count) != moved
    content = [t for t in call.inputs if t.ndim > 1] or call.inputs

    def change(t: Tensor) -> Tensor:
        return torch.cat([t[:moved], t[-1:], t[moved + 1 :]]) if any(t is c for c in content) else t

    with probe.inference():
        before = call.outputs(base)
        if not any(differ(a[others], b[others]) for a, b in zip(before, call.outputs(call.run(change)))):
            return
        if any(map(differ, before, call.outputs(call.run()))):
            raise Skip("the model carries state from one batch to the next")
        runs = partial(call.run, same), partial(call.run, change)
        first = first_difference(*runs, lambda op: op.out[others] if op.shape[:1] == (count,) else None)
    if any(op.name in ROUTING and op.learned for op in base.ops):
        raise Skip("examples compete for experts")
    if not probe.stacked and any(t.shape[:2] == before[0].shape[:2] and before[0].ndim > 2 for t in content):
        raise Skip("axis 0 of these batches may be time")
    certain = first is not None and first.name in RECURRENT | {"multi_head_attention_forward", "view", "reshape"}
    message = "examples mix across the batch: changing one changes the outputs of other examples"
    help = "check batch_first, the dim of each softmax, mean and norm, and any view that should be a permute"
    where = f"{first.name} in {first.where}" if first else "model"
    yield (error if certain and probe.stacked else warning)(message, where, help)


@check(explained_by=[*BROKEN, *SILENCERS, "examples_mix", "init_loss"])
def ignored_input(probe: Probe) -> Findings:
    """The output does not depend on an input, or on the later half of one."""
    call, base = _baseline(probe)
    names = {id(t): name for name, t in fields(call.arguments, "").items()}
    for given in call.inputs:
        if (given.ndim < 2 and not given.is_floating_point()) or given.equal(other := given.roll(1, 0)):
            continue
        name = f"argument {names[id(given)][3:].strip('[]')} of {base.describe(call.module)}"
        half = given.shape[1] // 2 if given.ndim > 1 else 0
        late = torch.cat([given[:, :half], other[:, half:]], 1) if half else other
        if not late.equal(given) and _changes(probe, swap(given, late)):
            continue
        if not _changes(probe, swap(given, other)):
            yield warning("the model ignores this input: the output does not depend on it", name, "use it in forward()")
        elif half > 1 and len(call.inputs) == 1 and not late.equal(given):
            message = f"the model ignores the input's later half: the output does not depend on positions {half} and up"
            yield warning(message, name, "check the slicing; a sequence's summary is at its last step, not its first")


@check(explained_by=BROKEN)
def unused_mask(probe: Probe) -> Findings:
    """The batch has a padding mask that the step never reads."""
    if probe.terms and all(term.target.numel() > size(probe.batch) for term in probe.terms):
        return  # with a label for each token, the labels can do the masking
    for name, mask in probe.trace.fields.items():
        used = (maker := probe.trace.maker(mask)) and maker.children
        if "mask" in name.lower() and mask.ndim == 2 and not used and not mask.all() and len(mask.unique()) == 2:
            yield warning("the batch has a padding mask that the step ignores", name, "pass it to the model")


@check(explained_by=[*BROKEN, "vanishing_signal", "input_scale", "discarded_result"])
def no_nonlinearity(probe: Probe) -> Findings:
    """Stacked layers compute one linear function."""
    call, base = _baseline(probe)
    if len(call.inputs) != 1 or not call.inputs[0].is_floating_point() or len(base.heads) != 1:
        return
    head, given = base.heads[0], call.inputs[0]
    width = min(given[0].numel(), head.shape[head.axis])
    hidden = [op for op in head.ancestors()[1:] if op.layer and any(w.requires_grad for w in op.weights)]
    if not hidden or min(math.prod(op.shape[1:]) for op in hidden) < width:  # a bottleneck is linear on purpose
        return
    if any(op.name in RECURRENT | {"relu", "gelu", "silu", "tanh", "softmax"} for op in head.ancestors()):
        return
    a, b = (3 * torch.randn_like(given) for _ in range(2))
    with probe.inference():
        at_a, at_b, between = (call.run(swap(given, x)).heads[0].out.float() for x in (a, b, (a + b) / 2))
    if (at_a + at_b - 2 * between).norm() < 1e-4 * (at_a - at_b).norm():
        message = f"the model has no non-linearity: its {len(hidden) + 1} stacked layers compute one linear function"
        yield warning(message, hidden[-1].where, "put an activation between them; LeakyReLU(True) has a slope of 1")
