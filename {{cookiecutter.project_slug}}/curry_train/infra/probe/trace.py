"""One run of the user's step, seen operation by operation."""

from __future__ import annotations

import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ..core.batches import fields, transform
from ..findings import Skip

CONVOLUTIONS = {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
RECURRENT = {kind + cell for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")}
LOOKUPS = {"embedding", "embedding_bag"}
LAYERS = CONVOLUTIONS | RECURRENT | LOOKUPS | {"linear", "bilinear", "multi_head_attention_forward"}
PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "mv"}  # layers too, when one factor is a weight
NORMS = {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"}
SAMPLED = NORMS | {"sigmoid", "tanh", "softmax", "scaled_dot_product_attention"}  # besides the layers
SHAPE_ONLY = {f"{kind}_like" for kind in ("zeros", "ones", "full", "empty", "rand", "randn", "randint")}
FIRST_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}  # the other tensor lends only its shape or type
TORCH, OURS = f"{Path(torch.__file__).parent}{os.sep}", str(Path(__file__).parent)


class OutOfRange(IndexError):
    """Raised before the operation runs, since on a GPU a bad index takes the whole process down."""


@dataclass(eq=False, repr=False)
class Op:
    """One call of a torch function. Once a layer depends on it, it is in the `body` and lets go of its activations."""

    name: str
    func: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    out: Any = None
    shape: tuple[int, ...] = ()
    module: nn.Module | None = None
    place: str = ""
    line: str = ""
    parents: list[Op] = field(default_factory=list)
    children: list[Op] = field(default_factory=list)
    sources: frozenset[str] = frozenset()  # the batch fields that it depends on
    weights: list[Tensor] = field(default_factory=list)  # the parameters that it uses itself
    learned: bool = False  # it depends on a parameter
    owned: bool = False  # it ran inside the model, rather than in the step around it
    layer: bool = False
    body: bool = False
    overwritten: Tensor | None = None  # what an in-place operation started from
    incoming: Tensor | None = None  # a layer's input, thinned to [examples, values]
    sample: Tensor | None = None  # its output, thinned to [rows, units]
    gradient: Tensor | None = None  # the loss's gradient at those rows

    @property
    def where(self) -> str:
        stock = self.module is not None and type(self.module).__module__.startswith("torch.")
        return self.place if stock else ", ".join(filter(None, (self.place, self.line)))

    @property
    def axis(self) -> int:
        """Where the units lie in the output."""
        if self.name in ("batch_norm", "group_norm", "instance_norm"):
            return 1 - len(self.shape)
        return -1 - int(self.name[-2]) if self.name in CONVOLUTIONS else -1

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def ancestors(self, through: Callable[[Op], bool] = lambda _: True) -> list[Op]:
        """This operation and those that lead to it, nearest first, going on only through those that pass."""
        found, seen = [self], {self}
        for op in found:
            for parent in op.parents if through(op) else ():
                if parent not in seen:
                    seen.add(parent)
                    found.append(parent)
        return found

    def fill(self, units: Tensor) -> Tensor:
        """An output that gives each unit the same value everywhere."""
        return units.to(self.out).view(-1, *[1] * (-1 - self.axis)).expand(self.shape)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def as_rows(tensor: Tensor, axis: int) -> Tensor:
    """A copy as [rows, units], with the same rows for every tensor of this shape."""
    rows = tensor.detach().movedim(axis, -1).reshape(-1, tensor.shape[axis])
    keep = max(32, min(512, 2**17 // rows.shape[1]))
    return rows.to(torch.float32, copy=True) if len(rows) <= keep else rows[_some(len(rows), keep)].float()


@lru_cache(32)
def _some(count: int, keep: int) -> Tensor:
    return torch.randint(count, (keep,), generator=torch.Generator().manual_seed(0), device="cpu")


class Trace(TorchFunctionMode):
    """Records `run()`. `watch(op)` sees each operation as it ends, and may return another output for it."""

    def __init__(self, model: nn.Module, batch: Any, watch: Callable[[Op], Any] | None = None, samples: bool = True):
        super().__init__()
        self.model, self.batch, self.watch, self.samples = model, batch, watch, samples
        self.names = {module: name for name, module in model.named_modules()}
        self.fields = fields(batch)
        self.ops: list[Op] = []
        self.stack: list[nn.Module] = []
        self.calls: list[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]] = []  # the step's own calls of the model
        self.result: Any = None
        self.failure: Exception | None = None
        self.failed: Op | None = None
        self._makers: dict[int, tuple[weakref.ref[Tensor], Op]] = {}
        for name, tensor in self.fields.items():
            self._made(tensor, Op("batch", out=tensor, shape=tuple(tensor.shape), sources=frozenset([name])))

    def record(self, run: Callable[[], Any]) -> Trace:
        entering = register_module_forward_pre_hook(lambda module, _: self.stack.append(module))
        leaving = register_module_forward_hook(self._leave, with_kwargs=True)
        try:
            with entering, leaving, self:
                self.result = run()
        except Exception as failure:
            self.failure = failure
        finally:
            nn.modules.module._global_forward_hooks_with_kwargs.pop(leaving.id, None)  # the handle forgets this one
        return self

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        while self.stack and self.stack.pop() is not module:
            pass
        if module in self.names and not any(outer in self.names for outer in self.stack):
            self.calls.append((module, args, kwargs))

    def describe(self, module: nn.Module | None) -> str:
        name = self.names.get(module, "") or ("model" if module is self.model else "")
        return f"{name} ({type(module).__name__})" if name else "" if module is None else type(module).__name__

    def maker(self, tensor: Any) -> Op | None:
        reference, op = self._makers.get(id(tensor), (None, None))
        return op if reference and reference() is tensor else None

    def _made(self, tensor: Tensor, op: Op) -> None:
        self._makers[id(tensor)] = (weakref.ref(tensor), op)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" or torch._C._are_functorch_transforms_active():
            out = func(*args, **kwargs)
            if name != "__get__" or not isinstance(out, Tensor):
                return out
            name = getattr(func.__self__, "__name__", name)
        op = Op(name.strip("_"), func, args, kwargs, module=self.stack[-1] if self.stack else None)
        in_place = (name[-1:] == "_" and name[-2:] != "__") or name in ("__iadd__", "__imul__", "__setitem__")
        if in_place and args and isinstance(args[0], Tensor) and args[0].numel() < 2**20:
            op.overwritten = args[0].detach().clone()
        try:
            _check_indices(op)
            result = func(*args, **kwargs)
        except Exception:
            self.failed = self._locate(op)
            raise
        op.out = args[0] if name == "__setitem__" else result
        outputs = [t for t in tensors_in([op.out]) if not t.is_nested and not isinstance(t, nn.Parameter)]
        if not outputs:
            return result
        op.shape = tuple(outputs[0].shape)
        self._link(self._locate(op))
        if self.watch and (replacement := self.watch(op)) is not None:
            result = op.out = replacement
            outputs = list(tensors_in([result]))
        for tensor in outputs:
            self._made(tensor, op)
        if self.samples and op.shape and outputs[0].numel() and (op.layer or op.name in SAMPLED):
            self._sample(op, outputs[0])
        if op.layer:
            self._release(op)
        self.ops.append(op)
        return result

    def _locate(self, op: Op) -> Op:
        frame: Any = sys._getframe(2)
        while frame.f_back and frame.f_code.co_filename.startswith(TORCH):
            frame = frame.f_back
        if not frame.f_code.co_filename.startswith(OURS):
            op.line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"  # noqa: PTH119  (Path is slow)
        op.owned, op.place = any(module in self.names for module in self.stack), self.describe(op.module)
        return op

    def _link(self, op: Op) -> None:
        inputs = list(tensors_in((*op.args, *op.kwargs.values())))
        shape_only = op.name in SHAPE_ONLY or op.name.startswith("new_")
        matrix = False
        for tensor in [] if shape_only else inputs[:1] if op.name in FIRST_ONLY else inputs:
            parent = self.maker(tensor)
            if isinstance(tensor, nn.Parameter) or (parent is None and tensor.requires_grad):
                op.weights.append(tensor)
                op.learned, matrix = True, matrix or tensor.ndim > 1
            elif parent:
                op.parents.append(parent)
                parent.children.append(op)
                op.sources |= parent.sources
                op.learned |= parent.learned
                if parent.weights and not parent.sources and not parent.layer:  # a transposed or parametrized weight
                    op.weights += [w for w in parent.weights if not any(w is known for known in op.weights)]
                    matrix = matrix or tensor.ndim > 1
        op.layer = (op.name in LAYERS and bool(op.weights)) or (op.name in PRODUCTS and matrix and bool(op.sources))

    def _sample(self, op: Op, output: Tensor) -> None:
        if output.layout != torch.strided or output.is_complex():
            return
        if op.name == "scaled_dot_product_attention" and len(op.args) > 1:  # the weights, which it never hands out
            q, k = (t.detach().reshape(-1, *t.shape[-2:])[0, :64].float() for t in op.args[:2])
            op.sample = (q @ k.T * (op.kwargs.get("scale") or q.shape[1] ** -0.5)).softmax(1)
            return
        op.sample = as_rows(output, op.axis)
        if output.requires_grad:
            output.register_hook(lambda g: setattr(op, "gradient", g if g is None else as_rows(g, op.axis)))
        given = next((t for t in tensors_in(op.args) if (maker := self.maker(t)) and maker.sources), None)
        if not op.layer or given is None:
            return
        if given.is_floating_point() and given.ndim > 1 and given.layout == torch.strided:
            flat = given.detach()[:64].flatten(1)
            op.incoming = flat[:, :: flat.shape[1] // 1024 | 1].to(torch.float32, copy=True)

    def _release(self, layer: Op) -> None:
        def light(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [light(part) for part in value]
            return None if (maker := self.maker(value)) and maker.learned else value

        for op in layer.ancestors(lambda op: not op.body)[1:]:
            if op.learned and not op.body:
                op.args, op.kwargs = tuple(light(op.args)), {key: light(value) for key, value in op.kwargs.items()}
                op.out = op.overwritten = None
            op.body = True

    @cached_property
    def used(self) -> list[Op]:
        """The operations that lead to the result, in order."""
        makers = filter(None, map(self.maker, fields(self.result).values()))
        leading = {op for maker in makers for op in maker.ancestors()}
        return [op for op in self.ops if op in leading]

    @cached_property
    def layers(self) -> list[Op]:
        return [op for op in self.used if op.layer]

    @cached_property
    def tail(self) -> list[Op]:
        """The heads, and all that follows them to the loss."""
        return [op for op in self.used if not op.body]

    @cached_property
    def heads(self) -> list[Op]:
        return [op for op in self.tail if op.layer and isinstance(op.out, Tensor)]

    @cached_property
    def inputs(self) -> list[str]:
        """The batch fields that reach a layer."""
        return [name for name in self.fields if any(name in op.sources for op in self.layers)]

    @property
    def work(self) -> float:
        """Roughly the multiplications in its layers."""
        dense = [op for op in self.layers if op.name not in LOOKUPS and op.shape and op.shape[op.axis]]
        return sum(math.prod(op.shape) / op.shape[op.axis] * w.numel() for op in dense for w in op.weights)

    def replay(self, changes: Iterable[tuple[Tensor, Tensor]]) -> Callable[[Tensor], Tensor]:
        """Recompute the tail with some of its tensors replaced. Returns the map from old tensors to new."""
        forced = {id(old): new for old, new in changes}
        values = {key: new.clone() for key, new in forced.items()}
        assigned: set[int] = set()

        def current(tensor: Tensor) -> Tensor:
            return values[id(tensor)] if id(tensor) in values else tensor.detach()

        for op in self.tail:
            if id(op.out) in forced and id(op.out) not in assigned:
                assigned.add(id(op.out))  # later operations with this output are in-place ones, and must run
            elif any(id(tensor) in values for tensor in tensors_in((*op.args, *op.kwargs.values()))):
                args, kwargs = transform(current, (op.args, op.kwargs))
                if op.args and op.out is op.args[0] and id(op.out) not in values:
                    args = ((op.out if op.overwritten is None else op.overwritten).detach().clone(), *args[1:])
                try:
                    out = op.func(*args, **kwargs)
                except (RuntimeError, IndexError) as failure:
                    raise Skip(f"the loss's {op.name} cannot be computed again on other outputs") from failure
                made = tensors_in([args[0] if out is None else out])
                values |= {id(old): new for old, new in zip(tensors_in([op.out]), made)}
        return current


def index_limit(op: Op) -> tuple[Tensor, int] | None:
    """For a lookup or a loss over classes: the indices that it is given, and how many it allows."""
    if op.name in LOOKUPS and len(op.args) > 1 and op.args[0] is not None:
        table = op.args[1] if op.args[1] is not None else op.weights[0]
        return op.args[0], len(table)
    if op.name in ("cross_entropy", "nll_loss") and op.args[0] is not None and op.args[1].dtype == torch.long:
        scores, labels = op.args[:2]
        return labels[labels != op.kwargs.get("ignore_index", -100)], scores.shape[min(1, scores.ndim - 1)]
    return None


def _check_indices(op: Op) -> None:
    if (found := index_limit(op)) and found[0].numel() and not found[0].is_floating_point():
        low, high = (int(end) for end in found[0].aminmax())
        if low < 0 or high >= found[1]:
            kind, unit = ("id", "rows") if op.name in LOOKUPS else ("label", "classes")
            bad = low if low < 0 else high
            raise OutOfRange(f"{kind} {bad} is out of range: {op.name} has {found[1]} {unit}, 0 to {found[1] - 1}")
