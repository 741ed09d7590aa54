"""Puts back whatever an experiment changes: weights, buffers, gradients, modes, attributes and random states."""

import copy
import functools
import inspect
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.seeding import random_state_kept
from ..core.wrappers import PARALLEL_WRAPPERS

PLAIN = (str, bytes, int, float, type(None), type, type(sys), np.ndarray)


def reachable(*roots: Any, depth: int = 7) -> list[Any]:
    """The objects that `roots` hold in attributes, short containers, closures and the globals that their code names."""
    seen: dict[int, Any] = {}
    for _ in range(depth):
        new = {id(item): item for item in roots if not isinstance(item, PLAIN) and id(item) not in seen}
        seen |= new
        roots = tuple(part for item in new.values() for part in _held_by(item))
    return list(seen.values())


def _held_by(item: Any) -> Iterable[Any]:
    if isinstance(item, list | tuple | dict):
        return () if len(item) > 64 else item.values() if isinstance(item, dict) else item
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if inspect.ismethod(item):
        return item.__self__, item.__func__
    if inspect.isfunction(item):
        if (item.__module__ or "").startswith("torch."):
            return ()
        held = [item.__defaults__, *(item.__globals__.get(name) for name in item.__code__.co_names)]
        return held + [cell.cell_contents for cell in item.__closure__ or () if cell != type(cell)()]
    if isinstance(item, nn.Module):
        return [value for module in item.modules() for key, value in vars(module).items() if key[0] != "_"]
    if isinstance(item, Tensor):
        return ()
    methods = (vars(type(item)).get(name) for name in ("__getitem__", "__iter__", "__call__"))
    return [*getattr(item, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]


def _remember_generator(item: Any) -> Callable[[], Any] | None:
    if isinstance(item, np.random.Generator):
        return functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    if isinstance(item, torch.Generator | np.random.RandomState):
        return functools.partial(item.set_state, item.get_state())  # type: ignore[arg-type]
    return functools.partial(item.setstate, item.getstate()) if type(item) is random.Random else None


def _remember_attributes(item: Any) -> Callable[[], None]:
    kind, attributes = type(item), dict(vars(item))
    containers = [(v, copy.copy(v)) for v in attributes.values() if isinstance(v, dict | set) and len(v) < 4096]

    def restore() -> None:
        object.__setattr__(item, "__class__", kind)  # a lazy layer changes its class on first use
        vars(item).clear()
        vars(item).update(attributes)
        for container, content in containers:
            container.clear()
            container.update(content)

    return restore


def _remember_tensor(tensor: Tensor) -> Callable[[], None]:
    kind, data = type(tensor), tensor.data
    values = data.to("cpu", copy=True)  # on the host, so that accelerator memory stays free for the experiments

    def restore() -> None:
        tensor.__class__, tensor.data = kind, data
        data.copy_(values)

    return restore


@contextmanager
def gradients_kept(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Start with no gradients, and end with the ones that were there."""
    before = {tensor: tensor.grad for tensor in tensors}
    try:
        for tensor in before:
            tensor.grad = None
        yield
    finally:
        for tensor, gradient in before.items():
            tensor.grad = gradient


@contextmanager
def sandbox(model: nn.Module, code: Any, data: Any, extra: Iterable[Tensor] = ()) -> Iterator[Callable[[], None]]:
    """Run eagerly in this one process, then restore everything. Yields a function that restores the tensors early."""
    held, sources = reachable(model, code), reachable(data)
    modules = {module: None for item in held if isinstance(item, nn.Module) for module in item.modules()}
    owned = [value for m in modules for part in (m._parameters, m._buffers, vars(m)) for value in part.values()]
    small = [item for item in held if type(item) is Tensor and item.numel() < 2**20]  # queues, running means
    tensors = {t: None for t in (*owned, *small, *extra) if isinstance(t, Tensor) and t.is_leaf}
    dense = [t for t in tensors if t.layout == torch.strided and (nn.parameter.is_lazy(t) or 0 not in t.stride())]
    cursors = [item for item in sources if hasattr(type(item), "__iter__") or hasattr(type(item), "__getitem__")]
    with ExitStack() as undo:
        undo.enter_context(random_state_kept())
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(torch.enable_grad())
        undo.callback(torch.clear_autocast_cache)
        undo.enter_context(gradients_kept(tensors))
        if "torch._dynamo" in sys.modules:  # importing it takes a second, and without it nothing is compiled
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for restore in filter(None, map(_remember_generator, held + sources)):
            undo.callback(restore)
        for item in (*modules, *(c for c in cursors if hasattr(c, "__dict__") and not isinstance(c, Tensor))):
            undo.callback(_remember_attributes(item))
        ready = [t for t in dense if not nn.parameter.is_lazy(t) and not t.is_inference()]
        restores = [undo.callback(_remember_tensor(t)) for t in ready]
        for lazy in filter(nn.parameter.is_lazy, dense):
            undo.callback(_remember_tensor(lazy))
        for module in modules:
            if isinstance(module, PARALLEL_WRAPPERS):
                module.forward = module.module.forward  # type: ignore[method-assign]  # no collectives to wait on

        def rewind() -> None:
            for restore in restores:
                restore()
            torch.clear_autocast_cache()

        yield rewind


@contextmanager
def state_kept(model: nn.Module, step: Any, data: Any) -> Iterator[None]:
    """Restore everything but the values of the model's parameters. Lazy layers stay materialized."""
    lazy = [m for m in model.modules() if isinstance(m, nn.modules.lazy.LazyModuleMixin)]
    with sandbox(model, step, data):
        yield
        values = {p: p.detach().clone() for p in model.parameters() if not nn.parameter.is_lazy(p)}
        layers = [(m, _remember_attributes(m)) for m in lazy]
        buffers = [_remember_tensor(b) for m in lazy for b in m.buffers(False)]
    for restore in [*(restore for _, restore in layers), *buffers]:
        restore()
    for parameter, value in values.items():
        if nn.parameter.is_lazy(parameter):
            parameter.materialize(value.shape)
        parameter.data.copy_(value)
