"""Batches of any shape: tensors nested in tuples, lists, mappings, dataclasses and plain objects."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    return () if callable(value) else getattr(value, "__dict__", {}).items()


def fields(value: Any, name: str = "batch", depth: int = 6) -> dict[str, Tensor]:
    """Every tensor in `value`, under the expression that reaches it, such as "batch['labels']"."""
    if isinstance(value, Tensor):
        return {name: value}
    found: dict[str, Tensor] = {}
    for key, part in _parts(value) if depth else ():
        found |= fields(part, f"{name}[{key!r}]", depth - 1)
    return found


def transform(change: Callable[[Tensor], Any], value: Any, depth: int = 6) -> Any:
    """A copy of `value` with `change` applied to every tensor."""
    if isinstance(value, Tensor):
        return change(value)
    parts = {key: transform(change, part, depth - 1) for key, part in _parts(value)} if depth else {}
    if all(parts[key] is part for key, part in _parts(value) if parts):
        return value
    if isinstance(value, list | tuple):
        return type(value)(*parts.values()) if hasattr(value, "_fields") else type(value)(parts.values())
    value = copy.copy(value)
    for key, part in parts.items():
        (value if isinstance(value, Mapping) else vars(value))[key] = part  # type: ignore[index]
    return value


def size(batch: Any) -> int:
    """The number of examples: the commonest leading dimension."""
    leading = Counter(t.shape[0] for t in fields(batch).values() if t.ndim and not t.is_nested)
    return leading.most_common(1)[0][0] if leading else 0


def take(batch: Any, count: int) -> Any:
    """The first examples, or the whole batch when its tensors do not all run along one axis of examples."""
    if len({t.shape[:1] if t.layout == torch.strided else None for t in fields(batch).values()}) > 1:
        return batch
    return transform(lambda t: t[:count] if t.ndim and t.layout == torch.strided else t, batch)


def device_of(model: nn.Module) -> torch.device:
    return next((p.device for p in model.parameters()), torch.device("cpu"))
