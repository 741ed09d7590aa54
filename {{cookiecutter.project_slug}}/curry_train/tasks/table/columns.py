"""What a column's cells mean: numbers, dates or categories. What is ambiguous is an error that names its option."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

import polars as pl

from curry_train.infra.task import UserError

MISSING = ["na", "n/a", "nan", "null", "#n/a", "<na>", "nat"]
NO_NUMBER = [*MISSING, "none", "-", "--", "?", ".", "missing", "unknown"]  # missing too, among numbers or dates
NUMBER = r"^[+-]?((\d+|[1-9]\d{0,2}(G\d{3})+|[1-9]\d?(G\d\d)+G\d{3})(D\d*)?|D\d+)(e[+-]?\d+)?$"  # Group, Decimal marks
POINT, COMMA = (NUMBER.replace("G", group).replace("D", decimal) for group, decimal in ((",", r"\."), (r"\.", ",")))
DATE = r"^(\d{4}-\d\d?-\d\d?|\d\d?[ -](\d\d?|[a-z]{3,9})[ -](\d{4}|\d\d)|[a-z]{3,9} \d\d? \d{4})( |$)"
DAYS = ["%d-%B-%y", "%d-%B-%Y", "%d %B %Y", "%B %d %Y"]
TIMES = ["", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M %p", " %I:%M:%S %p"]
Kind = Literal["number", "date", "category"]


def categories(column: pl.Series) -> pl.Series:
    """Spellings that differ only in case, spacing or typography are one category, and so are 3 and 3.0."""
    column = column.cast(pl.String)
    cells = column.unique()
    text = _fold(cells, MISSING).str.replace_all(r"\s+", " ").str.replace(r"^(-?\d+)[.,]00?$", "$1")
    return column.replace_strict(cells, text, return_dtype=pl.String)


@dataclass
class Parser:
    decimal: str = "auto"
    dayfirst: bool | None = None

    def look_at(self, frame: pl.DataFrame, usual: "Parser | None" = None) -> None:
        """One column often settles the spelling for the others. If none does, it is the `usual` one."""
        samples, usual = [_sample(column) for column in frame if column.dtype == pl.String], usual or Parser()
        marks = {_decimal_mark(_as_number(text)) for text in samples} - {"auto"} or {usual.decimal}
        orders = {_day_first(_as_date(text)) for text in samples} - {None} or {usual.dayfirst}
        if self.decimal == "auto" and len(marks) == 1:
            self.decimal = marks.pop()
        if self.dayfirst is None and len(orders) == 1:
            self.dayfirst = orders.pop()

    def read(self, column: pl.Series, kind: str) -> pl.Series:
        return {"number": self.numbers, "date": self.dates, "category": categories}[kind](column)

    def numbers(self, column: pl.Series) -> pl.Series:
        if column.dtype != pl.String:
            values = column.cast(pl.Float64)
        else:
            mark = self._mark(column) if self.decimal == "auto" else self.decimal
            plain = column.str.replace_many([",", "."], [".", "?"]) if mark == "comma" else column
            values = plain.cast(pl.Float64, strict=False)
            cells = column.filter(values.is_null()).unique(maintain_order=True)  # only these need the slow way
            text = _as_number(_fold(cells))
            bare = text.str.replace_many([".", ","], ["", "."] if mark == "comma" else [".", ""])
            parsed = bare.cast(pl.Float64, strict=False)
            fits = text.str.contains(COMMA if mark == "comma" else POINT) & parsed.is_not_null()
            wrong = cells.filter(~fits & text.is_not_null())
            _refuse(column, wrong, "is not a number like the rest; correct it, or list the column in task.categorical")
            values = values.fill_null(column.replace_strict(cells, parsed, default=None))
        _refuse(column, column.filter(values.is_infinite()), "is infinite; correct it, or leave the cell empty")
        return values.fill_nan(None)

    def _mark(self, column: pl.Series) -> str:
        if not column.str.contains("[.,]").any():
            return "auto"
        cells = column.unique(maintain_order=True)
        text = _as_number(_fold(cells))
        if (mark := _decimal_mark(text)) == "auto":
            # 1,234 is always unclear. 1.234 is when it stands beside 987, as a whole number with a group mark would.
            marks = "[.,]" if text.str.contains(r"^-?\d{3}$").any() else ","
            unclear = cells.filter(text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}{marks}\d{{3}}$"))
            _refuse(column, unclear, "could have decimals or thousands; set task.decimal=comma or point")
        return mark

    def dates(self, column: pl.Series) -> pl.Series:
        """As days since 1970, in UTC where the cells name an offset."""
        if column.dtype in (pl.Date, pl.Datetime):
            return column.dt.epoch("s") / 86400
        column = column.cast(pl.String)
        cells = column.unique(maintain_order=True)
        text = _as_date(_fold(cells))
        if self.dayfirst is None:
            self.dayfirst = _day_first(text)
        if self.dayfirst is None:
            first, second = _leading_pair(text)
            unclear = cells.filter(first != second)
            _refuse(column, unclear, "could have the day or the month first; set task.dayfirst=true or false")
        order = "%d-%m" if self.dayfirst else "%m-%d"
        seconds = _seconds(text, [f"{order}-%y", f"{order}-%Y", "%Y-%m-%d", *DAYS])
        wrong = cells.filter(seconds.is_null() & text.is_not_null())
        _refuse(column, wrong, "is not a date like the rest; correct it, or list the column in task.drop")
        return column.replace_strict(cells, seconds / 86400)


def kind_of(column: pl.Series) -> Kind:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration):
        raise UserError(f"column {column.name!r} holds {column.dtype}; leave it out with task.drop")
    if column.dtype in (pl.Date, pl.Datetime):
        return "date"
    if column.dtype != pl.String:
        return "number" if column.dtype.is_numeric() else "category"
    text = _sample(column)
    if _mostly(_as_date(text).str.contains(DATE), text):
        return "date"
    numeric = _as_number(text).str.contains(f"{POINT}|{COMMA}|^[+-]?inf(inity)?$")
    if _mostly(numeric, text):
        # Ticket and part numbers: many are bare digits, and many others start with letters.
        lettered = text.filter(text.str.contains(r"^\p{L}.*\d")).n_unique()
        whole = text.filter(numeric).str.contains(r"^\d+$").all()
        return "category" if whole and lettered > max(5, text.n_unique() / 10) else "number"
    units = text.str.extract(r"^-?[\d.,]+ ?([^\d.,]{1,8})$")  # 12 kg is a quantity, which `numbers` will point out
    return "number" if units.count() > len(text) / 2 and units.n_unique() < 4 and text.n_unique() > 20 else "category"


def _mostly(fits: pl.Series, text: pl.Series) -> bool:
    """Of the cells, or of many distinct values, so that a common placeholder cannot outvote them."""
    return bool(fits.sum() > len(text) / 2 or text.filter(fits).n_unique() > max(5, 0.75 * text.n_unique()))


def _sample(column: pl.Series) -> pl.Series:
    return _fold(column.drop_nulls().gather_every(column.count() // 5000 + 1)).drop_nulls()


def _fold(cells: pl.Series, missing: list[str] = NO_NUMBER) -> pl.Series:
    text = cells.str.normalize("NFKC").str.to_lowercase()
    text = text.str.replace_many(list("\u2018\u2019\u201c\u201d\u2013\u2014\u2212"), list("''\"\"---"))
    return text.set(text.is_in(missing).fill_null(False), None)


def _as_number(text: pl.Series) -> pl.Series:
    """Without a currency or percent sign, or spaces between thousands, and with the minus in front."""
    text = text.str.replace(r"^\((.*)\)$|^(.*\d)-$", "-$1$2").str.replace(r"^(-?)[$€£¥₹] ?| ?[%$€£¥]$", "$1")
    return text.str.replace_all(r"[ '](\d{3})", "$1")


def _as_date(text: pl.Series) -> pl.Series:
    """With dashes in the date, a space before the time, and an offset for a zone."""
    text = text.str.replace_many([",", "/", " utc", "z"], ["", "-", "+00:00", "+00:00"])
    return text.str.replace(r"^(\d+)\.(\d+)\.", "$1-$2-").str.replace(r"(\d)t(\d)", "$1 $2")


def _decimal_mark(text: pl.Series) -> str:
    """The decimal mark that these cells prove, if any."""
    point, comma = text.str.contains(POINT), text.str.contains(COMMA)
    if (point | comma).sum() <= text.count() / 2:
        return "auto"
    points, commas = (point & ~comma).sum(), (comma & ~point).sum()
    return "point" if points > commas else "comma" if commas else "auto"


def _leading_pair(text: pl.Series) -> list[pl.Series]:
    pair = text.str.extract_groups(r"^([0-9]{1,2})-([0-9]{1,2})-(?:\d\d){1,2}(?: |$)").struct.unnest()
    return pair.cast(pl.Int8).get_columns()


def _day_first(text: pl.Series) -> bool | None:
    """Whether these cells prove that the day comes first, or that the month does."""
    first, second = _leading_pair(text)
    days, months = (first > 12).sum(), (second > 12).sum()
    return bool(days >= months) if (days or months) and first.count() > text.count() / 2 else None


def _seconds(text: pl.Series, days: list[str]) -> pl.Series:
    """Each form is chosen on one cell and then tried on all. Stops at the first cell that no form fits."""

    def parse(cells: pl.Series, form: str) -> pl.Series:
        moments = cells.str.to_datetime(form, time_unit="us", time_zone="UTC", strict=False, cache=False)
        return moments.dt.epoch("s").set((moments.dt.year() < 1000).fill_null(False), None)  # %Y would take 01

    seconds = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    while len(cell := text.filter(seconds.is_null()).drop_nulls().head(1)):
        forms = (day + time for time, day in product(TIMES, days) if parse(cell, day + time).count())
        if (form := next(forms, None)) is None:
            break
        seconds = seconds.fill_null(parse(text, form))
    return seconds


def _refuse(column: pl.Series, cells: pl.Series, reason: str) -> None:
    """Raise for the first of `cells`, if there is one."""
    if len(cells):
        row = (column == cells[0]).arg_true()[0] + 1
        raise UserError(f"column {column.name!r}, data row {row}: {cells[0]!r} {reason}")
