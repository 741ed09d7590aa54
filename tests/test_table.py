"""The table starter: from a file as people save it to predictions in their own labels and units."""

import csv
import datetime
import io
import random
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from curry_train.cli import compose
from curry_train.evaluate import evaluate
from curry_train.infra.core.datasets import split
from curry_train.infra.core.errors import UserError
from curry_train.infra.findings import PreflightError
from curry_train.predict import predict
from curry_train.tasks.spreadsheet import to_csv
from curry_train.tasks.table.columns import Parser, kind_of
from curry_train.tasks.table.reading import read_table
from curry_train.tasks.table.task import Table, first_copies
from curry_train.train import train

HEADER = ["day", "city", "balance", "score", "price", "result"]


def examples(count=200):
    dice = random.Random(0)
    for index in range(count):
        day, score = datetime.date(2020, 1, 1) + datetime.timedelta(dice.randrange(900)), round(dice.gauss(0, 1), 2)
        city, balance = dice.choice(["Zürich", "L'Aquila", "New York, NY"]), dice.randrange(-(10**8), 10**8) / 100
        price, result = round(5000 + 300 * score + dice.gauss(0, 100), 2), "Réussi" if score > 0 else "Échec"
        yield [day, city, "" if index % 17 == 3 else balance, score, price, result]


ROWS = list(examples())


def text_of(rows=ROWS, header=HEADER, spell=None, **dialect):
    """`spell` maps a type of cell to how it is written."""
    text, spell = io.StringIO(), spell or {}
    cells = [[spell.get(type(cell), str)(cell) for cell in row] for row in rows]
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *cells])
    return text.getvalue()


def save(text, name="data.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return str(name)


def read(path, target="result", **options):
    task = Table(path, target, **options)
    task.facts = {}
    return task.facts, *task.read()


def run(path, target, *overrides):
    return train(compose("task=table", f"task.path={path}", f"task.target={target}", "wandb.mode=disabled", *overrides))


def predictions(run_dir, text):
    predict(str(run_dir), save(text, "new.csv"), "out.csv")
    return list(csv.DictReader(io.StringIO(Path("out.csv").read_text("utf-8"))))


def european(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


CLEAN = text_of()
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
    "reversed columns": text_of([row[::-1] for row in ROWS], HEADER[::-1]),
    "an unnamed index": text_of([[index, *row] for index, row in enumerate(ROWS)], ["", *HEADER]),
}


@pytest.mark.parametrize("target", ["result", "price"])
@pytest.mark.parametrize("way", SAVED)
def test_the_same_data_saved_another_way_gives_the_same_run(way, target):
    (expected, _, our_val), (facts, _, their_val) = read(save(CLEAN), target), read(save(SAVED[way]), target)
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
        (CLEAN + "Total,,1,2,3,\n", "is a total"),
    ],
    ids=lambda value: value[:25],
)
def test_what_cannot_be_read_gets_one_line_with_the_cause(text, message):
    with pytest.raises(UserError, match=message) as caught:
        read(save(text))
    assert "\n" not in str(caught.value)


def test_options_settle_what_is_ambiguous():
    number, date = pl.Series(["1,234"]), pl.Series(["01/02/1970"])
    assert [Parser(mark).numbers(number)[0] for mark in ("point", "comma")] == [1234, 1.234]
    assert [Parser(dayfirst=first).dates(date)[0] for first in (True, False)] == [31, 1]
    facts = read(save(CLEAN), categorical=["Score"], drop=["day", "PRICE"])[0]
    kinds = {name: fact["kind"] for name, fact in facts["columns"].items()}
    assert kinds == {"balance": "number", "city": "category", "score": "category"}


def test_stray_quotes_and_line_breaks_lose_no_row():
    frame = read_table(Path(save('size,result\n5",x\n"two\nlines",y\n6",z\n')), ["result"])
    assert frame.rows() == [('5"', "x"), ("two\nlines", "y"), ('6"', "z")]


def test_numbers_are_not_mistaken_for_categories_nor_codes_for_numbers():
    numbers = [str(1000 + 7 * n) for n in range(60)]
    assert kind_of(pl.Series(numbers + ["k.A."] * 200)) == "number"
    assert kind_of(pl.Series([f"{n} kg" for n in numbers])) == "number"
    assert kind_of(pl.Series(numbers + [f"PC {n}" for n in numbers[:20]])) == "category"


SPELLINGS = [
    str,
    european,
    "{:,}".format,
    "{:.15e}".format,
    lambda x: european(x).replace(".", "\N{NO-BREAK SPACE}") + " €",
    lambda x: f"{x:,}".replace(",", "'"),
    lambda x: f"{-x}-" if x < 0 else f"{x:+}",
]


@given(st.lists(st.integers(-(10**12), 10**12), max_size=20), st.sampled_from(SPELLINGS))
def test_numbers_survive_any_spelling(cents, spell):
    numbers = [0.25, *(cent / 100 for cent in cents)]
    assert Parser().numbers(pl.Series([*map(spell, numbers), "NA", None])).to_list() == [*numbers, None, None]


@given(
    st.lists(st.dates(datetime.date(1900, 1, 1), datetime.date(2100, 1, 1)), max_size=20),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y"]),
)
def test_dates_survive_any_spelling(days, form):
    days = [datetime.date(2024, 1, 31), *days]
    parsed = Parser().dates(pl.Series([day.strftime(form) for day in days]))
    assert parsed.to_list() == [(day - datetime.date(1970, 1, 1)).days for day in days]


@given(st.lists(st.integers(0, 29), max_size=60), st.integers(2, 5))
def test_the_folds_cover_every_row_once_and_keep_duplicates_together(repeats, folds):
    values = np.array([*range(30), *repeats])
    copies = first_copies(pl.DataFrame({"x": values / 2, "c": (values % 4).astype(str)}))
    masks = [split(values % 3, copies, fold, folds) for fold in range(folds)]
    assert (sum(masks) == 1).all()
    assert all(set(values[val]).isdisjoint(values[~val]) for val in masks)


def test_the_split_is_stratified_and_a_lone_example_trains():
    rows = [[index * 0.37, "rare" if index < 10 else "common"] for index in range(100)] + [[-1.5, "lone"]]
    facts, _, val = read(save(text_of(rows, ["x", "result"])))
    assert Counter(facts["target"]["labels"][label] for _, label in val) == {"common": 18, "rare": 2}


def test_a_table_with_few_combinations_trains_on_all_of_them():
    _, training, val = read(save(text_of([["abc"[n % 3], n % 3 == 0] for n in range(90)], ["x", "result"])))
    assert (len(training), len(val)) == (72, 18)
    assert all(x.sum() == 1 for x, _ in val)


def test_a_column_that_counts_up_is_kept_unless_it_is_named_like_a_row_number():
    rows = [[index + 1, 1990 + index, index * 0.37] for index in range(30)]
    assert list(read(save(text_of(rows, ["PassengerId", "year", "result"])))[0]["columns"]) == ["year"]


def test_statistics_come_from_training_rows_alone():
    facts, training, _ = read(save(CLEAN), "price")
    assert facts["columns"]["score"]["mean"] == pytest.approx(np.mean([ROWS[i][3] for i in training.places]))
    assert facts["target"]["std"] == pytest.approx(np.std([ROWS[i][4] for i in training.places]))


def test_it_says_how_it_read_each_column_and_what_it_left_out(capsys):
    rows = [[f"C{index}", 1, *row[:-1], row[-1] if index > 2 else ""] for index, row in enumerate(ROWS)]
    _, training, val = read(save(text_of(rows, ["who", "one", *HEADER])))
    said = capsys.readouterr().out
    for part in ("day: date", "city: 3 categories", "balance: number, 12 missing", "who: left out", "one: left out"):
        assert part in said
    assert "3 rows with no target" in said and len(training) + len(val) == 197


@pytest.mark.parametrize("labels", [["True", "False"], ["-1", "1"], ["0.0", "1.0"], ["01", "02"], ["None", "Mild"]])
def test_classes_keep_their_spelling(labels):
    facts = read(save(text_of([[n * 0.37, labels[n % 2]] for n in range(40)], ["x", "result"])))[0]
    assert sorted(facts["target"]["labels"]) == sorted(labels)


@pytest.mark.parametrize("target", ["result", "price"])
def test_preflight_is_quiet_on_clean_data_and_stops_a_leak(target, capsys):
    run(save(CLEAN), target, "preflight.only=true")
    assert "warning[" not in "".join(capsys.readouterr())
    leaky = text_of([[*row, row[HEADER.index(target)]] for row in ROWS], [*HEADER, "copy"])
    with pytest.raises(PreflightError) as caught:
        run(save(leaky), target)
    assert [(f.check, "copy" in f.where) for f in caught.value.report.findings] == [("target_leak", True)]


def test_classification_from_an_awkward_path_to_predictions(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(CLEAN, "données (1), v=2.csv")
    best = run("~/données (1), v=2.csv", "RESULT", "run_dir=run", "trainer.max_steps=100")["best"]
    assert evaluate("run") == pytest.approx(best) and best["val/accuracy"] > 0.85

    # Other order, case and decimal mark, an unseen and a missing value, no target, and text like a formula.
    text = "note;PRICE;score;balance;city;day\n=1+1;5600,5;2;;Oslo;2021-03-04\n@x;4400;-2,1;7;Zürich;2021-03-04\n"
    rows = predictions("run", text)
    assert [(row["prediction"], row["note"]) for row in rows] == [("Réussi", "'=1+1"), ("Échec", "'@x")]
    assert predictions("run", text.partition("@x")[0]) == rows[:1]
    with pytest.raises(UserError, match="'score'"):
        predictions("run", text.replace("score", "other"))
    save(text_of(ROWS[1:]), "données (1), v=2.csv")
    with pytest.raises(UserError, match="has changed"):
        evaluate("run")


def test_regression_answers_in_the_users_units_and_remembers_the_spelling():
    text = text_of(spell={float: european, datetime.date: lambda day: f"{day:%d/%m/%Y}"}, delimiter=";")
    run(save(text), "price", "run_dir=run", "trainer.max_steps=100", "preflight.enabled=false")
    guesses = torch.tensor([float(row["prediction"]) for row in predictions("run", CLEAN)])
    misses = (guesses - torch.tensor([row[4] for row in ROWS]))[read("data.csv", "price")[2].places]
    metrics = evaluate("run")
    assert metrics["val/mae"] == pytest.approx(float(misses.abs().mean()), rel=1e-3) and metrics["val/r2"] > 0.7
    unclear, clear = (
        predictions("run", f"day;city;balance;score;result\n{day};Zürich;{balance};1;Échec")[0]["prediction"]
        for day, balance in (("01/02/2021", "500.000"), ("2021-02-01", "500000"))
    )
    assert unclear == clear


def test_only_text_that_would_run_as_a_formula_is_escaped():
    assert to_csv([["=A1", "+cmd", "-2+3", "@x", "-1.5", "+3", -2, "a=b"]]) == "'=A1,'+cmd,'-2+3,'@x,-1.5,+3,-2,a=b\r\n"
