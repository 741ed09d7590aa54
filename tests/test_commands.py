"""train, evaluate, predict and compare, as a user calls them."""

import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import TRAIN, assert_same_run, python
from hypothesis import given
from hypothesis import strategies as st

from curry_train import compare, train
from curry_train.cli import compose, launch
from curry_train.evaluate import evaluate
from curry_train.infra import checkpoint
from curry_train.infra.findings import Report, error
from curry_train.infra.html import write_report
from curry_train.infra.run import read_rows
from curry_train.predict import predict

QUICK = ["trainer.max_steps=30", "wandb.mode=disabled"]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, ok=True, main=train.main):
        monkeypatch.setattr(sys, "argv", ["train", *arguments])
        code = 0
        try:
            main()
        except SystemExit as stop:
            code = stop.code
        output = "".join(capsys.readouterr())
        assert (code == 0) == ok and "Traceback" not in output, output
        return output

    return run


def test_the_default_run_reaches_97_percent_and_tells_wandb_offline(tmp_path):
    assert "preflight passed" in python(*TRAIN, "run_dir=run", cwd=tmp_path)
    last = read_rows(Path("run"))[-1]
    assert last["step"] == 2000 and last["val/accuracy"] >= 0.97
    [log] = Path("run").glob("wandb/offline-run-*/*.wandb")
    sent = log.read_bytes()
    for text in (
        "max_steps",
        "val/accuracy",
        "preflight/passed",
        "gradients/head.weight",
        "dead_units/",
        "update_ratio/",
    ):
        assert text.encode() in sent
    page = Path("run/report.html").read_text()
    assert all(text in page for text in ("val/accuracy", "activation spread", "overfitting", "data:image/png"))
    assert "http" not in page and "<script" not in page


def test_a_planted_bad_init_stops_with_no_optimizer_step(command, monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda *_: pytest.fail("a step was taken"))
    output = command("init=normal", "init.std=1", "init.prior_bias=false", "run_dir=run", *QUICK, ok=False)
    assert "error[init_loss]" in output and "\033" not in output
    assert not json.loads(Path("run/preflight.json").read_text())["passed"]
    assert "Preflight failed" in Path("run/report.html").read_text()
    assert not read_rows(Path("run")) and not Path("run/checkpoints").exists()


def test_preflight_only_stops_after_the_report(command):
    assert "preflight passed" in command("preflight.only=true", "run_dir=run", *QUICK)
    assert not read_rows(Path("run"))


def test_the_seed_alone_decides_the_bits(command):
    command("run_dir=a", *QUICK)
    command("run_dir=b", "preflight.enabled=false", *QUICK)
    command("run_dir=c", "seed=1", *QUICK)
    assert_same_run(Path("a"), Path("b"))
    assert read_rows(Path("a")) != read_rows(Path("c"))


@pytest.mark.parametrize(
    "name", ["xavier", "xavier_normal", "kaiming", "kaiming_uniform", "orthogonal", "lecun", "lsuv", "default"]
)
def test_each_strategy_passes_preflight_from_config(command, name):
    assert "errors 0, warnings 0" in command(f"init={name}", "preflight.only=true", *QUICK)


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("trainer.max_step=5", "max_step"),
        ("trainer.max_steps=many", "trainer.max_steps must be int"),
        ("trainer.batch_size=0", "trainer.batch_size"),
        ("trainer.precision=fp8", "trainer.precision"),
        ("trainer.monitor=val/acuracy", "val/acuracy"),
        ("trainer.monitor=val/f1", "did you mean 'val/macro_f1'"),
        ("init.gain=2", "gain"),
        ("model.widht=5", "did you mean 'model.width'"),
        ("model._target_=nowhere.Net", "nowhere.Net"),
        ("optimizer.lr=fast", "optimizer.lr"),
        ("init=xavir", "did you mean 'xavier'"),
        ("preflight.ignore=[initloss]", "did you mean 'init_loss'"),
        ("wandb.mode=on", "wandb.mode"),
        ("task=tabel", "tabel"),
        ("resume=nowhere", "nowhere"),
    ],
)
def test_a_mistyped_key_or_value_is_named(command, argument, named):
    assert named in command(*QUICK, argument, ok=False)


@given(
    st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1)
    | st.sampled_from(["${oc.env:HOME}", "a\\${b}\\", "12"])
)
def test_users_text_stays_text_in_the_config(text):
    text = f"x{text}"
    assert compose("task=table", f"task.target={text}")["task"]["target"] == text


def test_names_are_escaped_in_the_report(tmp_path):
    report = Report([error("<script>alert(1)</script>", "<b>")], measurements={"data": []})
    write_report(tmp_path, {"report": report.as_dict()}, [{"step": 1, "<i>": 1.0}])
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<i>" not in page


def test_early_stopping_keeps_the_best_and_the_latest(command):
    command("task=table", "trainer.validate_every=10", "trainer.patience=3", "wandb.mode=disabled", "run_dir=run")
    losses = {row["step"]: row["val/loss"] for row in read_rows(Path("run")) if "val/loss" in row}
    best = min(losses, key=losses.get)
    assert checkpoint.read("run", "latest")["step"] == max(losses) == best + 30
    assert evaluate("run")["val/loss"] == pytest.approx(losses[best])


def test_fine_tuning_starts_from_an_earlier_run(command):
    command("run_dir=first", *QUICK, "trainer.max_steps=200")
    assert "warnings 0" in command("run_dir=second", "finetune=first", *QUICK, "trainer.max_steps=1")
    assert evaluate("second")["val/accuracy"] > 0.9
    assert "prior bias" in command("finetune=first", "fresh=[head]", *QUICK)


def test_a_sweep_ranks_its_jobs_and_averages_folds(command):
    output = command("-m", "optimizer.lr=1e-5,3e-3,0", "task.fold=0,1", *QUICK, ok=False)
    [sweep] = Path("runs").iterdir()
    ranking = (sweep / "summary.txt").read_text().splitlines()
    assert ranking[1].startswith("1. optimizer.lr=0.003: val/loss") and "±" in ranking[1] and ranking[1] in output
    assert ranking[3].startswith("failed: job 4") and len(list(sweep.glob("*/metrics.jsonl"))) == 4


def test_compare_tells_zeros_from_kaiming(command):
    arguments = ["strategies=[zeros,kaiming]", "seeds=2", "run_dir=out", *QUICK]
    lines = command(*arguments, main=lambda: launch(compare.compare, "compare")).splitlines()
    assert "never" in lines[1] and "never" not in lines[2]
    assert Path("out/compare.html").read_text().count("<polyline") == 2


def test_a_format_1_run_still_opens():
    run = Path(__file__).with_name("format_1")
    assert evaluate(str(run))["val/loss"] == pytest.approx(read_rows(run)[-1]["val/loss"], rel=1e-4)
    Path("zeros.csv").write_text(",".join("0" * 64))
    predict(str(run), "zeros.csv", "out.csv")
    assert Path("out.csv").read_text().startswith("prediction,confidence\n")
    train.train(compose(f"resume={run}", "run_dir=on", "model.width=8", "trainer.max_steps=40", "wandb.mode=disabled"))
    assert [row["step"] for row in read_rows(Path("on"))] == [20, 40]
