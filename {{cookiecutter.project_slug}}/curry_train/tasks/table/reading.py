"""From a CSV, TSV, Excel or Parquet file to a frame of its cells."""

import csv
import logging
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import fastexcel
import polars as pl

from curry_train.infra.task import UserError
from curry_train.tasks.table.cells import shortened
from curry_train.tasks.table.delimited import read_delimited
from curry_train.tasks.table.header import TOP_ROWS, Column, find_top_row, header_names, position_names
from curry_train.tasks.text_files import require_file, require_size

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
MOST_SHEET_CELLS = 100_000_000  # from A1 to the last used cell: the library holds the empty ones in memory too
LAST_CELL = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')  # near the start of a sheet's XML
LIBRARY_ERRORS = (pl.exceptions.PolarsError, csv.Error, fastexcel.FastExcelError, zipfile.BadZipFile)
LONGEST_CAUSE = 200  # characters of a library's message, which may quote the file

logging.getLogger("fastexcel").setLevel(logging.ERROR)  # it warns of every empty column


def read_table(
    path: Path, wanted: Sequence[Column], encoding: str = "utf-8", trust_quotes: bool = False
) -> pl.DataFrame:
    """The rows under the header that names the wanted columns. Text is stripped, and an empty cell is null."""
    require_file(path)
    suffix = path.suffix.lower()
    try:
        if suffix in PARQUET:
            frame = pl.read_parquet(path, glob=False)
        elif suffix in WORKBOOKS:
            frame = _read_workbook(path, wanted)
        else:
            frame = read_delimited(path, wanted, encoding, trust_quotes)
    except LIBRARY_ERRORS as failure:
        cause = str(failure).strip().partition("\n")[0]
        raise UserError(f"{path} cannot be read: {shortened(cause, LONGEST_CAUSE)}") from None

    for index in range(frame.width):  # in place, so that the text is never in memory twice
        frame.replace_column(index, _stripped(frame.to_series(index)))
    if not frame.is_empty():
        frame = frame.filter(pl.any_horizontal(pl.all().is_not_null()))
    if frame.is_empty():
        raise UserError(f"{path} has no rows under its header")
    return frame


def _stripped(column: pl.Series) -> pl.Series:
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        return column
    text = column.cast(pl.String)
    if not text.str.contains(r"^\s|\s$|^$").any():  # copying every column would double the memory
        return text
    return text.str.strip_chars().replace("", None)


def _read_workbook(path: Path, wanted: Sequence[Column]) -> pl.DataFrame:
    """The first sheet that names the most of the wanted columns."""
    if zipfile.is_zipfile(path):
        _require_workbook_size(path)
    book = fastexcel.read_excel(path)
    top_rows = {}
    for sheet in book.sheet_names:
        # Without skip_rows=0, the library would not count the empty rows at the top.
        cells = book.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=TOP_ROWS, dtypes="string").to_polars()
        rows = [[(cell or "").strip() for cell in row] for row in cells.iter_rows()]
        top = find_top_row(rows, wanted)
        if top:
            top_rows[sheet] = top
    if not top_rows:
        raise UserError(f"{path} holds no table")

    sheet = max(top_rows, key=lambda name: top_rows[name].merit)
    if len(top_rows) > 1:
        print(f"{path.name}: reading the sheet {sheet!r}")
    top = top_rows[sheet]
    names = header_names(path, top, wanted)
    first_row = top.index if names is None else top.index + 1
    # Read again without the header, so that columns of numbers and dates keep their types and precision.
    frame = book.load_sheet(sheet, header_row=None, skip_rows=first_row, schema_sample_rows=None).to_polars()
    names = names or position_names(frame.width)
    return pl.DataFrame([_as_typed(column).alias(name) for column, name in zip(frame, names)])


def _as_typed(column: pl.Series) -> pl.Series:
    """A workbook holds every number as a float, even where its author typed 3."""
    if column.dtype != pl.Float64:
        return column
    whole = column.cast(pl.Int64, strict=False)
    return whole if whole.eq_missing(column).all() else column


def _require_workbook_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        require_size(path, sum(member.file_size for member in archive.infolist()))
        for member in archive.namelist():
            with archive.open(member) as part:
                last_cell = LAST_CELL.search(part.read(4096))
            if last_cell and _column_number(last_cell[1]) * int(last_cell[2]) > MOST_SHEET_CELLS:
                place = (last_cell[1] + last_cell[2]).decode()
                raise UserError(
                    f"{path} has a sheet that reaches {place}, above the limit of {MOST_SHEET_CELLS:,} cells"
                )


def _column_number(letters: bytes) -> int:
    """A is 1, and AA is 27."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number
