"""What a checkpoint can hold. It must load with weights_only=True, which runs no code from the file."""

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UserError

ARRAY_KEY = "numpy.dtype"  # marks a dict that stands for a NumPy value


def encode(state: Any) -> Any:
    """With each NumPy array or scalar as a dict of plain values and a tensor of its bytes."""
    if isinstance(state, np.ndarray | np.generic) and not state.dtype.hasobject:
        content = np.frombuffer(state.tobytes(), np.uint8).copy()
        shape = list(state.shape) if isinstance(state, np.ndarray) else None
        return {ARRAY_KEY: np.lib.format.dtype_to_descr(state.dtype), "shape": shape, "bytes": torch.tensor(content)}
    return map_parts(encode, state)


def decode(state: Any) -> Any:
    if isinstance(state, dict) and ARRAY_KEY in state:
        values = state["bytes"].numpy().view(np.lib.format.descr_to_dtype(state[ARRAY_KEY]))
        return values[0] if state["shape"] is None else values.reshape(state["shape"])
    return map_parts(decode, state)


def map_parts(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)  # a state dict keeps its modules' versions in an attribute
        for key, part in value.items():
            changed[key] = change(part)
        return changed
    if type(value) in (list, tuple):
        return type(value)(map(change, value))
    return value


def numpy_globals() -> list[Any]:
    """What unpickling a plain array calls. A checkpoint of format 1 may hold some, from `get_extra_state`."""
    rebuilders = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    dtypes = {type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"}
    return [np.ndarray, np.dtype, *rebuilders, *dtypes]


def can_hold(value: Any) -> bool:
    """Whether it would load again as it is."""
    file = io.BytesIO()
    try:
        torch.save(_without_tensors(value), file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def require_storable(state: Any, name: str) -> None:
    """Name the innermost part of an encoded state that would make the checkpoint unreadable."""
    if can_hold(state):
        return
    if isinstance(state, dict):
        for key, part in state.items():
            require_storable(part, f"{name}[{key!r}]")
    if isinstance(state, list | tuple):
        for index, part in enumerate(state):
            require_storable(part, f"{name}[{index}]")
    raise UserError(f"{name} is a {type(state).__name__}, which a checkpoint cannot hold; use plain values or tensors")


def _without_tensors(value: Any) -> Any:
    """They always load, and would make the trial as slow as the real thing."""
    return None if type(value) is Tensor else map_parts(_without_tensors, value)
