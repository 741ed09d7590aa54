"""Dates as people and programs write them, read as days since 1970."""

import re
from itertools import product

import polars as pl

from curry_train.tasks.table.cells import folded, mostly, refuse, sample
from curry_train.tasks.table.header import key

SECONDS_A_DAY = 86_400
YEAR = r"(1[5-9]|2[01])\d\d"
MONTH = r"(0[1-9]|1[0-2])"
DAY = r"(0[1-9]|[12]\d|3[01])"
MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"

FULL_DATE = r"^(\d{4}-\d\d?-\d\d?|\d\d?[ -](\d\d?|[a-z]{3,9})[ -](\d{4}|\d\d)|[a-z]{3,9} \d\d? \d{4})( |$)"
DAY_FORMS = ["%Y-%m-%d", "%d-%B-%y", "%d-%B-%Y", "%d %B %Y", "%B %d %Y"]
TIME_FORMS = ["", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M %p", " %I:%M:%S %p"]

# Short dates, each with the full date that it stands for. A month or a quarter stands for its first day.
DIGITS = rf"(?<y>{YEAR})(?<m>{MONTH})(?<d>{DAY})"
SHORT_FORMS = {
    rf"^{DIGITS}$": "${y}-${m}-${d}",  # 19810101
    rf"^{DIGITS} ?(?<h>[01]\d|2[0-3])$": "${y}-${m}-${d} ${h}:00",
    rf"^{DIGITS} ?(?<h>[01]\d|2[0-3]):?(?<n>[0-5]\d)$": "${y}-${m}-${d} ${h}:${n}",
    rf"^{DIGITS} ?(?<h>[01]\d|2[0-3]):?(?<n>[0-5]\d):?(?<s>[0-5]\d)$": "${y}-${m}-${d} ${h}:${n}:${s}",
    rf"^(?<y>{YEAR})[-m]?(?<m>{MONTH})$": "${y}-${m}-01",  # 1749-01, 1749M01, 174901
    rf"^(?<y>{YEAR})[-m](?<m>[1-9])$": "${y}-${m}-01",
    rf"^(?<m>{MONTH}|[1-9])-(?<y>{YEAR})$": "${y}-${m}-01",
    rf"^(?<m>{MONTH_NAME})[ -](?<y>{YEAR})$": "1 ${m} ${y}",  # Jan 1749
    rf"^(?<y>{YEAR})[ -](?<m>{MONTH_NAME})$": "1 ${m} ${y}",
}
QUARTER = rf"^{YEAR}[ -]?q[1-4]$|^q[1-4][ -]{YEAR}$"
QUARTER_MONTHS = {"q1": "01", "q2": "04", "q3": "07", "q4": "10"}
SHORT_DATE = "|".join([*(re.sub(r"\?<\w>", "", pattern) for pattern in SHORT_FORMS), QUARTER])

# A code or an amount can look like a short date by chance. Nearly all of a column, in several values, cannot.
NEARLY_ALL = 0.95
FEWEST_SHORT_DATES = 6

# A spreadsheet counts days from 30 December 1899. Only a column's name tells such a number from any other.
SERIAL = r"^\d{1,5}([.,]\d+)?$"
SERIAL_OF_1970 = 25_569
USUAL_SERIALS = (10_000, 80_000)  # the years 1927 to 2119
DATE_NAME = re.compile(r"(?<!to )\b(dates?|datum|fecha|datetime|timestamp|dob)\b|^(day|week|month)$|^birthda(y|te)$")


def holds_dates(column: pl.Series, plain_numbers: bool) -> bool:
    """For a column of text or of numbers."""
    if _is_named_as_a_date(column.name) and _has_serials(sample(column.cast(pl.String))):
        return True
    if plain_numbers and not column.drop_nulls().head(100).cast(pl.String).str.contains(rf"^{YEAR}{MONTH}").any():
        return False  # spares most columns of numbers the slower tests

    text = _with_dashes(sample(column.cast(pl.String)))
    is_full = text.str.contains(FULL_DATE)
    if mostly(is_full, text):
        return True
    is_date = is_full | text.str.contains(SHORT_DATE)
    return is_date.sum() >= NEARLY_ALL * len(text) and text.n_unique() >= FEWEST_SHORT_DATES


def _is_named_as_a_date(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z0-9])", " ", name)  # OrderDate
    return DATE_NAME.search(key(words)) is not None


def _has_serials(text: pl.Series) -> bool:
    serials = _serials(text).drop_nulls()
    low, high = USUAL_SERIALS
    return serials.is_between(low, high).sum() > len(text) / 2 and not (serials > high).any()


def _serials(text: pl.Series) -> pl.Series:
    return text.str.extract(SERIAL, 0).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def proved_dayfirst(column: pl.Series, thorough: bool = False) -> bool | None:
    """Whether a column of text proves that the day comes first, or that the month does. None if it leaves that open."""
    if not column.str.contains(r"\d\D\d+\D\d").any():
        return None
    text = _with_dashes(folded(column.unique()) if thorough else sample(column))
    first, second = _leading_pair(text)
    days_first = int((first > 12).sum())
    days_second = int((second > 12).sum())
    if first.count() <= text.count() / 2 or days_first + days_second == 0:
        return None
    return days_first >= days_second


def parse_dates(column: pl.Series, dayfirst: bool | None) -> pl.Series:
    """As days since 1970, in UTC where the cells name an offset."""
    if column.dtype in (pl.Date, pl.Datetime):
        return column.dt.epoch("s") / SECONDS_A_DAY
    column = column.cast(pl.String)
    cells = column.unique(maintain_order=True)
    text = _with_dashes(folded(cells))
    if dayfirst is None:
        first, second = _leading_pair(text)
        unclear = cells.filter(first != second)
        refuse(column, unclear, "could have the day or the month first; set task.dayfirst=true or false")

    serials = _serials(text)
    if not (serials >= USUAL_SERIALS[0]).any():
        serials = serials.clear(len(serials))  # a stray 0 or 2024 among dates is a mistake, not a serial
    order = "%d-%m" if dayfirst else "%m-%d"
    written = _in_full(text.set(serials.is_not_null(), None))
    seconds = _seconds(written, [f"{order}-%y", f"{order}-%Y", *DAY_FORMS])
    seconds = seconds.fill_null(((serials - SERIAL_OF_1970) * SECONDS_A_DAY).round().cast(pl.Int64))
    wrong = cells.filter(seconds.is_null() & text.is_not_null())
    refuse(column, wrong, "is not a date like the rest; correct it, or list the column in task.drop")
    return column.replace_strict(cells, seconds / SECONDS_A_DAY)


def _with_dashes(text: pl.Series) -> pl.Series:
    """With dashes in the date, a space before the time, and an offset for a zone."""
    text = text.str.replace(r"^(\d+)[.,]0$", "$1")  # 19810101.0
    text = text.str.replace(r"^(\d+),(\d+)$", "$1.$2")  # the fraction of a serial date
    text = text.str.replace_many({",": "", "/": "-", " utc": "+00:00", "z": "+00:00"})
    text = text.str.replace(r"^(\d+)\.(\d+)\.", "$1-$2-")
    return text.str.replace(r"(\d)t(\d)", "$1 $2")


def _in_full(text: pl.Series) -> pl.Series:
    if not text.str.contains(SHORT_DATE).any():
        return text
    months = text.str.replace_many(QUARTER_MONTHS).str.replace(" ", "-", literal=True)
    text = months.zip_with(text.str.contains(QUARTER), text)
    for pattern, full_date in SHORT_FORMS.items():
        text = text.str.replace(pattern, full_date)
    return text


def _leading_pair(text: pl.Series) -> list[pl.Series]:
    """The day and the month, in either order, of the cells that end in their year."""
    pair = text.str.extract_groups(r"^([0-9]{1,2})-([0-9]{1,2})-(?:\d\d){1,2}(?: |$)")
    return pair.struct.unnest().cast(pl.Int8).get_columns()


def _seconds(text: pl.Series, day_forms: list[str]) -> pl.Series:
    """Each form is chosen on one cell and then tried on all. Stops at the first cell that no form fits."""
    forms = [day + time for time, day in product(TIME_FORMS, day_forms)]
    seconds = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    while True:
        unread = text.filter(seconds.is_null()).drop_nulls().head(1)
        if unread.is_empty():
            return seconds
        form = next((form for form in forms if _seconds_by(form, unread).count()), None)
        if form is None:
            return seconds
        seconds = seconds.fill_null(_seconds_by(form, text))


def _seconds_by(form: str, text: pl.Series) -> pl.Series:
    moments = text.str.to_datetime(form, time_unit="us", time_zone="UTC", strict=False, cache=False)
    has_short_year = (moments.dt.year() < 1000).fill_null(False)  # %Y would take 01 for the year 1
    return moments.dt.epoch("s").set(has_short_year, None)
