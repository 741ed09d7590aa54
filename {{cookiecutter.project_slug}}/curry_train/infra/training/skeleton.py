"""A model without its weights, small enough to send to every rank.

It is taken from a model that was really built. A constructor that ran on the meta device would silently skip its own
init, its pretrained weights and its buffers' values.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from ..core.errors import UserError, some


@dataclass
class Slot:
    """The place of one weight."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    attributes: dict[str, Any]  # such as init's note that it was loaded


class Skeleton:
    """It keeps all else as it was: buffers, scalar parameters, ties, hooks and plain attributes."""

    def __init__(self, model: nn.Module) -> None:
        named = dict(model.named_parameters())
        unusual = [name for name, parameter in named.items() if type(parameter) is not nn.Parameter]
        if unusual:
            raise UserError(f"fsdp_large cannot shard lazy or quantized parameters: {some(unusual)}")
        weights = {name: parameter for name, parameter in named.items() if parameter.ndim > 0}
        self.slots = {name: Slot(w.shape, w.dtype, w.requires_grad, vars(w)) for name, w in weights.items()}
        names = {id(weight): name for name, weight in weights.items()}
        try:
            self.pickled = _pickled(model, names)
        except Exception as failure:
            place = _innermost_unpicklable(model, names)
            raise UserError(f"fsdp_large cannot send {place} to the other ranks: {failure}") from failure

    def filled(self, make_weight: Callable[[str, Tensor], Tensor]) -> nn.Module:
        """A new model. `make_weight` gets each weight's name, and its like on the meta device."""
        weights = {}
        for name, slot in self.slots.items():
            like = torch.empty(slot.shape, dtype=slot.dtype, device="meta")
            weights[name] = nn.Parameter(make_weight(name, like), slot.requires_grad)
            vars(weights[name]).update(slot.attributes)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Tensor:
                return weights[name]

        return Unpickler(io.BytesIO(self.pickled)).load()  # made by rank 0 of this run, never read from a file


def _pickled(module: nn.Module, names: dict[int, str]) -> bytes:
    class Pickler(cloudpickle.Pickler):  # which takes lambdas and local classes too
        def persistent_id(self, value: Any) -> str | None:
            return names.get(id(value))

    file = io.BytesIO()
    Pickler(file).dump(module)
    return file.getvalue()


def _innermost_unpicklable(module: nn.Module, names: dict[int, str], place: str = "model") -> str:
    for key, child in module.named_children():
        try:
            _pickled(child, names)
        except Exception:
            return _innermost_unpicklable(child, names, f"{place}.{key}")
    return f"{place} ({type(module).__name__})"
