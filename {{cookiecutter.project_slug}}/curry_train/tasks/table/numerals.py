"""Numbers as people write them: 1,234.5, 1.234,5, $12, (12) and 12%."""

import re

import polars as pl

from curry_train.tasks.table.cells import NO_NUMBER, folded, mostly, refuse, sample, thinned


def _number_pattern(group: str, decimal: str) -> str:
    western = rf"[1-9]\d{{0,2}}({group}\d{{3}})+"  # 1,234,567
    indian = rf"[1-9]\d?({group}\d\d)+{group}\d{{3}}"  # 12,34,567
    digits = rf"(\d+|{western}|{indian})({decimal}\d*)?|{decimal}\d+"
    return rf"^[+-]?({digits})(e[+-]?\d+)?$"


def _plain_pattern(decimal: str) -> str:
    gap = "|".join(map(re.escape, NO_NUMBER))
    return rf"(?i)^(-?[0-9]+({decimal}[0-9]+)?(e[+-]?[0-9]+)?|{gap})$"


# Each of these is keyed by the decimal mark.
NUMBER = {"point": _number_pattern(",", r"\."), "comma": _number_pattern(r"\.", ",")}
PLAIN = {"point": _plain_pattern(r"\."), "comma": _plain_pattern(",")}  # as programs write them, which is quick to read
NO_GROUP = {"point": r"\.(\d\d?|\d{4,})$|^-?0\.", "comma": r",(\d\d?|\d{4,})$|^-?0,"}  # so the mark is a decimal one

INFINITY = r"^[+-]?inf(inity)?$"
MOST_UNITS = 3  # a quantity such as "12 kg" comes in few units
FEWEST_QUANTITIES = 21  # and in more values than a category such as "2 doors"


def is_plain(column: pl.Series) -> bool:
    """Whether a column of text holds only bare numbers and gaps, and at least one number."""
    is_bare = any(column.str.contains(pattern).all() for pattern in PLAIN.values())
    return is_bare and column.str.contains("^-?[0-9]").any()


def holds_numbers(column: pl.Series) -> bool:
    if column.dtype != pl.String:
        return column.dtype.is_numeric()
    if is_plain(thinned(column)):
        return True
    text = sample(column)
    numeric = _without_signs(text).str.contains("|".join([*NUMBER.values(), INFINITY]))
    if mostly(numeric, text):
        return not _are_codes(text, numeric)

    # Taking "12 kg" for a category would hide the problem. As a number, it gets an error that shows the cell.
    units = text.str.extract(r"^-?[\d.,]+ ?([^\d.,]{1,8})$")
    return units.count() > len(text) / 2 and units.n_unique() <= MOST_UNITS and text.n_unique() >= FEWEST_QUANTITIES


def _are_codes(text: pl.Series, numeric: pl.Series) -> bool:
    """Ticket and part numbers: many are bare digits, and too many others to be typing slips start with letters."""
    lettered = text.filter(text.str.contains(r"^\p{L}.*\d")).n_unique()
    all_whole = text.filter(numeric).str.contains(r"^\d+$").all()
    return all_whole and lettered > max(5, text.n_unique() / 10)


def proved_mark(column: pl.Series, thorough: bool = False) -> str:
    """The decimal mark that a column of text proves: "point", "comma" or, if it leaves that open, "auto"."""
    if not column.str.contains(r"\d[.,]|[.,]\d").any():
        return "auto"
    for mark, pattern in PLAIN.items():
        if column.str.contains(pattern).all() and column.str.contains(NO_GROUP[mark]).any():
            return mark

    text = _without_signs(folded(column.unique()) if thorough else sample(column))
    fits_point = text.str.contains(NUMBER["point"])
    fits_comma = text.str.contains(NUMBER["comma"])
    if (fits_point | fits_comma).sum() <= text.count() / 2:
        return "auto"
    only_point = (fits_point & ~fits_comma).sum()
    only_comma = (fits_comma & ~fits_point).sum()
    if only_point > only_comma:
        return "point"
    return "comma" if only_comma else "auto"


def parse_numbers(column: pl.Series, mark: str) -> pl.Series:
    """As floats, with null for a gap. With the mark "auto", the column has to settle it."""
    if column.dtype == pl.String:
        values = _parse_text(column, _settled_mark(column) if mark == "auto" else mark)
    else:
        values = column.cast(pl.Float64)
    refuse(column, column.filter(values.is_infinite()), "is infinite; correct it, or leave the cell empty")
    return values.fill_nan(None)


def _settled_mark(column: pl.Series) -> str:
    if not column.str.contains("[.,]").any():
        return "point"
    mark = proved_mark(column, thorough=True)
    if mark != "auto":
        return mark
    # 1,234 is always unclear. 1.234 is when it stands beside 987, as a whole number with a group mark would.
    cells = column.unique(maintain_order=True)
    text = _without_signs(folded(cells))
    marks = "[.,]" if text.str.contains(r"^-?\d{3}$").any() else ","
    unclear = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}{marks}\d{{3}}$")
    refuse(column, cells.filter(unclear), "could have decimals or thousands; set task.decimal=comma or point")
    return "point"


def _parse_text(column: pl.Series, mark: str) -> pl.Series:
    # Most cells convert directly. Beside decimal commas a point groups thousands, so such a cell must not.
    direct = column.str.replace_many({",": ".", ".": "?"}) if mark == "comma" else column
    values = direct.cast(pl.Float64, strict=False)
    cells = column.filter(values.is_null()).drop_nulls().unique(maintain_order=True)
    if all(cell.lower() in NO_NUMBER for cell in cells):
        return values

    text = _without_signs(folded(cells))
    ungrouped = text.str.replace_many({".": "", ",": "."} if mark == "comma" else {",": ""})
    parsed = ungrouped.cast(pl.Float64, strict=False)
    fits = text.str.contains(NUMBER[mark]) & parsed.is_not_null()
    wrong = cells.filter(~fits & text.is_not_null())
    refuse(column, wrong, "is not a number like the rest; correct it, or list the column in task.categorical")
    return values.fill_null(column.replace_strict(cells, parsed, default=None))


def _without_signs(text: pl.Series) -> pl.Series:
    """Without a currency or percent sign, or spaces between thousands, and with the minus in front."""
    text = text.str.replace(r"^\((.*)\)$|^(.*\d)-$", "-$1$2")  # an accountant's (12) and 12-
    text = text.str.replace(r"^(-?)[$€£¥₹] ?| ?[%$€£¥]$", "$1")
    return text.str.replace_all(r"[ '](\d{3})", "$1")
