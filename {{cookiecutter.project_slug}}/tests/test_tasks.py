"""Every task's model and data pass preflight, learn, and come back from a checkpoint."""

import pytest

from curry_train.cli import compose
from curry_train.evaluate import evaluate
from curry_train.infra.run import read_rows
from curry_train.train import train


def test_preflight_passes(task, make_setup):
    report = make_setup(task).preflight()
    assert report.passed, report
    assert not [result.reason for result in report.results if result.status == "crashed"]


def test_a_short_run_learns_and_its_checkpoint_gives_the_same_metrics(task, tmp_path):
    short = ["trainer.max_steps=40", "trainer.log_every=10", "trainer.workers=0", "wandb.mode=disabled"]
    summary = train(compose(task, f"run_dir={tmp_path}", "preflight.enabled=false", *short))
    rows = read_rows(tmp_path)
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]
    assert evaluate(str(tmp_path)) == pytest.approx(summary["best"], rel=1e-4)
