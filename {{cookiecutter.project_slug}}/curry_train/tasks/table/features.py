"""From parsed columns to a model's inputs, by facts that are measured on training rows and kept with the run."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from torch import Tensor

from curry_train.infra.task import Batched

MOST_CATEGORIES = 256  # in one column; rarer ones count as unseen
CYCLES = (365.2425, 7.0, 1.0)  # days
Fact = dict[str, Any]


def measure(column: pl.Series, kind: str) -> Fact:
    if kind == "category":
        counts = column.fill_null("").alias("value").value_counts().sort("count", "value", descending=[True, False])
        return {"kind": kind, "values": counts.filter(pl.col("count") > 1)["value"][:MOST_CATEGORIES].to_list()}
    values = column.drop_nulls().to_numpy() if column.count() else np.zeros(1)
    span = np.ptp(values)
    return {
        "kind": kind,
        "mean": float(values.mean()),
        "std": float(values.std()) if span else 1.0,
        "gaps": column.has_nulls(),
        "cycles": [cycle for cycle in CYCLES if kind == "date" and span > 2 * cycle and np.ptp(values % cycle) > 1e-6],
    }


def _measurements(values: np.ndarray, fact: Fact) -> Iterator[np.ndarray]:
    """The standard score, whether it is missing, and a date's place in the year, the week and the day."""
    yield (values - fact["mean"]) / fact["std"]
    if fact["gaps"]:
        yield np.isnan(values)
    for cycle in fact["cycles"]:
        yield from (wave(values * 2 * np.pi / cycle) for wave in (np.sin, np.cos))


class Rows(Batched):
    """Keeps each category as one number, and spreads it into indicators only for a batch."""

    def __init__(self, frame: pl.DataFrame, facts: dict[str, Fact], target: Tensor) -> None:
        listed = {name: fact["values"] for name, fact in facts.items() if fact["kind"] == "category"}
        measured = {name: fact for name, fact in facts.items() if name not in listed}
        names = [name for name, fact in measured.items() for _ in _measurements(np.empty(0), fact)]
        self.numbers, self.target = torch.empty(len(frame), len(names)), target
        parts = (part for name, fact in measured.items() for part in _measurements(frame[name].to_numpy(), fact))
        for index, part in enumerate(parts):
            self.numbers[:, index] = torch.from_numpy(part).float().nan_to_num()

        self.slots = torch.empty(len(frame), len(listed), dtype=torch.int32)
        spare = len(names) + sum(map(len, listed.values()))  # where an unseen category goes, to be cut off
        for index, (name, values) in enumerate(listed.items()):
            places = {value: place for place, value in enumerate(values, len(names))}
            slots = frame[name].fill_null("").replace_strict(places, default=spare, return_dtype=pl.Int32)
            self.slots[:, index] = torch.tensor(slots.to_numpy())
            names += [name] * len(values)
        self.feature_names, self.places = names, torch.arange(len(frame))

    def only(self, chosen: np.ndarray) -> "Rows":
        """A subset that shares these tensors."""
        subset = copy.copy(self)
        subset.places = self.places[chosen]
        return subset

    def __len__(self) -> int:
        return len(self.places)

    def __getitems__(self, indices: Any) -> tuple[Tensor, Tensor]:
        indices, width = self.places[torch.as_tensor(indices)], len(self.feature_names)
        features = F.pad(self.numbers[indices], (0, width + 1 - self.numbers.shape[1]))
        features.scatter_(1, self.slots[indices].long(), 1.0)
        return features[:, :width], self.target[indices]
