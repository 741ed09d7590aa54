"""Predictions as CSV or TSV that a spreadsheet shows as they are."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from curry_train.infra.task import UserError

SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": ",", "": ","}  # by the output's suffix
FORMULA = re.compile(r"\s*[=@+-]|[\t\r]")
SIGNED_NUMBER = re.compile(r"\s*[+-][\d.,]*(e[+-]?\d+)?", re.IGNORECASE)


def separator_for(suffix: str) -> str:
    if suffix not in SEPARATORS:
        raise UserError(f"this task cannot write a {suffix} file; end the output's name in .csv or .tsv")
    return SEPARATORS[suffix]


def to_csv(rows: Iterable[Iterable[Any]], separator: str = ",", line_end: str = "\r\n") -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_end)
    for row in rows:
        writer.writerow(map(_as_plain_text, row))
    return text.getvalue()


def _as_plain_text(cell: Any) -> Any:
    """A leading quote keeps a spreadsheet from running the user's text as a formula."""
    if isinstance(cell, str) and FORMULA.match(cell) and not SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
