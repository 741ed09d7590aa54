"""Finding rows that are not independent: many rows for each person, or rows that follow each other in time.

A random split puts such rows' near-twins in training, and the score then says little about new people or later days.
Only the values are used as evidence, never a column's name.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from curry_train.tasks.table.columns import (
    SELDOM_REPEATS,
    Columns,
    are_whole,
    are_years,
    is_in_blocks,
    never_turns,
    numbers_the_rows,
)

COLUMNS_COMPARED = 30  # enough to tell whether rows resemble each other
SIGMAS = 4  # a likeness counts when it is this far above chance, since many columns are tried

# Likeness is the share of a column's variance that lies between groups of rows.
TARGET_ALIKE = 0.1  # below this, a random split flatters the score by little
INPUT_ALIKE = 0.3
DRIFTS = 0.05  # lower than TARGET_ALIKE, since a date is a strong hint already
NEIGHBOURS_ALIKE = 0.5  # higher, since a counter is a weak one
NEIGHBOURS_VERY_ALIKE = 0.8  # with not even a counter

FEWEST_KEYS = 6  # fewer cannot fill five folds
CATEGORY_SIZED = 12  # codes with no more values than the months are usually a category
MANY_CODES = 30
MANY_NAMES = 60  # more than the usual lists, such as states, have
LARGEST_GROUP = 0.25  # of the rows
FEWEST_ROWS_EACH = 2  # words and numbers that repeat less often may do so by chance
UNEVEN_WORDS = 1.0  # the deviation of the groups' sizes, over their mean
UNEVEN_NUMBERS = 0.6  # lower, since a measurement's bell curve is fairly even too
NEARLY_ALL = 0.9
ROUGH = 0.5  # see `_roughness`
ROUGH_IN_BLOCKS = 0.25  # ids that were handed out class by class are partly smooth

FEWEST_MOMENTS = 5
PERIODS = 20  # that time is cut into, to see a slow drift
ON_THE_GRID = 0.7  # of the gaps between dates; four in five working days are a day apart
UNIX_TIMES = ((3e8, 4e9), (3e11, 4e12))  # 1979 to 2096, in seconds and in milliseconds
LATER = (8, 13)  # rows; two distances, so that no season can hide at both


@dataclass
class Lead:
    """A column that the rows may have to be split by. For the file's own order, `column` is None."""

    column: str | None
    likeness: float  # of the target, among the rows that a random split would part
    reason: str
    is_firm: bool = True  # a date or a year, where a counter or the order alone is not
    within: list[str] = field(default_factory=list)  # finer keys, such as a patient's visits


class Evidence:
    """A table's parsed columns and labels, with copies of a row counted once."""

    def __init__(self, columns: Columns, labels: pl.Series) -> None:
        hashes = pl.DataFrame(columns.values).hash_rows() ^ labels.hash()
        counted = hashes.is_first_distinct() & labels.is_not_null()
        self.columns = columns.only(counted).values
        self.kinds = columns.kinds
        self.labels = labels.filter(counted)
        self.target = _ranks(self.labels)

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        """The ranks of some columns that vary. Row ids are left out: they only mirror the order of the file."""
        ranks: dict[str, np.ndarray] = {}
        for name, values in self.columns.items():
            if len(ranks) == COLUMNS_COMPARED:
                break
            is_id = self.kinds[name] == "number" and numbers_the_rows(values, self.labels)
            is_name = self.kinds[name] == "category" and values.n_unique() > SELDOM_REPEATS * len(values)
            if values.n_unique() > 1 and not is_id and not is_name:
                ranks[name] = _ranks(values)
        return ranks


def _ranks(values: pl.Series) -> np.ndarray:
    """Ranks tame outliers, and turn categories into numbers that are equal where the categories are."""
    return values.rank().fill_null(0).cast(pl.Float64).to_numpy()


def _group_means(groups: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """For groups numbered from 0: their sizes, their means, and the variance within them."""
    sizes = np.bincount(groups)
    means = np.bincount(groups, values) / sizes
    within = np.square(values - means[groups]).sum() / (len(values) - len(sizes))
    return sizes, means, within


def likeness(groups: np.ndarray, values: np.ndarray) -> float:
    """How alike the values of one group are, from 0 to 1: the intraclass correlation, or 0 if chance explains it."""
    rows = len(values)
    count = groups.max(initial=0) + 1
    if count < 2 or rows <= count:
        return 0.0
    sizes, means, within = _group_means(groups, values)
    between = (sizes * np.square(means - values.mean())).sum() / (count - 1)
    chance = np.sqrt(2 / (count - 1) + 2 / (rows - count))  # the deviation of between / within, for random groups
    if between <= within * (1 + SIGMAS * chance):
        return 0.0
    usual_size = (rows - np.square(sizes).sum() / rows) / (count - 1)
    group_variance = (between - within) / usual_size
    return float(group_variance / (group_variance + within))


def _roughness(groups: np.ndarray, values: np.ndarray) -> float:
    """How much neighbouring groups differ, as a share of how much any two do.

    Near 0 for a quantity such as age, since 41 is like 42. Near 1 for an id, since patient 41 is not like patient 42.
    """
    sizes, means, within = _group_means(groups, values)
    # Both measures are less what the noise in the means would give alone.
    weights = 1 / (1 / sizes[1:] + 1 / sizes[:-1])
    of_neighbours = np.mean(weights * np.square(np.diff(means)) - within) / weights.mean()
    spread = np.average(np.square(means - values.mean()), weights=sizes) - within / sizes.mean()
    return float(np.clip(of_neighbours / (2 * spread), 0, 1)) if spread > 0 else 0.0


@dataclass
class Grouping:
    """A column seen as groups of rows, with the signs that those rows belong to one person or thing."""

    name: str
    values: pl.Series
    groups: np.ndarray  # of the rows that have a value
    sizes: np.ndarray
    in_blocks: bool
    target_likeness: float
    alike_inputs: list[str]  # the other columns in which a group's rows are alike

    @property
    def count(self) -> int:
        return len(self.sizes)

    @property
    def target_alike(self) -> bool:
        return self.target_likeness >= TARGET_ALIKE

    @property
    def signs(self) -> int:
        return [self.target_alike, self.in_blocks, bool(self.alike_inputs)].count(True)

    @property
    def unevenness(self) -> float:
        """People have similar numbers of rows, where countries, brands and ages do not."""
        return float(self.sizes.std() / self.sizes.mean())

    @property
    def is_no_measurement(self) -> bool:
        return self.values.dtype == pl.String or self.in_blocks


def find_key(evidence: Evidence, candidates: list[str]) -> Lead | None:
    """The column that names a person or a thing with many rows, if one does."""
    groupings = (_grouping_by(evidence, name) for name in candidates)
    keys = [grouping for grouping in groupings if grouping and _is_key(evidence, grouping)]
    if not keys:
        return None

    # A trait such as age groups the rows too, but more coarsely than the person does.
    key = max(keys, key=lambda key: (key.target_alike, key.is_no_measurement, key.signs, key.count))
    # A key that holds several of this one is safer still: the patient, not the visit.
    within = []
    for other in sorted(keys, key=lambda other: -other.count):
        is_as_sure = other.is_no_measurement and other.signs >= key.signs
        is_coarser = 2 * other.count <= key.count
        if is_as_sure and is_coarser and pl.DataFrame([key.values, other.values]).n_unique() <= key.values.n_unique():
            within.append(key.name)
            key = other
    reason = f"its {key.count:,} values have about {key.sizes.mean():,.0f} rows each, and those resemble each other"
    return Lead(key.name, key.target_likeness, reason, within=within)


def _grouping_by(evidence: Evidence, name: str) -> Grouping | None:
    values = evidence.columns[name]
    groups = _groups_of(values, evidence.kinds[name])
    if groups is None:
        return None
    known = values.is_not_null().to_numpy()
    target_likeness = likeness(groups, evidence.target[known])
    in_blocks = is_in_blocks(values)
    if target_likeness < TARGET_ALIKE and not in_blocks:
        return None  # most columns end here, before the costly part
    alike_inputs = []
    for other, ranks in evidence.inputs.items():
        if other != name and likeness(groups, ranks[known]) >= INPUT_ALIKE:
            alike_inputs.append(other)
    return Grouping(name, values, groups, np.bincount(groups), in_blocks, target_likeness, alike_inputs)


def _is_key(evidence: Evidence, grouping: Grouping) -> bool:
    has_classes = evidence.labels.dtype == pl.String
    if has_classes and grouping.count < 2 * evidence.labels.n_unique():
        return False  # it may stand for the class, and new groups would then be new classes
    is_text = grouping.values.dtype == pl.String
    if is_text and grouping.values.drop_nulls().unique().str.contains(r"\d").sum() < NEARLY_ALL * grouping.count:
        return _words_are_names(evidence, grouping)

    if not _has_enough_signs(grouping):
        return False
    if not grouping.is_no_measurement and not _is_spread_like_ids(grouping):
        return False
    if grouping.is_no_measurement and has_classes and grouping.target_likeness > NEARLY_ALL:
        return True  # one class for each value, which looks smooth if the ids were handed out class by class
    return _is_arbitrary(evidence, grouping)


def _words_are_names(evidence: Evidence, grouping: Grouping) -> bool:
    """Words are a category unless they are too many for one, or nearly every other column follows them."""
    rows_each = grouping.sizes.mean()
    if not grouping.target_alike or grouping.unevenness > UNEVEN_WORDS or rows_each < FEWEST_ROWS_EACH:
        return False
    if grouping.count > max(MANY_NAMES, rows_each):
        return True
    others = len(evidence.inputs.keys() - {grouping.name})
    return grouping.count >= MANY_CODES and len(grouping.alike_inputs) >= max(2, others * 2 / 3)


def _has_enough_signs(grouping: Grouping) -> bool:
    """The fewer the codes, the more signs it takes."""
    if grouping.count <= CATEGORY_SIZED:
        return grouping.signs == 3
    if grouping.count < MANY_CODES:
        return grouping.signs >= 2
    return grouping.signs >= 2 or grouping.target_alike


def _is_spread_like_ids(grouping: Grouping) -> bool:
    """Each number has about as many rows, or there are many and they are counted off with few gaps."""
    rows_each = grouping.sizes.mean()
    is_counted_off = np.ptp(grouping.values.drop_nulls().to_numpy()) < 2 * grouping.count
    is_long_list = is_counted_off and grouping.count > max(MANY_NAMES, rows_each)
    return bool(rows_each >= FEWEST_ROWS_EACH and (grouping.unevenness <= UNEVEN_NUMBERS or is_long_list))


def _is_arbitrary(evidence: Evidence, grouping: Grouping) -> bool:
    """Whether neighbouring values have as little in common as any two, unlike ages, hours or weeks."""
    # A column that the file is sorted by is smooth along any id.
    witnesses = [evidence.inputs[name] for name in grouping.alike_inputs if not _is_sorted(evidence.columns[name])]
    if grouping.target_alike:
        witnesses.append(evidence.target)
    if not witnesses:
        return grouping.unevenness <= UNEVEN_NUMBERS
    known = grouping.values.is_not_null().to_numpy()
    roughness = np.mean([_roughness(grouping.groups, ranks[known]) for ranks in witnesses])
    return bool(roughness >= (ROUGH_IN_BLOCKS if grouping.in_blocks else ROUGH))


def _groups_of(values: pl.Series, kind: str) -> np.ndarray | None:
    """The group of each value that is present, numbered in natural order. None if the column cannot be a key."""
    present = values.drop_nulls()
    if kind == "date" or len(present) < len(values) / 2:
        return None
    if kind == "number" and (not are_whole(present.to_numpy()) or are_years(present.to_numpy())):
        return None
    counts = present.alias("value").value_counts().sort("value")
    if len(counts) < FEWEST_KEYS or len(counts) > SELDOM_REPEATS * len(present):
        return None
    if counts["count"].to_numpy().max() > LARGEST_GROUP * len(present):
        return None
    if kind == "number":
        return np.searchsorted(counts["value"].to_numpy(), present.to_numpy())
    in_order = counts.sort(pl.col("value").str.len_chars(), "value")["value"]  # P9 before P10
    return present.cast(pl.Enum(in_order)).to_physical().cast(pl.Int64).to_numpy()


def find_clock(evidence: Evidence, candidates: list[str]) -> Lead | None:
    """What puts the rows in time order, if the target moves with it."""
    leads = []
    counter = None
    for name in candidates:
        values = evidence.columns[name]
        kind = evidence.kinds[name]
        if kind == "category" or values.count() < NEARLY_ALL * len(values):
            continue
        times = values.drop_nulls().to_numpy()
        if kind == "date" or are_years(times) or _are_unix_times(times):
            # Birthdays in a shuffled table are dates too. A series is in order, or has a row for every step.
            if _is_in_order(times) or _is_regular(times):
                drift = drift_with(evidence, name)
                leads.append(Lead(name, drift, "the rows follow it in time, and the target moves with it"))
        elif counter is None and _is_counter(values, evidence.labels):
            counter = name
    best = max(leads, key=lambda lead: lead.likeness, default=None)
    if best and best.likeness >= DRIFTS:
        return best
    return _series_in_file_order(evidence, counter)


def moments(values: pl.Series, kind: str) -> np.ndarray:
    """For each row a number that grows with time, or NaN."""
    times = values.to_numpy()
    if kind == "number" and values.n_unique() < PERIODS and never_turns(times):
        # A column of years is coarse. The file is sorted by it, so its order gives the rest.
        return np.arange(len(times)) * np.sign(times[-1] - times[0])
    return times


def drift_with(evidence: Evidence, name: str) -> float:
    """How alike the target is at neighbouring moments, or within long periods."""
    times = moments(evidence.columns[name], evidence.kinds[name])
    known = ~np.isnan(times)
    distinct, steps = np.unique(times[known], return_inverse=True)
    if len(distinct) < FEWEST_MOMENTS:
        return 0.0
    periods = steps * min(PERIODS, len(distinct)) // len(distinct)
    target = evidence.target[known]
    return max(likeness(steps // 2, target), likeness(periods, target))


def _are_unix_times(times: np.ndarray) -> bool:
    return any(times.min() >= first and times.max() <= last for first, last in UNIX_TIMES)


def _is_in_order(times: np.ndarray) -> bool:
    """Sorted either way, if need be once for each of several series."""
    steps = np.diff(times)
    forward = np.count_nonzero(steps > 0)
    backward = np.count_nonzero(steps < 0)
    return bool(max(forward, backward) > NEARLY_ALL * (forward + backward))


def _is_regular(times: np.ndarray) -> bool:
    """Evenly spaced, with the same number of rows at each step."""
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < FEWEST_MOMENTS:
        return False
    gaps = np.diff(distinct)
    on_the_grid = np.isclose(gaps, np.median(gaps), rtol=0.15)  # months differ in length
    return bool(on_the_grid.mean() >= ON_THE_GRID and np.mean(counts == np.median(counts)) >= NEARLY_ALL)


def _is_counter(values: pl.Series, labels: pl.Series) -> bool:
    numbers = values.drop_nulls().to_numpy()
    if not never_turns(numbers) or not are_whole(numbers) or values.n_unique() < PERIODS:
        return False
    return _is_regular(numbers) or numbers_the_rows(values, labels)


def _series_in_file_order(evidence: Evidence, counter: str | None) -> Lead | None:
    """With no date, neighbouring rows may be alike only because someone sorted the file. Rule that out."""
    target = evidence.target
    if len(target) <= 2 * max(LATER):
        return None
    neighbours = likeness(np.arange(len(target)) // 2, target)
    if neighbours < NEIGHBOURS_ALIKE or _is_sorted(evidence.labels):
        return None

    inputs = [name for name in evidence.inputs if name != counter]
    unsorted = [name for name in inputs if not _is_sorted(evidence.columns[name])]
    if counter:
        is_series = unsorted == inputs or _wanders(target)
    else:
        # A column with few values stays level through any run of similar rows, so it proves nothing.
        measured = [name for name in unsorted if evidence.columns[name].n_unique() >= PERIODS]
        wandering = [name for name in measured if _wanders(evidence.inputs[name])]
        is_series = neighbours >= NEIGHBOURS_VERY_ALIKE and _wanders(target) and len(wandering) > len(measured) / 2
    if not is_series:
        return None
    return Lead(counter, neighbours, "each row's target is much like the one before it", is_firm=False)


def _is_sorted(values: pl.Series) -> bool:
    """Also where a few sorted files were joined."""
    present = values.drop_nulls()
    if present.dtype != pl.String and _is_in_order(present.to_numpy()):
        return True
    distinct = present.n_unique()
    few_values = present.dtype == pl.String or distinct < PERIODS
    return few_values and present.rle_id().n_unique() <= 3 * distinct


def _wanders(values: np.ndarray) -> bool:
    """Whether a row is much closer to the next than to one a little later. Sorting by another column never does that."""

    def distance(rows: int) -> float:
        return float(np.square(values[rows:] - values[:-rows]).mean())

    return distance(1) < max(map(distance, LATER)) / 2
