"""Named losses, logging, callbacks, phases and the moving average."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Toy, ToyNet, assert_resumes_exactly, run, weights
from PIL import Image
from torch import nn

from curry_train.evaluate import evaluate
from curry_train.infra.findings import PreflightError
from curry_train.infra.init import load_weights
from curry_train.infra.run import read_checkpoint, read_rows
from curry_train.infra.runs.checkpoints import step_path
from curry_train.infra.task import Callback, Phase, UserError
from curry_train.restore import restore


class Penalized(Toy):
    def step(self, model, batch):
        output, target = self.forward(model, batch)
        self.log("largest_score", output.max())
        return {"fit": self.loss(output, target), "penalty": 0.01 * output.square().mean()}

    def after_validation(self, model, step, metrics):
        self.log("seen_loss", metrics["val/loss"])
        self.log("samples/grid", torch.rand(10, 1, 5, 5))
        self.log("../photo", np.zeros((4, 6, 3), np.uint8))
        self.log("story", f"<b>step {step}</b>")
        self.log("answers", [{"asked": "=1+1", "score": torch.tensor(0.5)}, {"asked": "b"}])


def test_named_losses_are_summed_and_all_logged():
    run("trainer.accumulate=2", task="test_hooks.Penalized")
    for row in read_rows("run"):
        assert row["train/loss"] == pytest.approx(row["train/fit"] + row["train/penalty"])
        assert row["largest_score"] > 0
        assert row.get("seen_loss") == row.get("val/loss")


def test_a_loss_named_loss_is_the_one_trained(monkeypatch):
    run("run_dir=plain")
    step = Toy.step
    monkeypatch.setattr(Toy, "step", lambda *given: {"loss": (loss := step(*given)), "twice": 2 * loss})
    run("run_dir=named")
    torch.testing.assert_close(weights("plain"), weights("named"), rtol=0, atol=0)


def test_images_texts_and_tables_reach_the_report_and_wandb():
    run("wandb.mode=offline", task="test_hooks.Penalized")
    entries = {entry["name"]: entry for entry in read_rows("run", "media.jsonl")}
    assert Image.open(Path("run", entries["samples/grid"]["image"])).size == (8 * 7, 2 * 7)
    assert Image.open(Path("run", entries["../photo"]["image"])).size == (6, 4)
    assert entries["../photo"]["image"].startswith("media/step-000000040-")  # so that a folder of samples is in order
    assert entries["answers"]["table"] == [["asked", "score"], ["=1+1", 0.5], ["b", None]]
    page = Path("run/report.html").read_text()
    assert "&lt;b&gt;step 40&lt;/b&gt;" in page and "<td>=1+1" in page and page.count('class="logged"') == 2
    [files] = Path("run").glob("wandb/offline-run-*/files")
    assert list(files.rglob("*.png")) and list(files.rglob("*.table.json"))


class Counter(Callback):
    """It shrinks the head by a factor that depends on its own state, so a lost state shows in the weights."""

    def __init__(self, by: float = 1.0):
        self.by = by
        self.steps = []
        self.validations = np.zeros(1)

    def after_step(self, model, step):
        self.steps.append(step)
        model[-1].weight.mul_(1 - self.by * 1e-4 * (len(self.steps) + self.validations.sum()))

    def after_validation(self, model, step, metrics):
        assert not model.training and self.max_steps == 40
        self.validations += 1

    def state_dict(self):
        return {"steps": self.steps, "validations": self.validations}


class Warming(Toy):
    weight = 0.0

    def step(self, model, batch):
        return (1 + self.weight) * super().step(model, batch)

    def after_step(self, model, step):
        self.weight += 0.01

    def state_dict(self):
        return {"weight": self.weight}


def test_hooks_run_once_a_step_and_their_state_resumes():
    callback = ["callbacks.counter._target_=test_hooks.Counter", "callbacks.counter.by=2"]
    assert_resumes_exactly(*callback, "trainer.accumulate=4", step=30, task="test_hooks.Warming")
    [hooks] = read_checkpoint("resumed", "latest")["hooks"]
    assert hooks["callbacks"]["counter"]["steps"] == list(range(1, 41))
    assert hooks["callbacks"]["counter"]["validations"] == 2
    assert restore("resumed", "latest").task.weight == pytest.approx(0.4)


def test_state_that_cannot_be_saved_stops_the_run_before_it_trains(monkeypatch):
    monkeypatch.setattr(Toy, "state_dict", lambda _: {"where": [Path()]})
    with pytest.raises(UserError, match=r"the state of the task\['where'\]\[0\] is a PosixPath"):
        run()
    assert not read_rows("run")


def test_the_average_is_what_validates_and_predicts():
    every_step = ["trainer.checkpoint_every=1", "trainer.max_steps=20", "trainer.ema=0.6", "model.norm=true"]
    summary = assert_resumes_exactly(*every_step)
    before, after = (read_checkpoint(step_path(Path("whole"), step)) for step in (19, 20))
    for name, average in after["average"].items():
        torch.testing.assert_close(average, 0.6 * before["average"][name] + 0.4 * after["model"][name])
    assert restore("whole").model[-1].weight.equal(after["average"]["4.weight"])
    for source in ("whole", "whole/checkpoints/best.pt"):
        teacher = ToyNet(norm=True)
        load_weights(teacher, source)
        assert teacher[-1].weight.equal(after["average"]["4.weight"])
    assert evaluate("whole") == summary["best"]
    assert run(*every_step, "trainer.ema=null")["best"] != summary["best"]
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)  # it only watches


class Rivals(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8))
        self.judge = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))


class Contest(Toy):
    def phases(self, model):
        return [Phase("judge", self.judge, model.judge), Phase("maker", self.make, model.maker, every=2)]

    def fakes(self, model, batch):
        return model.maker(torch.randn(len(batch[0]), 4))

    def judge(self, model, batch):
        real = F.softplus(-model.judge(batch[0][:, 0])).mean()
        return {"real": real, "fake": F.softplus(model.judge(self.fakes(model, batch).detach())).mean()}

    def make(self, model, batch):
        return F.softplus(-model.judge(self.fakes(model, batch))).mean()

    def validation_step(self, model, batch):
        return {"loss": (self.fakes(model, batch).std() - 1).abs()}


CONTEST = {"task": "test_hooks.Contest", "model": "test_hooks.Rivals"}
OWN_SCHEDULE = ["phases.maker.optimizer.lr=1e-3", "phases.maker.scheduler._target_=torch.optim.lr_scheduler.StepLR"]
OWN_SCHEDULE += ["phases.maker.scheduler.step_size=15"]


def test_phases_take_turns_with_their_own_optimizers_and_schedules():
    assert_resumes_exactly(*OWN_SCHEDULE, **CONTEST)
    assert json.loads(Path("whole/preflight.json").read_text())["findings"] == []
    state = read_checkpoint("whole", "latest")
    assert state["optimizer"]["state"][0]["step"] == 40
    assert state["later_phases"][0]["optimizer"]["state"][0]["step"] == 20
    rows = read_rows("whole")
    assert [row["lr/maker"] for row in rows] == pytest.approx([1e-3, 1e-4, 1e-5, 1e-5])
    assert rows[0]["lr/judge"] > 1e-3 and {"train/judge/real", "train/maker/loss"} <= rows[0].keys()


def test_preflight_names_the_phase_that_cannot_learn(monkeypatch):
    fakes = Contest.fakes
    monkeypatch.setattr(Contest, "fakes", lambda *given: fakes(*given).detach())
    with pytest.raises(PreflightError, match="maker"):
        run(**CONTEST)
