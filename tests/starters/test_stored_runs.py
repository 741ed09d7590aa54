"""Runs that commit 5c2ba36 stored, each beside its data and that commit's predictions, still work."""

import shutil
from pathlib import Path

import pytest
import torch
from made_up_tables import read

from curry_train.cli import compose
from curry_train.evaluate import evaluate
from curry_train.infra.run import read_rows
from curry_train.predict import predict
from curry_train.train import train

STORED = Path(__file__).parents[1] / "format_1"
COMMANDS = {
    "digits": "model.width=8",
    "table": "task.path=visits.tsv task.target=score model.width=8",
    "images": "task.path=photos task.size=8 model.width=1 trainer.workers=0 trainer.batch_size=8",
    "text": "task.path=story.txt task.context=8 model.width=8 model.depth=1 model.heads=2",
}
INPUTS = {"digits": "new.csv", "table": "new.csv", "images": "photos", "text": "prompt.txt"}


def enter(name, monkeypatch):
    """Work in a copy of the run's folder, where the stored path finds the data."""
    monkeypatch.chdir(shutil.copytree(STORED / name, name))


def run(name, *overrides):
    train(compose(f"task={name}", *COMMANDS[name].split(), "wandb.mode=disabled", "run_dir=on", *overrides))


def cells(path):
    """The last digit of a prediction may depend on the processor."""
    for line in Path(path).read_text("utf-8").splitlines():
        for cell in line.split(","):
            try:
                yield float(cell)
            except ValueError:
                yield cell


@pytest.mark.parametrize("name", COMMANDS)
def test_it_evaluates_to_its_stored_metrics(name, monkeypatch):
    enter(name, monkeypatch)
    stored = {key: value for key, value in read_rows(Path())[-1].items() if key.startswith("val/")}
    assert evaluate(".") == pytest.approx(stored, rel=1e-4)


@pytest.mark.parametrize("name", COMMANDS)
def test_it_predicts_as_it_did(name, monkeypatch):
    enter(name, monkeypatch)
    [expected] = Path().glob("predicted.*")
    output = f"../again{expected.suffix}"
    predict(".", INPUTS[name], output)
    assert list(cells(output)) == pytest.approx(list(cells(expected)), abs=2e-4)


@pytest.mark.parametrize("name", COMMANDS)
def test_it_resumes(name, monkeypatch):
    enter(name, monkeypatch)
    run(name, "resume=.", "trainer.max_steps=40", "preflight.enabled=false")
    rows = read_rows(Path("on"))
    assert [row["step"] for row in rows] == [20, 40]
    assert evaluate("on", "latest")["val/loss"] == pytest.approx(rows[-1]["val/loss"], rel=1e-4)


def test_a_table_keeps_its_split_and_columns_where_a_new_run_would_choose_others(monkeypatch):
    enter("table", monkeypatch)
    new = read("visits.tsv", "score")[0]
    assert (new["split"]["by"], new["columns"]["seen"]["kind"]) == ("group", "date")
    assert new["columns"].keys().isdisjoint({"id", "patient"})

    run("table", "finetune=.", "trainer.max_steps=1", "preflight.enabled=false")
    old, tuned = (torch.load(f"{folder}/checkpoints/best.pt")["facts"] for folder in (".", "on"))
    assert tuned["split"]["by"] == "random"
    assert tuned["columns"] == old["columns"]
