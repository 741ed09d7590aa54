"""The commands on the device: every starter and recipe, resuming, and mixed precision."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import PROJECT, ROOT, Noisy, Toy, run, weights
from recipe_pages import NAMES, config_search, make_project, read_recipe
from torch.utils.data import TensorDataset

import curry_train.tasks
from curry_train.cli import compose
from curry_train.evaluate import evaluate
from curry_train.infra.run import read_rows
from curry_train.infra.runs import checkpoints
from curry_train.predict import predict
from curry_train.train import train

# Each starter's options and an input to predict on. The data is that of the stored runs.
STARTERS = {
    "digits": ("digits", "", "new.csv"),
    "table of numbers": ("table", "task.path=visits.tsv task.target=score model.width=16", "new.csv"),
    "table of classes": ("table", "model.width=16", str(PROJECT / "curry_train/tasks/table/table_sample.csv")),
    "images": ("images", "task.path=photos task.size=8 model.width=4 trainer.batch_size=8", "photos"),
    "text": ("text", "task.path=story.txt task.context=8 model.width=16 model.depth=1 model.heads=2", "prompt.txt"),
}
PRETRAINED = ("finetune", "lora")
SHORT = ["trainer.max_steps=6", "trainer.workers=0"]
ROUNDING = 0.05  # of a loss, after some steps under TF32 or half precision


def findings(folder):
    report = json.loads(Path(folder, "preflight.json").read_text())
    assert not [result for result in report["results"] if result["status"] == "crashed"]
    return [(finding["check"], finding["severity"]) for finding in report["findings"]]


def last_loss(folder):
    return read_rows(Path(folder))[-1]["val/loss"]


@pytest.mark.parametrize("name", STARTERS)
def test_a_starter_trains_evaluates_and_predicts(name, device, monkeypatch, capsys):
    task, options, input = STARTERS[name]
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_1" / task, task))
    options = [f"task={task}", *options.split(), *SHORT, "wandb.mode=disabled"]
    train(compose(*options, "run_dir=host", "trainer.device=cpu", "preflight.only=true"))
    train(compose(*options, "run_dir=run"))
    assert f" s on {device.type}" in capsys.readouterr().out
    assert findings("run") == findings("host")

    assert evaluate("run", "latest")["val/loss"] == pytest.approx(last_loss("run"), rel=1e-3)
    predict("run", input, "out.txt" if task == "text" else "out.csv")
    assert next(Path().glob("out.*")).read_text()


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_trains_with_no_finding(name, device, command, tmp_path, monkeypatch):
    if name in PRETRAINED:
        if not os.environ.get("THOROUGH"):
            pytest.skip("its model takes long on the simulated device")
        import cpu_torchvision  # noqa: F401

        if device.type == "sim":  # transformers picks kernels by the device's name, and does not know this one
            monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: None, raising=False)
    make_project(tmp_path)
    monkeypatch.setattr(curry_train.tasks, "__path__", [str(tmp_path / "curry_train/tasks")])
    options = [option for option in read_recipe(name).options if not option.startswith("trainer.max_steps")]
    output = command(*options, *SHORT, config_search(tmp_path), "run_dir=run", "wandb.mode=disabled")
    assert f" s on {device.type}" in output
    assert findings("run") == []


def test_a_run_resumes_on_the_device_and_on_the_host(device):
    options = ["trainer.ema=0.9", "model.norm=true", "trainer.accumulate=2", "trainer.max_steps=20"]
    run(*options, "run_dir=whole", "wandb.mode=offline")
    resume = [f"resume={checkpoints.step_path(Path('whole'), 10)}", "preflight.enabled=false"]
    run(*options, *resume, "run_dir=device")
    run(*options, *resume, "run_dir=host", "trainer.device=cpu")
    for folder in ("device", "host"):
        torch.testing.assert_close(weights(Path(folder)), weights(Path("whole")), rtol=0, atol=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision, device, flavour):
    if (device.type, flavour, precision) == ("sim", "mps", "fp16"):
        pytest.skip("GradScaler does without float64 only on a device that is named mps")
    run("trainer.max_steps=20", f"trainer.precision={precision}", "run_dir=half")
    run("trainer.max_steps=20", "run_dir=full", "preflight.enabled=false")
    assert findings("half") == []
    assert last_loss("half") != last_loss("full")
    assert last_loss("half") == pytest.approx(last_loss("full"), rel=ROUNDING)


class Resident(Toy):
    device = None

    def read(self):
        splits = Noisy(203, 0, 0), Noisy(37, 1, 0)
        return tuple(TensorDataset(split.x.to(self.device), split.y.to(self.device)) for split in splits)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_set_held_on_the_device_trains(workers, device, monkeypatch):
    options = ["trainer.max_steps=10", f"trainer.workers={workers}"]
    run(*options, "run_dir=host", "preflight.enabled=false", task=f"{__name__}.Resident")
    monkeypatch.setattr(Resident, "device", device)
    run(*options, "run_dir=device", task=f"{__name__}.Resident")
    assert findings("device") == []
    assert last_loss("device") == pytest.approx(last_loss("host"), rel=1e-3)
