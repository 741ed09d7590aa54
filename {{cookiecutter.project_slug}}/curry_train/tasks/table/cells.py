"""What all kinds of cell share: how a missing value is spelled, and how a bad one is reported."""

import polars as pl

from curry_train.infra.task import UserError

MISSING = ["na", "n/a", "nan", "null", "#n/a", "<na>", "nat"]
FORMULA_ERRORS = ["#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!"]
# Among numbers and dates these are missing too. Among categories, "none" or "unknown" is an answer like any other.
NO_NUMBER = [*MISSING, *FORMULA_ERRORS, "none", "-", "--", "?", ".", "missing", "unknown"]
TYPOGRAPHY = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": "-", "\u2014": "-", "\u2212": "-"}

SAMPLE_SIZE = 5000  # cells that are enough to tell a column's kind
LONGEST_QUOTE = 60  # characters of a cell that a message shows


def folded(cells: pl.Series, missing: list[str] = NO_NUMBER) -> pl.Series:
    """In lower case, with plain quotes and dashes, and null where a cell says that it is missing."""
    text = cells.str.normalize("NFKC").str.to_lowercase().str.replace_many(TYPOGRAPHY)
    is_missing = text.is_in(missing).fill_null(False)
    return text.set(is_missing, None)


def thinned(column: pl.Series) -> pl.Series:
    """Filled cells from all over the column, few enough to judge quickly."""
    return column.drop_nulls().gather_every(column.count() // SAMPLE_SIZE + 1)


def sample(column: pl.Series) -> pl.Series:
    """Those cells folded, and none of them missing."""
    return folded(thinned(column)).drop_nulls()


def categories(column: pl.Series) -> pl.Series:
    """Spellings that differ only in case, spacing or typography are one category, and so are 3 and 3.0."""
    column = column.cast(pl.String)
    cells = column.unique()
    text = folded(cells, MISSING)
    text = text.str.replace_all(r"\s+", " ")
    text = text.str.replace(r"^(-?\d+)[.,]00?$", "$1")
    return column.replace_strict(cells, text, return_dtype=pl.String)


def mostly(fits: pl.Series, text: pl.Series) -> bool:
    """Whether most cells fit. Or most distinct values do, so that a common placeholder cannot outvote them."""
    if fits.sum() > len(text) / 2:
        return True
    distinct_fits = text.filter(fits).n_unique()
    return distinct_fits > 5 and distinct_fits > 0.75 * text.n_unique()


def shortened(text: str, longest: int = LONGEST_QUOTE) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."


def refuse(column: pl.Series, cells: pl.Series, reason: str) -> None:
    """Raise for the first of `cells`, if there is one, with its place in the column."""
    if cells.is_empty():
        return
    row = (column == cells[0]).arg_true()[0] + 1
    raise UserError(f"column {shortened(column.name)!r}, data row {row}: {shortened(str(cells[0]))!r} {reason}")
