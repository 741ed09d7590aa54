"""What a column's cells mean: numbers, dates or categories. What is ambiguous is an error that names its option."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from ..errors import UserError

MISSING = ["na", "n/a", "nan", "null", "#n/a", "<na>", "nat"]
NO_NUMBER = [*MISSING, "none", "-", "--", "?", ".", "missing", "unknown"]  # missing too, among numbers or dates
GROUPED = r"^[+-]?[1-9]\d{0,2}(%s\d{3})+$"  # 1,234 or 1.234: thousands, or three decimals?
NUMBER = r"^[+-]?(\d+|\d{1,3}(%s\d{3})+)?(%s\d*)?(e[+-]?\d+)?$"
DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)|\d\d?[ -]\p{L}{3,9}[ -]\d{4}|\p{L}{3,9} \d\d?,? \d{4})([ t]|$)"
DAYS = ["%Y-%m-%d", "%d-%B-%Y", "%d %B %Y", "%B %d %Y"]
TIMES = ["", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M %p", " %I:%M:%S %p"]
Kind = Literal["number", "date", "category"]


def categories(column: pl.Series) -> pl.Series:
    """Spellings that differ only in case or Unicode form are one category, and so are 3 and 3.0."""
    text = column.cast(pl.String).str.normalize("NFKC").str.to_lowercase().str.replace(r"^(-?\d+)[.,]0+$", "$1")
    return text.set(text.is_in(MISSING).fill_null(False), None)


def _cells(column: pl.Series) -> pl.Series:
    text = categories(column)
    return text.set(text.is_in(NO_NUMBER).fill_null(False), None)


def _bare(text: pl.Series) -> pl.Series:
    """Without a currency or percent sign, or spaces between thousands, and with an ordinary minus."""
    text = text.str.replace_all(r"^(-?)[$€£¥] ?|(\d) ?[%$€£¥]$|(\d)[ '’](\d{3})", "$1$2$3$4")  # noqa: RUF001
    return (
        text.str.replace_all(r"(\d)[ ']", "$1")
        .str.replace("\N{MINUS SIGN}", "-")
        .str.replace(r"^\((.*)\)$|^(.*\d)-$", "-$1$2")
    )


def _fits(text: pl.Series, thousands: str, decimal: str) -> pl.Series:
    return text.str.contains(NUMBER % (thousands, decimal)) & text.str.contains(r"\d")


def _mark(text: pl.Series) -> str:
    """The decimal mark that these cells prove, if any."""
    point, comma = _fits(text, ",", r"\."), _fits(text, r"\.", ",")
    if (point | comma).sum() <= text.count() / 2:
        return "auto"
    points, commas = (point & ~comma).sum(), (comma & ~point).sum()
    return "point" if points > commas else "comma" if commas else "auto"


@dataclass
class Parser:
    decimal: str = "auto"
    dayfirst: bool | None = None
    usual: "Parser | None" = None  # how the training file was spelled, for where this one is ambiguous

    def look_at(self, frame: pl.DataFrame) -> None:
        """One column often settles the decimal mark for the others."""
        marks = {_mark(_bare(_cells(column.head(1000)))) for column in frame if column.dtype == pl.String} - {"auto"}
        if self.decimal == "auto" and len(marks) == 1:
            self.decimal = marks.pop()
        elif self.usual and not marks:
            self.decimal = self.usual.decimal

    def read(self, column: pl.Series, kind: str) -> pl.Series:
        return (
            self.numbers(column) if kind == "number" else self.dates(column) if kind == "date" else categories(column)
        )

    def kind(self, column: pl.Series) -> Kind:
        if column.dtype.is_nested() or column.dtype == pl.Binary:
            raise UserError(f"column {column.name!r} holds {column.dtype}; leave it out with task.drop")
        if column.dtype != pl.String:
            return (
                "date"
                if column.dtype in (pl.Date, pl.Datetime)
                else "number"
                if column.dtype.is_numeric()
                else "category"
            )
        text = _cells(column.drop_nulls().gather_every(len(column) // 5000 + 1)).drop_nulls()
        bare = _bare(text)
        if text.str.contains(DATE).sum() > len(text) / 2:
            return "date"
        numbers = (_fits(bare, ",", r"\.") | _fits(bare, r"\.", ",")).sum()
        with_unit = text.str.extract(r"^-?[\d.,]+ ?([^\d.,]{1,8})$")
        measured = with_unit.count() > len(text) / 2 and with_unit.n_unique() < 4 and text.n_unique() > 20
        return "number" if numbers > len(text) / 2 or measured else "category"

    def numbers(self, column: pl.Series) -> pl.Series:
        values = column.cast(pl.Float64, strict=False)
        if column.dtype == pl.String and (self.decimal == "comma" or values.null_count() > column.null_count()):
            text = _bare(_cells(column))
            mark = _mark(text) if self.decimal == "auto" else self.decimal
            if mark == "auto" and (unclear := text.str.contains(GROUPED % ",")).any():
                self._refuse(
                    column, unclear, "could have a decimal comma or thousands; set task.decimal=comma or point"
                )
            thousands, decimal = (r"\.", ",") if mark == "comma" else (",", r"\.")
            if (wrong := ~_fits(text, thousands, decimal)).any():
                self._refuse(
                    column, wrong, "is not a number like the rest; correct it, or list the column in task.categorical"
                )
            values = text.str.replace_all(thousands, "").str.replace(",", ".").cast(pl.Float64, strict=False)
        if (infinite := values.is_infinite()).any():
            self._refuse(column, infinite, "is infinite; correct it, or leave the cell empty")
        return values.fill_nan(None)

    def dates(self, column: pl.Series) -> pl.Series:
        """As days since 1970, in UTC where the cells name an offset."""
        if column.dtype == pl.String:
            text = _cells(column).str.replace(r"(\d)t(\d)", "$1 $2").str.replace(r"(z| utc)$", "+00:00")
            text = text.str.replace(r"^(\d+)[/.](\d+)[/.]", "$1-$2-").str.replace(",", "")
            year = "%y" if text.str.contains(r"^\d\d?-\d\d?-\d\d( |$)").any() else "%Y"
            orders = {True: f"%d-%m-{year}", False: f"%m-%d-{year}"}
            read = {
                first: _parse(text, [order, *DAYS]) for first, order in orders.items() if self.dayfirst in (None, first)
            }
            best = min(read, key=lambda first: read[first].null_count())
            if (wrong := read[best].is_null() & text.is_not_null()).any():
                self._refuse(column, wrong, "is not a date like the rest; correct it, or list the column in task.drop")
            if len(read) == 2 and not read[True].equals(read[False]):
                if read[True].null_count() == read[False].null_count():
                    if self.usual and self.usual.dayfirst is not None:
                        return self.usual.dates(column)
                    self._refuse(
                        column,
                        read[True] != read[False],
                        "could have the day or the month first; set task.dayfirst=true or false",
                    )
                self.dayfirst = best
            column = read[best]
        return column.dt.epoch("s") / 86400

    def _refuse(self, column: pl.Series, where: pl.Series, reason: str) -> None:
        row = where.arg_true()[0]
        raise UserError(f"column {column.name!r}, data row {row + 1}: {column[row]!r} {reason}")


def _parse(text: pl.Series, days: list[str]) -> pl.Series:
    distinct = text.unique()
    parsed = pl.Series([None] * len(distinct), dtype=pl.Datetime("us", "UTC"))
    for form in (day + time for time in TIMES for day in days):
        if parsed.null_count() > distinct.null_count():
            fits = distinct.str.contains(r"^\d{4}") == form.startswith("%Y")  # or %Y would take the 01 of 01-02-03
            parsed = parsed.fill_null(
                distinct.set(~fits.fill_null(False), None).str.to_datetime(
                    form, time_unit="us", time_zone="UTC", strict=False
                )
            )
    return text.replace_strict(distinct, parsed, return_dtype=parsed.dtype)
