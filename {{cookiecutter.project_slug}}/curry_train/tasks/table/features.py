"""From parsed columns to a model's inputs, by facts that are measured on training rows and kept with the run."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from torch import Tensor

from curry_train.infra.task import Batched, UserError
from curry_train.tasks.table.cells import shortened

MOST_CATEGORIES = 256  # in one column; rarer ones count as unseen
CYCLES = (365.2425, 7.0, 1.0)  # days in a year, a week and a day
SAME_MOMENT = 1e-6  # days: a tenth of a second
OPEN_ENDED = 0.05  # where more of the training rows than this were unlisted, new values are to be expected
LONGEST_CLOSED_LIST = 20  # the same judgement, for a run that did not store that share
EXAMPLES = 3  # values that a message shows

Fact = dict[str, Any]
"""What training showed of one column.

All have `kind`. A category has the `values` that get an indicator, where "" is a gap, and the share of the rows that
are `unlisted`. A number or a date has `mean`, `std`, whether it has `gaps`, and the `cycles` that it goes through.
"""


def measure(column: pl.Series, kind: str) -> Fact:
    if kind == "category":
        counts = column.fill_null("").alias("value").value_counts()
        counts = counts.sort("count", "value", descending=[True, False])
        listed = counts.filter(pl.col("count") > 1).head(MOST_CATEGORIES)
        unlisted = 1 - int(listed["count"].sum()) / len(column)
        return {"kind": kind, "values": listed["value"].to_list(), "unlisted": unlisted}

    values = column.drop_nulls().to_numpy() if column.count() else np.zeros(1)
    return {
        "kind": kind,
        "mean": float(values.mean()),
        "std": float(values.std()) if np.ptp(values) else 1.0,
        "gaps": column.has_nulls(),
        "cycles": _cycles(values) if kind == "date" else [],
    }


def _cycles(days: np.ndarray) -> list[float]:
    """Those that the dates go through twice or more, and not always at the same point."""
    span = np.ptp(days)
    return [cycle for cycle in CYCLES if span > 2 * cycle and np.ptp(days % cycle) > SAME_MOMENT]


def report_unknown(column: pl.Series, fact: Fact) -> None:
    """Say how much of a new file's column the model cannot use, and refuse a column of which it can use nothing."""
    name = column.name
    present = column.drop_nulls()
    is_category = fact["kind"] == "category"
    unseen = present.filter(~present.is_in(fact["values"])) if is_category else present.clear()
    examples = _examples(unseen.unique(maintain_order=True))

    if len(column) > 1:  # one row cannot tell a new value from a new spelling
        had_gaps = "" in fact["values"] if is_category else fact["gaps"]
        if present.is_empty() and not had_gaps:
            raise UserError(f"column {name!r} is empty, and training had no gaps in it; fill it in")
        if len(unseen) == len(present) > 1 and not _expects_new_values(fact):
            known = _examples([value for value in fact["values"] if value])
            raise UserError(
                f"column {name!r} holds only values that training never saw: {examples}, where it had {known}; "
                "spell them as in training, or train with the column in task.drop"
            )

    problems = []
    if len(unseen):
        problems.append(f"{len(unseen):,} unseen in training ({examples})")
    if column.has_nulls():
        problems.append(f"{column.null_count():,} missing")
    if problems:
        print(f"  {name}: of {len(column):,} values, {' and '.join(problems)}")


def _expects_new_values(fact: Fact) -> bool:
    if "unlisted" in fact:
        return bool(fact["unlisted"] > OPEN_ENDED)
    return not fact["values"] or len(fact["values"]) > LONGEST_CLOSED_LIST


def _examples(values: pl.Series | list[str]) -> str:
    return ", ".join(repr(shortened(value)) for value in values[:EXAMPLES])


def _measurements(values: np.ndarray, fact: Fact) -> Iterator[np.ndarray]:
    """The standard score, whether it is missing, and a date's place in the year, the week and the day."""
    yield (values - fact["mean"]) / fact["std"]
    if fact["gaps"]:
        yield np.isnan(values)
    for cycle in fact["cycles"]:
        angles = values * 2 * np.pi / cycle
        yield np.sin(angles)
        yield np.cos(angles)


class Rows(Batched):
    """A table's (features, target) examples: the measurements first, and then an indicator for each category.

    It keeps each category as one number, its slot among the features, and spreads that out only for a batch.
    """

    def __init__(self, columns: dict[str, pl.Series], facts: dict[str, Fact], target: Tensor) -> None:
        self.target = target
        self.places = torch.arange(len(target))  # the rows that this data set shows
        self.feature_names: list[str] = []  # with these, preflight names the column behind a finding

        measured = {name: fact for name, fact in facts.items() if fact["kind"] != "category"}
        for name, fact in measured.items():
            self.feature_names += [name for _ in _measurements(np.empty(0), fact)]
        numbers = np.empty((len(target), len(self.feature_names)), np.float32)
        index = 0
        for name, fact in measured.items():
            for measurement in _measurements(columns[name].to_numpy(), fact):
                numbers[:, index] = measurement
                index += 1
        self.numbers = torch.from_numpy(numbers).nan_to_num_()  # a gap counts as the mean

        listed = {name: fact["values"] for name, fact in facts.items() if fact["kind"] == "category"}
        spare_slot = len(self.feature_names) + sum(map(len, listed.values()))  # for unseen values, to be cut off
        slots = np.empty((len(target), len(listed)), np.int32)
        for index, (name, values) in enumerate(listed.items()):
            slot_of = {value: slot for slot, value in enumerate(values, len(self.feature_names))}
            cells = columns[name].fill_null("")
            slots[:, index] = cells.replace_strict(slot_of, default=spare_slot, return_dtype=pl.Int32).to_numpy()
            self.feature_names += [name] * len(values)
        self.slots = torch.from_numpy(slots)

    def only(self, chosen: np.ndarray) -> "Rows":
        """A subset that shares these tensors."""
        subset = copy.copy(self)
        subset.places = self.places[chosen]
        return subset

    def __len__(self) -> int:
        return len(self.places)

    def __getitems__(self, indices: Any) -> tuple[Tensor, Tensor]:
        rows = self.places[torch.as_tensor(indices)]
        width = len(self.feature_names)
        indicators = width - self.numbers.shape[1]
        features = F.pad(self.numbers[rows], (0, indicators + 1))  # one more, for the spare slot
        features.scatter_(1, self.slots[rows].long(), 1.0)
        return features[:, :width], self.target[rows]
