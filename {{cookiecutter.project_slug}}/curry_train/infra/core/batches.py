"""Batches of any shape: tensors nested in tuples, lists, mappings, dataclasses and plain objects."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

DEEPEST = 6  # no batch nests deeper, and an object that refers to itself must not be followed for ever


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """What a container or an object holds, each with its key, position or attribute name."""
    if isinstance(value, PackedSequence):
        return [(0, value.data)]  # the rest only says how the data is packed; see `_copy_with`
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if callable(value):  # a model or a function that came along, whose tensors are not data
        return ()
    if hasattr(value, "__dict__"):
        return vars(value).items()
    if dataclasses.is_dataclass(value):  # with slots
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return ()


def fields(value: Any, name: str = "batch", depth: int = DEEPEST) -> dict[str, Tensor]:
    """Every tensor in `value`, under the expression that reaches it, such as "batch['labels']"."""
    if isinstance(value, Tensor):
        return {name: value}
    found: dict[str, Tensor] = {}
    if depth > 0:
        for key, part in _parts(value):
            found |= fields(part, f"{name}[{key!r}]", depth - 1)
    return found


def transform(change: Callable[[Tensor], Any], value: Any, depth: int = DEEPEST) -> Any:
    """`value` with `change` applied to every tensor. Whatever holds a changed tensor is copied, never edited."""
    if isinstance(value, Tensor):
        return change(value)
    if depth == 0:
        return value
    changed = {}
    for key, part in _parts(value):
        new_part = transform(change, part, depth - 1)
        if new_part is not part:
            changed[key] = new_part
    return _copy_with(value, changed) if changed else value


def _copy_with(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, PackedSequence):  # its order goes where its data goes, and its batch sizes stay on the CPU
        data = changed[0]
        orders = [None if order is None else order.to(data.device) for order in value[2:]]
        return PackedSequence(data, value.batch_sizes, *orders)
    if isinstance(value, list | tuple):
        parts = [changed.get(position, part) for position, part in enumerate(value)]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*parts) if is_named_tuple else type(value)(parts)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)({**value, **changed})  # type: ignore[call-arg]
    duplicate = copy.copy(value)
    for key, part in changed.items():
        if isinstance(duplicate, MutableMapping):
            duplicate[key] = part
        elif hasattr(duplicate, "__dict__"):
            vars(duplicate)[key] = part
        else:
            object.__setattr__(duplicate, key, part)  # the dataclass may be frozen
    return duplicate


def _leaves(value: Any, depth: int = DEEPEST) -> Iterator[Tensor | PackedSequence]:
    if isinstance(value, Tensor | PackedSequence):
        yield value
    elif depth > 0:
        for _, part in _parts(value):
            yield from _leaves(part, depth - 1)


def size(batch: Any) -> int:
    """The number of examples: the commonest leading dimension."""
    lengths: Counter[int] = Counter()
    for leaf in _leaves(batch):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])  # every sequence has a first step
        if leaf.ndim and not leaf.is_nested:
            lengths[leaf.shape[0]] += 1
    if not lengths:
        return 0
    [(commonest, _)] = lengths.most_common(1)
    return commonest


def take(batch: Any, count: int) -> Any:
    """The first examples, or the whole batch when its tensors do not all run along one axis of examples."""
    if any(isinstance(leaf, PackedSequence) for leaf in _leaves(batch)):
        return batch
    tensors = fields(batch).values()
    if any(tensor.layout != torch.strided or tensor.ndim == 0 for tensor in tensors):
        return batch
    if len({tensor.shape[0] for tensor in tensors}) > 1:
        return batch
    return transform(lambda tensor: tensor[:count], batch)


def copy_to(device: torch.device | str, batch: Any) -> Any:
    return transform(lambda tensor: tensor.to(device, copy=True), batch)


def device_of(model: nn.Module) -> torch.device:
    first = next(model.parameters(), None)
    return torch.device("cpu") if first is None else first.device
