"""A look inside the model during one step: gradients, update sizes, activations and dead units."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.world import whole

MOST_VALUES = 4096  # of one tensor; enough for a histogram


@contextmanager
def watching(model: nn.Module, compiled: bool) -> Iterator[dict[str, Any]]:
    """Put it around a step. The dict that it gives is filled when the step is over."""
    seen: dict[str, Any] = {}
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad or p.grad is not None}
    before = {name: _sample(parameter) for name, parameter in parameters.items()}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            has_matrix = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
            # A hook would make torch compile the model again, and TorchScript takes none.
            if has_matrix and not compiled and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(_note_output, seen, name or "model")))
        yield seen

    for name, parameter in parameters.items():
        if parameter.grad is None:
            continue
        gradient = _sample(parameter.grad)
        if gradient.isfinite().all():
            seen[f"gradients/{name}"] = gradient
        if parameter.ndim > 1 and before[name].any():
            update = _sample(parameter) - before[name]
            seen[f"update_ratio/{name}"] = float(update.norm() / before[name].norm())


def _sample(tensor: Tensor) -> Tensor:
    values = tensor.coalesce().values() if tensor.is_sparse else whole(tensor)
    values = values.detach().flatten()
    stride = len(values) // MOST_VALUES | 1  # odd, so that it does not keep to one column
    values = values[::stride].cpu()
    return (values.abs() if values.is_complex() else values).to(torch.float32, copy=True)


def _note_output(seen: dict[str, Any], name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
    if not isinstance(output, Tensor) or output.ndim < 2 or output.is_nested or not output.is_floating_point():
        return
    if torch._C._are_functorch_transforms_active():  # under vmap there are no values to read
        return
    values = _sample(output)
    seen[f"activation_mean/{name}"] = float(values.mean())
    seen[f"activation_std/{name}"] = float(values.std(correction=0))
    unit_axis = 1 if hasattr(module, "out_channels") else -1

    def note_dead_units(gradient: Tensor | None) -> None:
        if gradient is not None:
            by_unit = gradient.movedim(unit_axis, 0).flatten(1)  # [units, everything else]
            seen[f"dead_units/{name}"] = float((~by_unit.any(1)).float().mean())

    if output.requires_grad:
        output.register_hook(note_dead_units)
