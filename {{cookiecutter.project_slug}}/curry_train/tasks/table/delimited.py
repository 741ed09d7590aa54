"""Reading CSV and TSV: finds the separator, and loses no row."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TextIO

import polars as pl

from curry_train.infra.task import UserError
from curry_train.tasks.table.header import TOP_ROWS, Column, find_top_row, header_names, position_names
from curry_train.tasks.text_files import open_text

SEPARATORS = ",;\t|"  # from the likeliest to occur inside a cell to the least likely
OFTEN_UNQUOTED = "\t|"  # programs write these files with no quoting, so a quote may be just a character
LONGEST_LINE = 10_000_000  # characters, among the top rows
EVEN = 0.8  # under the right separator, this share of the top rows has one width

NumberedRow = tuple[int, list[str]]  # a row's cells, with the line where it starts


@dataclass
class Layout:
    names: list[str]
    separator: str
    lines_above: int  # those of the titles and the header
    separators_a_line: int


def read_delimited(path: Path, wanted: Sequence[Column], encoding: str, trust_quotes: bool) -> pl.DataFrame:
    """Every column as text. With `trust_quotes`, a quoted cell runs on to its closing quote, whatever lies between."""
    csv.field_size_limit(2**30)  # under a wrong separator, a whole line is one cell
    with open_text(path, encoding) as file:
        layout = _find_layout(path, file, wanted)
        body = _body(file, layout).read().encode()
        has_quotes = b'"' in body
        is_even = body.count(layout.separator.encode()) == (len(layout.names) - 1) * body.count(b"\n")
        # polars pads a short row, and can join rows at a stray quote, so it only gets rows known to be even.
        if is_even and not has_quotes:
            return _parse(body, layout)
        del body

        lines_are_rows = has_quotes and not trust_quotes and _every_line_is_a_row(file, layout)
        if lines_are_rows and layout.separator in OFTEN_UNQUOTED:
            frame = _parse(_as_strict_csv(path, _split_lines(file, layout), layout), layout)
            return frame.select(_without_enclosing_quotes(pl.all()))
        rows = _quoted_rows(path, file, layout, lines_are_rows)
        return _parse(_as_strict_csv(path, rows, layout), layout)


def _find_layout(path: Path, file: TextIO, wanted: Sequence[Column]) -> Layout:
    lines = [_read_line(path, file, number) for number in range(1, TOP_ROWS + 1)]
    candidates = []
    for rarity, separator in enumerate(SEPARATORS):
        reader = csv.reader(filter(None, lines), delimiter=separator, skipinitialspace=True)
        rows = []
        last_lines = [0]  # where each row ends, after a 0 for the start of the file
        for row in reader:
            rows.append([cell.strip() for cell in row])
            last_lines.append(reader.line_num)
        top = find_top_row(rows, wanted)
        if top:
            # The names decide. Without them, the right separator is one that gives even rows.
            tiebreak = -top.index if top.wanted_names else _has_one_width(rows)
            candidates.append(((top.merit, tiebreak, rarity), separator, top, last_lines))
    if not candidates:
        raise UserError(f"{path} holds no table")

    _, separator, top, last_lines = max(candidates, key=lambda candidate: candidate[0])
    width = len(top.rows[top.index])
    names = header_names(path, top, wanted)
    if names is None:
        return Layout(position_names(width), separator, last_lines[top.index], width - 1)
    return Layout(names, separator, last_lines[top.index + 1], width - 1)


def _read_line(path: Path, file: TextIO, number: int) -> str:
    line = file.readline(LONGEST_LINE + 1)
    if len(line) > LONGEST_LINE:
        raise UserError(f"{path}, line {number}: above the limit of {LONGEST_LINE:,} characters; is it a table?")
    return line


def _has_one_width(rows: list[list[str]]) -> bool:
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths.values()) >= EVEN * widths.total()


def _body(file: TextIO, layout: Layout) -> TextIO:
    """The file, wound to its first row of data."""
    file.seek(0)
    for _ in range(layout.lines_above):
        file.readline()
    return file


def _every_line_is_a_row(file: TextIO, layout: Layout) -> bool:
    """Whether each line has the separators of one whole row, if quotes count for nothing."""
    if layout.separators_a_line == 0:
        return False
    lines = filter(str.strip, _body(file, layout))
    return all(line.count(layout.separator) == layout.separators_a_line for line in lines)


def _split_lines(file: TextIO, layout: Layout) -> Iterator[NumberedRow]:
    for number, line in enumerate(_body(file, layout), layout.lines_above + 1):
        yield number, line.rstrip("\n").split(layout.separator)


def _without_enclosing_quotes(cells: pl.Expr) -> pl.Expr:
    """Only a cell that is quoted from end to end, and by the rules, loses its quotes."""
    inside = cells.str.extract(r'^\s*"((?:[^"]|"")*)"\s*$')
    return inside.str.replace_all('""', '"', literal=True).fill_null(cells)


def _quoted_rows(path: Path, file: TextIO, layout: Layout, lines_are_rows: bool) -> Iterator[NumberedRow]:
    """Rows by the rules of CSV, where a quoted cell may hold separators and line breaks."""
    lines = chain(_body(file, layout), ["\n"])  # an empty last row, unless a quote swallows it
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    start = end = layout.lines_above
    row: list[str] = []
    swallowing = None
    for row in reader:
        start = end + 1
        end = layout.lines_above + reader.line_num
        # One break and one separator in a cell, as in an address, can look like two rows by chance. More cannot.
        if lines_are_rows and (end - start) * layout.separators_a_line > 1:
            swallowing = swallowing or start
        yield start, row
    if row:
        raise UserError(f"{path}, line {start}: a quote is never closed")
    if swallowing:
        raise UserError(f"{path}, line {swallowing}: a cell swallows the next rows; is a quote left open?")


def _as_strict_csv(path: Path, rows: Iterable[NumberedRow], layout: Layout) -> bytes:
    """The rows, written again with one cell for each name."""
    width = len(layout.names)
    body = io.BytesIO()
    text = io.TextIOWrapper(body, "utf-8", newline="")
    writer = csv.writer(text, delimiter=layout.separator, lineterminator="\n")
    for line, row in rows:
        surplus = "".join(row[width:]).strip()
        if len(row) >= width and not surplus:
            writer.writerow(row[:width])
        elif "".join(row).strip():
            cause = "; is a quote left open?" if "\n" in "".join(row) else ""
            raise UserError(f"{path}, line {line}: {len(row)} cells, where the table has {width}{cause}")
    text.flush()
    return body.getvalue()


def _parse(body: bytes, layout: Layout) -> pl.DataFrame:
    schema = dict.fromkeys(layout.names, pl.String)
    return pl.read_csv(body, separator=layout.separator, has_header=False, schema=schema, raise_if_empty=False)
