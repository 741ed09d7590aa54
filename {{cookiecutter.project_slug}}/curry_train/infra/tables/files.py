"""From a CSV, TSV or Parquet file to a frame: finds the separator and the header, and loses no row."""

import codecs
import csv
import io
import re
import statistics
import unicodedata
from collections import Counter
from pathlib import Path

import polars as pl

from ..errors import UserError, unknown

LARGEST = 4 * 2**30  # bytes
SEPARATORS = ",;\t|"


def key(name: str) -> str:
    """Column names match whatever their case, spacing and Unicode form."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def read_table(path: Path, wanted: list[str], encoding: str = "utf-8") -> pl.DataFrame:
    """The header is the first full row that names a wanted column. Text files give text columns, stripped."""
    if not path.is_file():
        raise UserError(f"there is no file at {path}")
    if path.stat().st_size > LARGEST:
        raise UserError(f"{path} is above the limit of {LARGEST // 2**30} GiB")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a workbook; save the sheet as CSV")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            frame = pl.read_parquet(path, glob=False)
            names = frame.columns
        else:
            names, frame = _read_text(path, wanted, encoding)
    except (UnicodeError, LookupError) as failure:
        raise UserError(
            f"{path} is not {encoding} text ({failure}); set task.encoding, such as cp1252 or utf-16"
        ) from None
    except (pl.exceptions.PolarsError, csv.Error) as failure:
        raise UserError(f"{path} cannot be read: {str(failure).strip().splitlines()[0]}") from None
    columns = []
    for number, (name, column) in enumerate(zip(names, frame), 1):
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            column = column.cast(pl.String).str.strip_chars().replace("", None)
        if name.strip() or column.is_not_null().any():
            columns.append(column.alias(name.strip() or f"column {number}"))
    if twice := [name for name, count in Counter(key(column.name) for column in columns).items() if count > 1]:
        raise UserError(f"{path} has more than one column named {twice[0]!r}")
    frame = pl.DataFrame(columns).filter(pl.any_horizontal(pl.all().is_not_null()))
    if frame.is_empty():
        raise UserError(f"{path} has no rows under its header")
    return frame


def column_named(frame: pl.DataFrame, name: str) -> pl.Series:
    for column in frame:
        if key(column.name) == key(name):
            return column
    raise unknown("column", name, frame.columns)


def _read_text(path: Path, wanted: list[str], encoding: str) -> tuple[list[str], pl.DataFrame]:
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with path.open(encoding=codec) as file:
        separator, header, skipped, width = _find_header(file.read(2**20), wanted, path)
    text = path.read_text(codec).encode()  # UTF-8 with plain line ends, whatever it was
    if f'{separator} "'.encode() in text[: 2**16]:  # a space before a quote, which only Python's reader allows
        rows = csv.reader(io.StringIO(text.decode()), delimiter=separator, skipinitialspace=True)
        csv.writer(plain := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(rows)
        text = plain.getvalue().encode()
    schema = {str(index): pl.String for index in range(width)}
    try:
        frame = pl.read_csv(
            text,
            separator=separator,
            has_header=False,
            skip_lines=skipped,
            schema=schema,
            raise_if_empty=False,
            missing_columns="insert",
        )
    except pl.exceptions.PolarsError:
        _require_even_rows(text, separator, skipped, header, path)
        raise
    if frame[:, len(header) - 1].has_nulls() or width > len(header):  # polars pads a short row silently
        _require_even_rows(text, separator, skipped, header, path)
    return header + [""] * (width - len(header)), frame


def _find_header(start: str, wanted: list[str], path: Path) -> tuple[str, list[str], int, int]:
    """The separator, the column names, the lines up to and including them, and the widest row."""
    candidates = []
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True)
        rows = [(row, reader.line_num) for row, _ in zip(reader, range(200)) if any(cell.strip() for cell in row)]
        filled = [sum(bool(cell.strip()) for cell in row) for row, _ in rows]
        usual = statistics.median_high(filled or [0])
        for index, ((row, line), count) in enumerate(zip(rows[:50], filled)):
            if count >= max(0.75 * usual, min(2, len(wanted))) and (count > 1 or usual == 1):
                while not row[-1].strip():
                    row.pop()
                named = len({key(cell) for cell in row} & {key(name) for name in wanted})
                width = max(len(other) for other, _ in rows[index:])
                candidates.append(((named, count > 1, -index, count), (separator, row, line, width)))
    if not candidates:
        raise UserError(f"{path} holds no table")
    (named, *_), found = max(candidates, key=lambda candidate: candidate[0])
    if not named:
        raise unknown("column", wanted[0], [name.strip() for name in found[1]])
    return found


def _require_even_rows(text: bytes, separator: str, skipped: int, header: list[str], path: Path) -> None:
    reader = csv.reader(io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""), delimiter=separator)
    for row in reader:
        uneven = len(row) < len(header) or any(cell.strip() for cell in row[len(header) :])
        if uneven and reader.line_num > skipped and any(cell.strip() for cell in row):
            raise UserError(f"{path}, line {reader.line_num}: {len(row)} cells, where the header has {len(header)}")
