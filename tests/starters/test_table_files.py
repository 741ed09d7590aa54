"""The table starter reads a file as people save it, or names the cause."""

import bz2
import csv
import datetime
import gzip
import lzma
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from made_up_tables import (
    CLEAN,
    HEADER,
    ROWS,
    european,
    read,
    save,
    text_of,
    write,
)

from curry_train.infra.task import UserError
from curry_train.tasks import text_files
from curry_train.tasks.table.reading import read_table

SAVED = {
    "semicolons and decimal commas": text_of(spell={float: european}, delimiter=";"),
    "tabs": text_of(delimiter="\t"),
    "a BOM and CRLF": "\ufeff" + text_of(lineterminator="\r\n"),
    "old Mac line ends": text_of(delimiter="|", lineterminator="\r"),
    "no last line end": text_of(delimiter="\t").rstrip("\n"),
    "a title": "Results, by city\n\n" + CLEAN,
    "a padded title that names the target": "Result,,,,,\nExported,2024-01-31,,,,\n,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n  \n", 3) + ",,,,,\n\n",
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "stray spaces": text_of(delimiter=";", quoting=csv.QUOTE_ALL).replace(";", " ; "),
    "letter case": text_of(header=[name.upper() for name in HEADER]).replace("Réussi", "RÉUSSI", 5),
    "typography": CLEAN.replace("'", "\u2019", 9).replace("ü", "u\u0308", 9).replace(",-", ",\u2212"),
    "accounting": text_of(spell={float: lambda x: f"${x:,}" if x >= 0 else f"(${-x:,})"}),
    "day first": text_of(spell={datetime.date: lambda day: f"{day:%d.%m.%Y}"}),
    "month first": text_of(spell={datetime.date: lambda day: f"{day.month}/{day.day}/{day:%y}"}),
    "month names": text_of(spell={datetime.date: lambda day: f"{day:%b %d, %Y}"}),
    "times with an offset": text_of(spell={datetime.date: lambda day: f"{day}T02:00:00+02:00"}),
    "dates as digits": text_of(spell={datetime.date: lambda day: f"{day:%Y%m%d}"}),
    "serial dates": text_of(spell={datetime.date: lambda day: (day - datetime.date(1899, 12, 30)).days}),
    "a formula's error": CLEAN.replace(",,", ",#DIV/0!,"),
    "quoted tabs": text_of(delimiter="\t", quoting=csv.QUOTE_ALL),
    "reversed columns": text_of([row[::-1] for row in ROWS], HEADER[::-1]),
    "an unnamed index": text_of([[index, *row] for index, row in enumerate(ROWS)], ["", *HEADER]),
}


@pytest.mark.parametrize("target", ["result", "price"])
@pytest.mark.parametrize("way", SAVED)
def test_the_same_data_saved_another_way_gives_the_same_run(way, target):
    expected, _, our_val = read(save(CLEAN), target)
    facts, _, their_val = read(save(SAVED[way]), target)
    assert facts["fingerprint"] == expected["fingerprint"]
    assert their_val.places.equal(our_val.places)


def test_parquet_and_other_encodings_give_the_same_run():
    expected = read(save(CLEAN))[0]["fingerprint"]
    pl.read_csv("data.csv", try_parse_dates=True).write_parquet("data [1].parquet")
    assert read("data [1].parquet")[0]["fingerprint"] == expected
    for encoding in ("cp1252", "utf-16"):
        with pytest.raises(UserError, match=r"task\.encoding"):
            read(save(CLEAN, encoding=encoding))
        assert read("data.csv", encoding=encoding)[0]["fingerprint"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no table"),
        ("a,result\n", "no rows"),
        ("a,results\n1,x\n", "did you mean 'results'"),
        ("a,A,result\n1,2,x\n", "more than one column"),
        ("a,result\n1,x\n2,x\n", "only one class"),
        ("a,b,result\n1,2,x\n3,y\n", "line 3: 2 cells"),
        ("a,result\n1,x\n2,5,y\n", "line 3: 3 cells"),
        ('a,result\n1,x\n2,"y\n3,x\n', "line 3: a quote is never closed"),
        ("a,result\n1,x\n2,y\n12 kg,x\n", r"'a', data row 3: '12 kg'.*task\.categorical"),
        ("a,result\n1,x\n\u0663,y\n", "is not a number"),
        ("a,result\n1,x\ninf,y\n", "infinite"),
        ('a,result\n"1,234",x\n5,y\n', r"task\.decimal"),
        ("a;result\n1.234;x\n987;y\n", r"task\.decimal"),
        ("a,result\n01/02/2024,x\n03/04/2024,y\n", r"task\.dayfirst"),
        ("a,result\n2024-01-31,x\n2024-02-31,y\n", "'2024-02-31' is not a date"),
        ('a,b,result\n1,"p,x\n2,q,y\n3,r",x\n', "line 2: a cell swallows the next rows"),
        ("5.1,3.5,x\n4.9,3.0,y\n6.0,2.2,x\n", r"no header.*task\.target=1"),
        ("ham\thello there\nspam\twin now\nham\tsee you\n", "no header"),
        ("a,result\n1,x\n2,y\n4,x\n9,y\n16,\n", "is a total"),
        (CLEAN + "Total,,1,2,3,\n", "is a total"),
    ],
    ids=lambda value: value[:25],
)
def test_what_cannot_be_read_gets_one_line_with_the_cause(text, message):
    with pytest.raises(UserError, match=message) as caught:
        read(save(text))
    assert "\n" not in str(caught.value)


def test_stray_quotes_and_line_breaks_lose_no_row():
    frame = read_table(Path(save('size,result\n5",x\n"two\nlines",y\n6",z\n')), ["result"])
    assert frame.rows() == [('5"', "x"), ("two\nlines", "y"), ('6"', "z")]


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_gives_the_same_run(suffix, library):
    packed = library.compress(CLEAN.encode())
    Path(f"data.csv.{suffix}").write_bytes(packed)
    assert read(f"data.csv.{suffix}")[0] == read(save(CLEAN))[0]
    Path(f"cut.csv.{suffix}").write_bytes(packed[:-20])
    with pytest.raises(UserError, match="cannot be read"):
        read(f"cut.csv.{suffix}")


def test_a_workbook_gives_the_same_run():
    with xlsxwriter.Workbook("data.xlsx", {"default_date_format": "d mmm yy"}) as book:
        book.add_worksheet("Notes").write_row(0, 0, ["exported", "today"])
        sheet = book.add_worksheet("Data")
        sheet.write(1, 1, "Results, by city")
        for index, row in enumerate([HEADER, *ROWS], 3):
            sheet.write_row(index, 1, row)
            if row[2] == "":
                sheet.write_formula(index, 3, "=1/0", None, "#DIV/0!")
    assert read("data.xlsx")[0]["fingerprint"] == read(save(CLEAN))[0]["fingerprint"]


@pytest.mark.parametrize(
    ("name", "cause"), [("a.xlsx", "cannot be read"), ("a.gz", "cannot be read"), ("a.zip", "unpack")]
)
def test_a_file_that_is_not_what_its_suffix_says_is_named(name, cause):
    with pytest.raises(UserError, match=cause):
        read(save(CLEAN, name))


@given(st.lists(st.text('ab" ,', min_size=1).map(lambda text: f"{text}.".strip()), min_size=1, max_size=8))
def test_a_tab_separated_cell_may_hold_any_quotes(messages):
    lines = [f"x\t{message}\n" for message in ['"opens', *messages, 'closes"']]
    frame = read_table(Path(save("result\tmessage\n" + "".join(lines), "data.tsv")), ["result"])
    assert frame["message"].to_list() == ['"opens', *messages, 'closes"']


def test_a_quoted_tab_separated_cell_may_still_span_lines():
    frame = read_table(Path(save('result\tmessage\nx\t"two\nlines"\ny\t"a\t""b"""\n')), ["result"])
    assert frame["message"].to_list() == ["two\nlines", 'a\t"b"']


@pytest.mark.parametrize("target", [6, "6", "-1", "column 6"])
@pytest.mark.parametrize("way", [{}, {"delimiter": ";", "spell": {float: european}}])
def test_a_position_chooses_the_target_of_a_file_with_no_header(target, way):
    facts, training, val = read(save(text_of(**way).partition("\n")[2]), target)
    assert facts["target"]["labels"] == ["Réussi", "Échec"]
    assert len(training) + len(val) == len(ROWS)


def test_a_position_also_works_under_a_header_but_a_name_comes_first():
    assert read(save(CLEAN), -1, drop=[1])[0] == read("data.csv", "result", drop=["day"])[0]
    assert read(save(text_of(header=range(6))), 5)[0]["target_name"] == "5"
    assert read(save(text_of(header=[*HEADER[:5], 2020])), 2020)[0]["target_name"] == "2020"
    with pytest.raises(UserError, match="positions run from 1 to 6"):
        read(save(CLEAN), 0)


@pytest.mark.parametrize(
    "text",
    ["x" * 11_000_000, "x" * 1_000_000 + ",b\n1,2\n", "a,result\n1,x\n2,y\n3,x\n" + "9x" * 500_000 + ",y\n"],
    ids=["line", "name", "cell"],
)
def test_an_error_does_not_echo_a_huge_line(text):
    with pytest.raises(UserError) as caught:
        read(save(text))
    assert len(str(caught.value)) < 300


def test_what_is_past_a_limit_is_refused(monkeypatch):
    with xlsxwriter.Workbook("far.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "result")
        sheet.write("XFD1000000", "stray")
    with pytest.raises(UserError, match="reaches XFD1000000"):
        read("far.xlsx")

    monkeypatch.setattr(text_files, "LARGEST", 5000)
    Path("data.csv.gz").write_bytes(gzip.compress(b"a,result\n" + b"1,x\n" * 5000))
    with pytest.raises(UserError, match="above the limit"):
        read("data.csv.gz")


def test_a_wide_table_costs_little_more_than_a_long_one_of_as_many_cells(capsys):
    numbers = np.random.default_rng(0).normal(size=300_000).round(4)
    seconds = []
    for width in (10, 300):
        path = write(numbers.reshape(-1, width))
        start = time.process_time()
        read(path, "column_1")
        seconds.append(time.process_time() - start)
    assert seconds[1] < 12 * seconds[0]
    assert len(capsys.readouterr().out.splitlines()) < 30
