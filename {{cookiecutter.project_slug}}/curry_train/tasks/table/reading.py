"""From a CSV, TSV or Parquet file to a frame: finds the separator and the header, and loses no row."""

import codecs
import csv
import io
import re
import statistics
import unicodedata
from collections import Counter
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

import polars as pl

from curry_train.infra.task import UserError, unknown

LARGEST = 4 * 2**30  # bytes
SEPARATORS = ",;\t|"


class Header(NamedTuple):
    names: list[str]
    separator: str
    line: int


def key(name: str) -> str:
    """Column names match whatever their case, spacing and Unicode form."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def column_named(frame: pl.DataFrame, name: str) -> pl.Series:
    if name in frame:
        return frame[name]
    for other in frame.columns:
        if key(other) == key(name):
            return frame[other]
    raise unknown("column", name, frame.columns)


def read_table(path: Path, wanted: list[str], encoding: str = "utf-8") -> pl.DataFrame:
    """The header is the first full row that names the wanted columns. Text files give text columns, stripped."""
    if not path.is_file():
        raise UserError(f"there is no file at {path}")
    if path.stat().st_size > LARGEST:
        raise UserError(f"{path} is above the limit of {LARGEST // 2**30} GiB")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a workbook; save the sheet as CSV")
    try:
        parquet = path.suffix.lower() in (".parquet", ".pq")
        frame = pl.read_parquet(path, glob=False) if parquet else _read_text(path, wanted, encoding)
    except (UnicodeError, LookupError) as failure:
        raise UserError(f"{path} is not {encoding} ({failure}); set task.encoding, such as cp1252 or utf-16") from None
    except (pl.exceptions.PolarsError, csv.Error) as failure:
        raise UserError(f"{path} cannot be read: {str(failure).strip().splitlines()[0]}") from None
    for name, dtype in frame.schema.items():
        if dtype in (pl.String, pl.Categorical, pl.Enum):
            text = frame[name].cast(pl.String)
            if text.str.contains(r"^\s|\s$|^$").any():  # copying every column would double the memory
                text = text.str.strip_chars().replace("", None)
            frame.replace_column(frame.get_column_index(name), text)
    frame = frame.filter(pl.any_horizontal(pl.all().is_not_null()))
    if frame.is_empty():
        raise UserError(f"{path} has no rows under its header")
    return frame


def _read_text(path: Path, wanted: list[str], encoding: str) -> pl.DataFrame:
    csv.field_size_limit(2**30)  # under a wrong separator, a whole line is one cell
    with path.open(encoding="utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding) as file:
        header = _find_header(file, wanted)
        body = _below(header, file).read().encode()
        # polars pads a short row, and can join rows at a stray quote, so it only gets rows known to be even.
        if b'"' in body or body.count(header.separator.encode()) != (len(header.names) - 1) * body.count(b"\n"):
            del body
            body = _even_rows(header, file)
    schema = dict.fromkeys(header.names, pl.String)
    return pl.read_csv(body, separator=header.separator, has_header=False, schema=schema, raise_if_empty=False)


def _find_header(file: TextIO, wanted: list[str]) -> Header:
    lines, keys, candidates = list(islice(file, 100)), set(map(key, wanted)), []
    for separator in SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = [Header([cell.strip() for cell in row], separator, reader.line_num) for row in reader]
        filled = [(row, count) for row in rows if (count := sum(map(bool, row.names)))]
        usual = statistics.median_high([count for _, count in filled] or [0])
        for row, count in filled:
            named, full = len(keys.intersection(map(key, row.names))), count > 1 and count >= 0.75 * usual
            candidates.append(((named, full, count > 1, -row.line if named else count, -row.line), row))
    if not candidates:
        raise UserError(f"{file.name} holds no table")
    (named, *_), header = max(candidates)
    while not header.names[-1]:
        header.names.pop()
    names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
    if not named:
        raise unknown("column", wanted[0], names)
    if twice := [name for name, count in Counter(map(key, names)).items() if count > 1]:
        raise UserError(f"{file.name} has more than one column named {twice[0]!r}")
    return header._replace(names=names)


def _below(header: Header, file: TextIO) -> TextIO:
    file.seek(0)
    for _ in range(header.line):
        file.readline()
    return file


def _even_rows(header: Header, file: TextIO) -> bytes:
    """The rows, written again as strict CSV with one cell for each name."""
    reader = csv.reader(chain(_below(header, file), ["\n"]), delimiter=header.separator, skipinitialspace=True)
    plain = io.TextIOWrapper(body := io.BytesIO(), "utf-8", newline="")
    writer, width = csv.writer(plain, delimiter=header.separator, lineterminator="\n"), len(header.names)
    start = end = header.line
    for row in reader:
        start, end = end + 1, header.line + reader.line_num
        if len(row) >= width and not "".join(row[width:]).strip():
            writer.writerow(row[:width])
        elif "".join(row).strip():
            cause = "; is a quote left open?" if end > start else ""
            raise UserError(f"{file.name}, line {start}: {len(row)} cells, where the header has {width}{cause}")
    if row:  # the empty line added above went into a cell
        raise UserError(f"{file.name}, line {start}: a quote is never closed")
    plain.flush()
    return body.getvalue()
