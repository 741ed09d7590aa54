"""CSV that a spreadsheet shows as it is."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

FORMULA = re.compile(r"\s*[=@]|[\t\r]|\s*[+-](?![\d.,]*(e[+-]?\d+)?$)", re.IGNORECASE)  # a signed number is none


def to_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    safe = ([f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row] for row in rows)
    csv.writer(text).writerows(safe)
    return text.getvalue()
