"""Looks inside the model during training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .core.batches import fields, transform
from .core.world import whole
from .data import Reader
from .engine import Engine
from .probe.summary import rms
from .probe.trace import Trace
from .probe.trial import thin
from .tracking import Tracker


@contextmanager
def watching(engine: Engine, batch: Any, step: int, tracker: Tracker) -> Iterator[None]:
    """Around one step: gradient histograms, update-to-weight ratios, activation statistics and dead units."""
    named = {name: p for name, p in engine.model.named_parameters() if p.requires_grad}
    before = {name: thin(whole(p)).float() for name, p in named.items()}
    yield
    seen: dict[str, Any] = {"step": step}
    for name, p in named.items():
        if p.grad is not None and (gradient := thin(whole(p.grad)).float().cpu()).isfinite().all():
            seen[f"gradients/{name}"] = gradient
        if p.ndim > 1 and (size := rms(before[name])):
            seen[f"update_ratio/{name}"] = rms(thin(whole(p)).float() - before[name]) / size
    batch = transform(lambda t: t.to(engine.world.device), batch)
    restore_statistics = engine.remember_statistics()
    with torch.no_grad():
        trace = Trace(engine.model, batch).record(lambda: engine.task.step(engine.model, batch))
    restore_statistics(True)
    engine.settle()
    for op in trace.ops:
        if op.sample is not None and op.module is not None and (op.layer or op.weights):
            name = trace.names.get(op.module) or "model"
            seen[f"activation_mean/{name}"] = float(op.sample.mean())
            seen[f"activation_std/{name}"] = float(op.sample.std())
            if any("elu" in child.name or child.name == "silu" for child in op.children):
                seen[f"dead_units/{name}"] = float((op.sample.amax(0) <= 0).float().mean())
    tracker.log(seen)


def first_bad_layer(engine: Engine, data: Reader, step: int) -> str:
    """Run a step's batch again, with no update, and see where a value first stops being finite."""
    options, places = engine.options, list[str]()
    [batches] = data.steps(range(step, step + 1), options.batch_size, options.accumulate, engine.world)

    def note(place: str, values: Any) -> None:
        if not all(t.isfinite().all() for t in fields(values).values() if not t.is_sparse):
            places.append(place)

    note("the batch itself", batches)
    restore_statistics = engine.remember_statistics()
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for name, module in engine.model.named_modules():
            place = f"{name or 'model'} ({type(module).__name__})"
            hooks.enter_context(module.register_forward_hook(lambda _, __, out, place=place: note(place, out)))
        note("the loss function", engine.backward(step, batches))
    restore_statistics(True)
    for name, p in reversed(list(engine.model.named_parameters())):
        note(f"the gradient of {name}", p.grad if p.grad is None else whole(p.grad))
    return places[0] if places else "a place that a second run of the batch did not show"
