"""Remembers the state of one object, and gives a function that puts it back.

State goes back in place, so that every reference to the object stays good, and only if it has changed. It goes through
the built-in type's methods, since a subclass may forbid writes or give them another meaning.
"""

import operator
import random
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .reach import GENERATORS, PLAIN_CONTAINERS, attributes, is_a, is_users, named_globals, slot_values

Restore = Callable[[], None]

# OrderedDict comes before dict, whose methods would corrupt its order.
MUTABLE_CONTAINERS = (OrderedDict, dict, list, deque, set)
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
MOST_ITEMS = 2**20  # in all the long containers together; copying and comparing so many takes about 0.05 s
SHORT = 1024  # a container up to this length is always copied


class Snapshots:
    """Remembers objects other than tensors and arrays, at a bounded cost."""

    def __init__(self) -> None:
        self.items_left = MOST_ITEMS

    def of(self, item: Any) -> Iterator[Restore]:
        kind = type(item)
        if issubclass(kind, MUTABLE_CONTAINERS):
            yield self._container(item)
        if kind in PLAIN_CONTAINERS:
            return
        if issubclass(kind, type):
            if is_users(item.__module__):
                yield _class_attributes(item)
            return
        if kind is types.CellType:
            yield _closure_variable(item)
            return
        if kind is types.FunctionType:
            yield from (_global_variable(namespace, name) for namespace, name in named_globals(item))
        if issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom):
            yield _generator(item)
        if hasattr(kind, "__slots__"):
            yield _slots(item)
        yield _attributes(item)

    def _container(self, container: Any) -> Restore:
        base: Any = next(base for base in MUTABLE_CONTAINERS if is_a(container, base))
        length = base.__len__(container)
        if length > SHORT:
            if length > self.items_left:
                return partial(_cut_back, container, base, length)
            self.items_left -= length
        return partial(_refill, container, base, _contents(container, base))


def empty_again(containers: list[Any]) -> None:
    for container in containers:
        if container:
            container.clear()


def _contents(container: Any, base: Any) -> list[Any]:
    """The items; for a mapping, its keys and then its values."""
    if issubclass(base, dict):
        return [*base.keys(container), *base.values(container)]
    return list(base.__iter__(container))


def _refill(container: Any, base: Any, before: list[Any]) -> None:
    after = _contents(container, base)
    if len(after) == len(before) and all(map(operator.is_, after, before)):
        return
    base.clear(container)
    if issubclass(base, dict):
        count = len(before) // 2
        for key, value in zip(before[:count], before[count:]):
            base.__setitem__(container, key, value)
    elif base is set:
        set.update(container, before)
    else:
        base.extend(container, before)


def _cut_back(container: Any, base: Any, length: int) -> None:
    """Remove what was appended to a container that was too long to copy. A set does not tell which items those are."""
    if base is set:
        return
    remove_last = base.popitem if issubclass(base, dict) else base.pop
    while base.__len__(container) > length:
        remove_last(container)


def _attributes(item: Any) -> Restore:
    kind = type(item)
    own = attributes(item)
    before = _contents(own, dict)

    def restore() -> None:
        if type(item) is not kind:  # a lazy layer changes its class on first use
            vars(object)["__class__"].__set__(item, kind)
        _refill(own, dict, before)

    return restore


def _slots(item: Any) -> Restore:
    before = slot_values(item)

    def restore() -> None:
        after = slot_values(item)
        for slot in after.keys() - before.keys():
            slot.__delete__(item)
        for slot, value in before.items():
            if slot not in after or after[slot] is not value:
                slot.__set__(item, value)

    return restore


def _class_attributes(kind: type) -> Restore:
    before = dict(vars(kind))

    def restore() -> None:
        after = dict(vars(kind))
        for name in after.keys() - before.keys():
            if not name.startswith("__"):  # Python caches some facts about a class under such names
                type.__delattr__(kind, name)
        for name, value in before.items():
            if name not in after or after[name] is not value:
                type.__setattr__(kind, name, value)

    return restore


def _closure_variable(cell: types.CellType) -> Restore:
    try:
        before = cell.cell_contents
    except ValueError:  # it has no value yet
        return lambda: None
    return partial(setattr, cell, "cell_contents", before)


def _global_variable(namespace: dict[str, Any], name: str) -> Restore:
    return partial(operator.setitem, namespace, name, namespace[name])


def _generator(generator: Any) -> Restore:
    if is_a(generator, random.Random):
        return partial(random.Random.setstate, generator, random.Random.getstate(generator))
    if is_a(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state())


def remember_array(array: np.ndarray) -> Restore:
    plain = np.ndarray.view(array, np.ndarray)
    before = plain.copy()

    def restore() -> None:
        if plain.tobytes() != before.tobytes():
            np.copyto(plain, before)

    return restore


def remember_tensor(tensor: Tensor) -> Restore:
    """Its values, and which memory holds them. A lazy tensor becomes lazy again."""
    kind = type(tensor)
    data = tensor.data
    was_leaf = tensor.is_leaf
    before = data.to("cpu", copy=True)  # on the host, so that the device's memory stays free for the experiments

    def restore() -> None:
        if type(tensor) is not kind:
            tensor.__class__ = kind
        if was_leaf and not tensor.is_leaf and tensor._base is None:
            tensor.detach_()  # `total += loss` tied it to a graph
        tensor.data = data
        if not _same_bits(data, before):
            data.copy_(before)

    return restore


def _same_bits(tensor: Tensor, copy: Tensor) -> bool:
    if type(tensor) is not Tensor:  # a sharded or quantized subclass has its own idea of equality
        return False
    tensor = tensor.cpu()  # the device may have no room for a second one
    if tensor.is_floating_point():  # as numbers, NaN would differ from itself and -0.0 would not from 0.0
        integer = INTEGER_OF_SIZE[tensor.element_size()]
        return tensor.view(integer).equal(copy.view(integer))
    return tensor.equal(copy)


def can_be_written(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return True
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_inference():
        return False
    expanded = any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape))
    return not expanded
