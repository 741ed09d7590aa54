"""One pass over a data set: whole if it is small, and within a budget if not."""

import copy
import time
from collections.abc import Iterable, Iterator, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from ..core.batches import fields, size, transform
from .sandbox import reachable

MAX_EXAMPLES, MAX_VALUES, MAX_SECONDS, MAX_ENDLESS_BATCHES = 50_000, 2**23, 2.0, 100


def read(data: Iterable[Any]) -> Iterator[Any]:
    """Iterate without starting a loader's persistent workers, whose random state could not be put back."""
    if isinstance(data, Iterator):
        raise TypeError(
            f"the data is a one-shot {type(data).__name__}, so reading it here would take batches from training; "
            "pass something that can be iterated again, such as a DataLoader or a list of batches"
        )
    if type(data) is DataLoader and type(data.dataset) is TensorDataset and data.collate_fn is default_collate:
        tensors = data.dataset.tensors
        if data.batch_sampler is not None and all(t.layout == torch.strided for t in tensors):
            return ([t[rows] for t in tensors] for rows in map(np.array, data.batch_sampler))  # 30 times faster
    if isinstance(data, DataLoader) and data.persistent_workers:
        data = copy.copy(data)
        vars(data).update(persistent_workers=False, _iterator=None)
    return iter(data)


def length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # a loader over a stream
        return None


class Scan:
    def __init__(self, data: Iterable[Any], name: str) -> None:
        self.data, self.name = data, name
        self.batches: list[Any] = []
        self.sizes: list[int] = []
        self.complete = False
        self._columns: dict[str, Tensor | None] = {}
        streams = [item for item in reachable(data) if isinstance(item, Iterator)]
        self.one_shot = any(type(s).__module__ in ("builtins", "itertools") for s in streams)
        limit = 2 if self.one_shot else length(data) or MAX_ENDLESS_BATCHES
        examples = values = 0
        for batch in read(data):
            if not self.batches:
                deadline = time.monotonic() + MAX_SECONDS  # workers have started by now
            self.batches.append(transform(Tensor.clone, batch))  # a loader may reuse its buffers
            self.sizes.append(size(batch))
            examples += self.sizes[-1]
            values += sum(t.numel() for t in fields(batch).values())
            if len(self.batches) >= limit or examples >= MAX_EXAMPLES or values >= MAX_VALUES:
                break
            if time.monotonic() > deadline:
                break
        else:
            self.complete = True
        self.complete |= len(self.batches) == length(data)
        self.examples = examples

    def __str__(self) -> str:
        return f"{'all' if self.complete else 'the first'} {self.examples:,} {self.name} examples"

    @cached_property
    def fields(self) -> list[dict[str, Tensor]]:
        """Each batch's dense tensors, by name."""
        dense = (fields(batch).items() for batch in self.batches)
        return [{name: t.detach() for name, t in items if t.layout == torch.strided} for items in dense]

    def column(self, name: str) -> Tensor | None:
        """One field of every example, if its shape is the same in every batch."""
        if name not in self._columns:
            parts = [batch[name] for batch in self.fields if name in batch]
            regular = [t.shape[:1] for t in parts] == [(n,) for n in self.sizes] and len({t.shape[1:] for t in parts})
            self._columns[name] = torch.cat(parts).cpu() if regular == 1 else None
        return self._columns[name]

    def values(self, name: str) -> Tensor:
        """Every value of one field, flat."""
        parts = [batch[name].flatten() for batch in self.fields if name in batch]
        return torch.cat(parts).cpu() if parts else torch.empty(0)

    def place(self, name: str, column: int) -> str:
        """A column of a field, by its name if the data set has `feature_names`."""
        names = getattr(getattr(self.data, "dataset", None), "feature_names", ())
        named = self.fields[0][name].shape[1:] == (len(names),)
        return f"column {names[column]!r}" if named else f"{name}, column {column}"

    def fingerprints(self, names: list[str]) -> list[int]:
        """A hash of each example's values in these fields."""
        columns = {name: column for name in names if (column := self.column(name)) is not None}
        if len(columns) == len(names):
            return fingerprints(columns, names, self.examples)
        return [key for batch, count in zip(self.fields, self.sizes) for key in fingerprints(batch, names, count)]


def fingerprints(batch: dict[str, Tensor], names: list[str], count: int) -> list[int]:
    parts = [batch[name] for name in names if name in batch and batch[name].shape[:1] == (count,) and count]
    rows = [t.detach().reshape(count, -1).contiguous().view(torch.uint8).cpu().numpy() for t in parts if t.numel()]
    if not rows:
        return []
    joined = np.concatenate(rows, 1)
    return list(map(hash, joined.view(f"V{joined.shape[1]}").ravel().tolist()))
