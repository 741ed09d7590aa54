"""Which rows train, validate and test: chosen at random, by group or by time."""

import math
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from curry_train.infra.task import UserError
from curry_train.tasks.holdout import require_test_share, stratified_parts
from curry_train.tasks.table.columns import Columns
from curry_train.tasks.table.structure import DRIFTS, Evidence, drift_with, find_clock, find_key, moments

TIME_WINS = 1.5  # where there are both, time has to explain this much more of the target than the key does
MOST_BANDS = 10  # that a quantity is cut into, so that each part gets its share of low and high values
ROWS_A_BAND = 10
COMBINATIONS_COUNTED = 10_000  # rows that are enough to see that the columns allow many combinations
REPEATS_BY_NATURE = 5  # rows for each possible combination


@dataclass
class Split:
    """A run's rule for splitting, kept in facts["split"]."""

    by: str = "random"  # or "group" or "time"
    column: str | None = None  # by time, None is the order of the file
    kind: str = "category"  # how that column is read
    reason: str = "as in the earlier run"
    within: list[str] = field(default_factory=list)  # finer keys, which are no inputs either

    def __str__(self) -> str:
        if self.by == "random":
            return f"split at random: {self.reason}"
        if self.by == "group":
            return f"split by group, so that validation has new values of {self.column!r}: {self.reason}"
        order = repr(self.column) if self.column else "the order of the file"
        return f"split by time, so that validation has the latest rows by {order}: {self.reason}"


def choose_split(asked: str, evidence: Evidence, not_keys: list[str]) -> Split:
    """The split that the data calls for. `asked` is "auto", "group" or "time"."""
    names = list(evidence.columns)
    key = find_key(evidence, [name for name in names if name not in not_keys]) if asked != "time" else None
    clock = find_clock(evidence, names) if asked != "group" else None

    if key and clock and clock.is_firm:
        if clock.likeness > TIME_WINS * key.likeness:
            clock.reason += f"; to score on new values of {key.column!r} instead, set task.group"
            key = None
        else:
            key.reason += f"; to score on later values of {clock.column!r} instead, set task.split=time"
    if key:
        return Split("group", key.column, "category", key.reason, key.within)
    if asked == "group":
        raise UserError("task.split=group found no column that names a person or a thing; set task.group=COLUMN")
    if clock:
        kind = evidence.kinds[clock.column] if clock.column else "number"
        return Split("time", clock.column, kind, clock.reason)

    dates = [name for name in names if evidence.kinds[name] == "date" and evidence.columns[name].n_unique() > 1]
    if asked == "time":
        if len(dates) > 1:
            raise UserError(f"{dates[0]!r} and {dates[1]!r} could both order the rows; set task.time=COLUMN")
        return Split("time", dates[0] if dates else None, "date", "task.split asks for it")
    reason = "no column names a person or a thing with many rows, and the rows are no series"
    drifting = [name for name in dates if drift_with(evidence, name) >= DRIFTS]
    if drifting:
        reason += f"; the target does move with {drifting[0]!r}, so to score on later dates, set task.time"
    return Split(reason=reason)


def parts_of(
    split: Split, split_values: pl.Series, inputs: Columns, labels: pl.Series, fold: int, folds: int, test: float
) -> list[np.ndarray]:
    """Masks of the training and the validation rows, and of the test rows if `test` is above 0.

    `split_values` is the split's column or, if it has none, the numbers of the rows.
    """
    if split.by == "group":
        return group_parts(split_values, labels, fold, folds, test)
    if split.by == "time":
        return time_parts(moments(split_values, split.kind), fold, folds, test)
    copies = first_copies(pl.DataFrame(inputs.values))
    return stratified_parts(_strata(labels), copies, fold, folds, test)


def group_parts(keys: pl.Series, labels: pl.Series, fold: int, folds: int, test: float) -> list[np.ndarray]:
    """Each fold has its own groups. A row with no key is a group by itself."""
    count = keys.drop_nulls().n_unique()
    if count < folds:
        raise UserError(f"column {keys.name!r} has {count} values, too few to give each of task.folds={folds} a group")
    rows = pl.DataFrame({"key": keys, "label": labels}).with_row_index("row")
    first_row = pl.when(pl.col("key").is_null()).then("row").otherwise(pl.col("row").first().over("key"))
    rows = rows.with_columns(group=first_row.cast(pl.Int64))
    groups = rows["group"].to_numpy()
    firsts = np.unique(groups)

    # Groups are shared out by their class if each has just one, and otherwise by their mean.
    strata = np.zeros(len(groups), np.int64)
    has_classes = labels.dtype == pl.String
    if has_classes and rows.n_unique(["group", "label"]) == len(firsts):
        strata[firsts] = _strata(labels.gather(firsts))
    else:
        value = pl.col("label").rank() if has_classes else pl.col("label")
        means = rows.with_columns(value).select(pl.col("label").mean().over("group")).to_series()
        strata[firsts] = _strata(means.gather(firsts).rank("ordinal"))
    return stratified_parts(strata, groups, fold, folds, test)


def time_parts(times: np.ndarray, fold: int, folds: int, test: float) -> list[np.ndarray]:
    """Training always ends before validation starts. Fold 1 drops fold 0's validation rows and splits the rest."""
    require_test_share(test)
    if folds < 2 or fold not in range(folds):
        raise UserError(f"task.fold must be 0 to {folds - 1} and task.folds at least 2, not {fold} and {folds}")
    trains = np.ones(len(times), bool)
    held_out = []
    shares = [test] if test else []
    for share in shares + [1 / folds] * (fold + 1):
        held_out.append(_latest(times, trains, share))
        trains = trains & ~held_out[-1]
    validates = held_out[-1]
    return [trains, validates, held_out[0]] if test else [trains, validates]


def _latest(times: np.ndarray, among: np.ndarray, share: float) -> np.ndarray:
    """A mask of about that share of these rows. Rows of one moment stay together, and rows of none are never late."""
    distinct, counts = np.unique(times[among & ~np.isnan(times)], return_counts=True)
    if len(distinct) < 2:
        raise UserError("the rows have too few different times for this split; lower task.fold, or set task.split")
    later_rows = counts.sum() - np.cumsum(counts[:-1])  # for a cut after each moment but the last
    cut = np.abs(later_rows - share * counts.sum()).argmin()
    return among & (times > distinct[cut])


def _strata(labels: pl.Series) -> np.ndarray:
    """The classes, or bands of a quantity."""
    if labels.dtype == pl.String:
        return labels.rank("dense").cast(pl.Int64).to_numpy()
    bands = min(MOST_BANDS, len(labels) // ROWS_A_BAND)
    ranks = labels.rank("min").cast(pl.Int64).to_numpy()
    return ranks * bands // (len(labels) + 1)


def first_copies(inputs: pl.DataFrame) -> np.ndarray:
    """For each row, the index of the first with the same inputs."""
    _, firsts, copies = np.unique(inputs.hash_rows().to_numpy(), return_index=True, return_inverse=True)
    distinct_rows = inputs[firsts[:COMBINATIONS_COUNTED]]
    combinations = math.prod(column.n_unique() for column in distinct_rows)
    if REPEATS_BY_NATURE * combinations <= min(len(inputs), COMBINATIONS_COUNTED):
        # Keeping these together would validate only on combinations that training never sees.
        print("  the columns have so few combinations that equal rows count as separate examples")
        return np.arange(len(inputs))
    return firsts[copies]
