"""The row of totals that a spreadsheet often ends in, which is no example."""

import re

import numpy as np
import polars as pl

from curry_train.infra.task import UserError
from curry_train.tasks.table.columns import Parser, kind_of
from curry_train.tasks.table.header import key

TOTAL_LABEL = re.compile(r"((grand|sub) ?)?totals?( \(.*\))?|sum")
SUMS_TRIED = 8  # columns that are enough to tell a totals row
FEWEST_SUMMANDS = 3
GLANCE = 1000  # rows
ROUNDING = 1e-3  # how far a printed total may be from the sum of the printed cells, as a share of it


def refuse_total(frame: pl.DataFrame) -> None:
    reason = _why_a_total(frame)
    if reason:
        raise UserError(f"the last row is a total ({reason}), not an example; remove it")


def without_totals(frame: pl.DataFrame) -> pl.DataFrame:
    reason = _why_a_total(frame)
    while reason:
        print(f"  left out: row {len(frame):,}, which is a total ({reason})")
        frame = frame.head(-1)
        reason = _why_a_total(frame)
    return frame


def _why_a_total(frame: pl.DataFrame) -> str | None:
    """What shows that the last row sums up the others, if it does."""
    last_row = frame.row(-1, named=True)
    for name, cell in last_row.items():
        is_label = isinstance(cell, str) and TOTAL_LABEL.fullmatch(key(cell).rstrip(":"))
        if is_label and len(frame) > 1 and (frame[name] == cell).sum() == 1:
            return f"{cell!r} in column {name!r}"

    # Under another label or none, the numbers tell.
    with_digits = [name for name, cell in last_row.items() if re.search(r"\d", str(cell))][:SUMS_TRIED]
    sums = [name for name in with_digits if _ends_in_its_sum(frame[name])]
    has_gaps = None in last_row.values()
    if len(sums) > len(with_digits) / 2 and (len(sums) > 1 or has_gaps):
        return f"it holds the sum of column {sums[0]!r}"
    return None


def _ends_in_its_sum(column: pl.Series) -> bool:
    try:
        if kind_of(column) != "number":
            return False
        glance = Parser().numbers(pl.concat([column.head(GLANCE), column.tail(1)])).fill_null(0).to_numpy()
        if len(column) > GLANCE and glance.min() >= 0 and glance[-1] < glance[:-1].sum() / 2:
            return False  # already too small, so a long column need not be read twice
        values = Parser().numbers(column).fill_null(0).to_numpy()
    except UserError:  # reported when the column is read, if it is
        return False
    summands = values[:-1]
    if np.count_nonzero(summands) < FEWEST_SUMMANDS or values[-1] == 0:
        return False
    return bool(np.isclose(summands.sum(), values[-1], rtol=ROUNDING, atol=0))
