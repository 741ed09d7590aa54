"""Finding a table's header among its first rows, and its columns by name or by position."""

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from curry_train.infra.task import UserError, unknown
from curry_train.tasks.table.cells import NO_NUMBER, shortened

TOP_ROWS = 100  # the header is among these
MOST_COLUMNS = 100_000
FULL = 0.75  # a row that fills less of the usual width than this is a title
NUMERIC = re.compile(r"[^\w]*\d[\d\W]*(e[+-]?\d+)?", re.IGNORECASE)  # a number, a date or a time
WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,8}")
POSITION = re.compile(r"column \d+")

Column = str | int  # a name, or a position: 1 is the first column, and -1 the last


def as_column(option: Column) -> Column:
    """The command line gives even a position as text."""
    return int(option) if WHOLE_NUMBER.fullmatch(str(option)) else option


def key(name: str) -> str:
    """Column names match whatever their case, spacing and Unicode form."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_]+", " ", folded).strip()


def position_names(width: int) -> list[str]:
    """What the columns of a file with no header are called."""
    return [f"column {position}" for position in range(1, width + 1)]


def has_header(frame: pl.DataFrame) -> bool:
    return frame.columns != position_names(frame.width)


def names_in(frame: pl.DataFrame, columns: Sequence[Column]) -> list[str]:
    """The frame's own name for each of these columns. A name such as 2020 comes before a position."""
    names = frame.columns
    spellings = {key(name): name for name in names} | {name: name for name in names}
    found = []
    for column in columns:
        name = spellings.get(str(column)) or spellings.get(key(str(column)))
        if name is None and isinstance(column, str):
            raise unknown("column", column, map(shortened, names))
        found.append(name or _name_at(int(column), names))
    return found


def _name_at(position: int, names: list[str]) -> str:
    if position == 0 or abs(position) > len(names):
        raise UserError(f"there is no column {position}; positions run from 1 to {len(names)}, and -1 is the last")
    return names[position - 1 if position > 0 else position]


@dataclass
class TopRow:
    """The row where a table starts, below any titles."""

    rows: list[list[str]]
    index: int
    wanted_names: int  # how many of them it holds
    is_full: bool
    has_several_cells: bool

    @property
    def merit(self) -> tuple[int, bool, bool]:
        return self.wanted_names, self.is_full, self.has_several_cells


def find_top_row(rows: list[list[str]], wanted: Sequence[Column]) -> TopRow | None:
    """The first full row that names the most of the wanted columns. None if every row is empty."""
    # A small whole number could be any cell of data, so a position is not searched for.
    keys = {key(column) for column in wanted if isinstance(column, str)}
    filled = {index: len(row) - row.count("") for index, row in enumerate(rows) if any(row)}
    if not filled:
        return None
    usual = statistics.median_high(filled.values())
    best = None
    for index, count in filled.items():
        if best and best.merit == (len(keys), True, True):
            break
        names = keys.intersection(map(key, rows[index][:MOST_COLUMNS]))
        candidate = TopRow(rows, index, len(names), count > 1 and count >= FULL * usual, count > 1)
        if best is None or candidate.merit > best.merit:
            best = candidate
    return best


def header_names(path: Path, top: TopRow, wanted: Sequence[Column]) -> list[str] | None:
    """The names in the top row, or None if it is the first row of data."""
    cells = list(top.rows[top.index])
    if len(cells) > MOST_COLUMNS:
        raise UserError(f"{path} is above the limit of {MOST_COLUMNS:,} columns")
    # A number that is too large for a position, such as a year, can only be a name.
    large_numbers = {str(column) for column in wanted if isinstance(column, int) and column > len(cells)}
    is_named = top.wanted_names > 0 or not large_numbers.isdisjoint(cells)
    if not is_named and _is_data(cells, top.rows[top.index + 1 :]):
        if all(isinstance(column, int) or POSITION.fullmatch(key(column)) for column in wanted):
            return None
        raise UserError(
            f"{path} has no header, so no column is named {wanted[0]!r}; add a line of names or, "
            "to train, choose the target by position: task.target=1 is the first column, and -1 the last"
        )

    while not cells[-1]:
        cells.pop()
    names = [cell or by_position for cell, by_position in zip(cells, position_names(len(cells)))]
    commonest, count = Counter(map(key, names)).most_common(1)[0]
    if count > 1:
        raise UserError(f"{path} has more than one column named {shortened(commonest)!r}")
    names_in(pl.DataFrame(schema=names), wanted[:1])  # a mistyped name fails here, before the rows are read
    return names


def _is_data(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row looks like those below it: no word heads a column of numbers, and some cell fits its column."""
    if _counts_up(cells) and not any(map(_counts_up, below[:1])):
        return False  # columns named 0, 1, 2 or 2019, 2020, 2021
    fits = False
    for index, cell in enumerate(cells):
        if not cell or cell.lower() in NO_NUMBER:
            continue
        column = [row[index] for row in below if index < len(row) and row[index]]
        numbers = [other for other in column if NUMERIC.fullmatch(shortened(other))]
        is_number = NUMERIC.fullmatch(shortened(cell))
        if len(numbers) > len(column) / 2 and not is_number:
            return False
        if is_number or cell in column:
            fits = True
    return fits


def _counts_up(cells: list[str]) -> bool:
    numbers = [int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,9}", cell)]
    return len(numbers) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
