"""What a change to a task, a model or a config can break. Each test runs for every task in configs/task/."""

import math
from pathlib import Path

import pytest
import torch

from curry_train.cli import compose
from curry_train.evaluate import evaluate
from curry_train.infra.run import read_checkpoint, read_rows
from curry_train.infra.task import Task
from curry_train.predict import predict
from curry_train.restore import restore
from curry_train.train import train

STEPS = 40
SHORT_RUN = [
    f"trainer.max_steps={STEPS}",
    "trainer.max_epochs=null",
    f"trainer.checkpoint_every={STEPS // 2}",
    f"trainer.log_every={STEPS // 4}",
    "trainer.patience=null",
    "trainer.workers=0",
    "preflight.enabled=false",
    "wandb.mode=disabled",
]
INPUTS = Path(__file__).with_name("inputs")  # an input for predict: a file or folder with the task's name


@pytest.fixture(scope="module")
def short_runs():
    return {}


@pytest.fixture
def short_run(task, short_runs, tmp_path_factory):
    """The summary of a short run, which is trained once for each task."""
    if task not in short_runs:
        short_runs[task] = train(compose(task, f"run_dir={tmp_path_factory.mktemp('run')}", *SHORT_RUN))
    return short_runs[task]


def test_init_gives_finite_weights(task, make_setup):
    assert all(parameter.isfinite().all() for parameter in make_setup(task).model.parameters())


def test_preflight_passes(task, make_setup):
    report = make_setup(task).preflight()
    assert report.passed, str(report)
    assert not [result.reason for result in report.results if result.status == "crashed"]


def test_a_short_run_learns(short_run):
    first, *_, last = read_rows(short_run["folder"])
    assert all(math.isfinite(value) for value in last.values())
    if "train/loss" in first:  # with several phases, as in a GAN, no one loss has to fall
        assert last["train/loss"] < first["train/loss"]


def test_the_best_checkpoint_gives_the_metrics_that_chose_it(short_run):
    assert evaluate(short_run["folder"]) == pytest.approx(short_run["best"], rel=1e-4)


def test_a_resumed_run_ends_with_the_same_weights(task, short_run, tmp_path):
    """If this fails, something draws from a generator of its own, or keeps state that `state_dict` leaves out."""
    halfway = min(Path(short_run["folder"]).glob("checkpoints/step-*.pt"))
    train(compose(task, f"run_dir={tmp_path}", f"resume={halfway}", *SHORT_RUN))
    unbroken, resumed = (read_checkpoint(folder, "latest")["model"] for folder in (short_run["folder"], tmp_path))
    tolerance = 1e-2 if torch.accelerator.is_available() else 0  # a GPU's sums differ from run to run
    torch.testing.assert_close(resumed, unbroken, rtol=tolerance, atol=tolerance)


def test_predict_writes_the_same_output_each_time(task, short_run, tmp_path):
    name = task.removeprefix("task=")
    kind = type(restore(short_run["folder"]).task)
    if kind.predict is Task.predict and kind.predict_file is Task.predict_file:
        pytest.skip(f"{name} has no predict method")
    inputs = [path for path in INPUTS.glob("*") if path.stem == name]
    if not inputs:
        pytest.skip(f"add an input for predict as tests/inputs/{name}.SUFFIX")
    outputs = [tmp_path / "first.txt", tmp_path / "second.txt"]
    for output in outputs:
        predict(short_run["folder"], str(inputs[0]), str(output))
    assert outputs[0].read_text("utf-8").strip()
    assert outputs[0].read_bytes() == outputs[1].read_bytes()
