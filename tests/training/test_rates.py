"""Rates by layer, unfreezing, schedulers, epochs and clipping."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Toy, assert_resumes_exactly, assert_same_run, run, weights
from torch import nn
from torch.utils.data import TensorDataset

from curry_train.infra.run import read_checkpoint, read_rows
from curry_train.infra.runs.checkpoints import step_path
from curry_train.infra.task import Task, UserError
from curry_train.infra.training.updates import Updater
from curry_train.restore import restore

TORCH = "torch.optim.lr_scheduler"
SCHEDULERS = {
    "OneCycleLR": [],
    "CosineAnnealingLR": [],
    "LinearLR": [],
    "PolynomialLR": [],
    "ExponentialLR": ["scheduler.gamma=0.9"],
    "MultiStepLR": ["scheduler.milestones=[2,5]", "scheduler.interval=epoch"],
    "CyclicLR": ["scheduler.base_lr=1e-4", "scheduler.step_size_up=7"],
    "CosineAnnealingWarmRestarts": ["scheduler.T_0=13"],
    "LambdaLR": ["scheduler.lr_lambda=test_rates.inverse"],
    "SequentialLR": [
        f"scheduler.schedulers=[{{_target_: {TORCH}.LinearLR}}, {{_target_: {TORCH}.CosineAnnealingLR}}]",
        "scheduler.milestones=[15]",
    ],
}


def inverse(step):
    return 1 / (step + 1)


def rates(folder="run"):
    return [row["lr"] for row in read_rows(folder)]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_of_torchs_schedulers_moves_the_rate_and_resumes(name):
    assert_resumes_exactly(f"scheduler._target_={TORCH}.{name}", *SCHEDULERS[name], "preflight.enabled=false")
    assert len(set(rates("whole"))) > 1


def test_a_scheduler_is_given_the_runs_length_and_keeps_it():
    cosine = f"scheduler._target_={TORCH}.CosineAnnealingLR"
    run(cosine)
    assert rates()[1::2] == pytest.approx([1e-3, 0], abs=1e-9)
    with pytest.raises(UserError, match="laid out for 40 steps"):
        run(cosine, "resume=latest", "trainer.max_steps=50")
    nested = [f"scheduler._target_={TORCH}.SequentialLR", *SCHEDULERS["SequentialLR"], "run_dir=nested"]
    run(*nested)
    with pytest.raises(UserError, match="laid out for 25 steps"):
        run(*nested, "resume=latest", "trainer.max_steps=50")


def test_a_plateau_is_judged_by_the_monitored_metric_in_its_direction(monkeypatch):
    accuracies = iter([0.1, 0.2, 0.2, 0.3])
    monkeypatch.setattr(Toy, "metrics", lambda *_: {"accuracy": next(accuracies)})
    plateau = [f"scheduler._target_={TORCH}.ReduceLROnPlateau", "scheduler.patience=0", "trainer.monitor=val/accuracy"]
    run(*plateau, "trainer.validate_every=10", "preflight.enabled=false")
    assert rates() == pytest.approx([2e-3, 2e-3, 2e-4, 2e-4])


def test_counting_in_epochs():
    run("trainer.max_epochs=3", "trainer.validate_every=epoch", "trainer.log_every=epoch", "trainer.batch_size=50")
    assert [row["step"] for row in read_rows("run")] == [5, 9, 13]  # 203 examples


@pytest.mark.parametrize("match", ["head", "'4'"])
def test_groups_set_rates_and_decay_by_role_or_name(match):
    run(f"optimizer.groups=[{{match: {match}, lr: 1e-2}}, {{match: Linear, weight_decay: 0.5}}]", "model.norm=true")
    groups = read_checkpoint("run")["optimizer"]["param_groups"]
    found = [(group["initial_lr"], group["weight_decay"], len(group["params"])) for group in groups]
    assert found == [(2e-3, 0, 2), (1e-2, 0.01, 1), (1e-2, 0, 1), (2e-3, 0.5, 2), (2e-3, 0.5, 2)]


def test_layers_join_in_stages():
    assert_resumes_exactly("trainer.unfreeze=[{match: '0', step: 30}, {match: '1', epoch: 6.3}]")
    states = [read_checkpoint(step_path(Path("whole"), step))["model"] for step in (10, 20, 30, 40)]
    for name, expected in {"0.0.weight": [0, 0, 1], "1.0.weight": [0, 1, 1], "4.weight": [1, 1, 1]}.items():
        assert [not old[name].equal(new[name]) for old, new in zip(states, states[1:])] == expected


def partly_frozen():
    return nn.Sequential(nn.Linear(8, 16).requires_grad_(False), nn.Tanh(), nn.Linear(16, 3))


def test_a_layer_thawed_behind_the_optimizers_back_is_named(monkeypatch):
    run("trainer.unfreeze=[{match: '0', step: 35}]", "run_dir=asked", model="test_rates.partly_frozen")
    assert not weights("asked")["0.weight"].equal(read_checkpoint(step_path(Path("asked"), 30))["model"]["0.weight"])
    monkeypatch.setattr(Toy, "after_step", lambda _, model, step: model.requires_grad_(True))
    with pytest.raises(UserError, match="use trainer.unfreeze"):
        run(model="test_rates.partly_frozen")


class MostlyZeros(Task):
    def read(self):
        x = torch.randn(22_000, 4)
        y = 1000.0 * (torch.rand(22_000, 1) < 0.01)
        self.facts["mean"] = float(y[:20_000].mean())
        return TensorDataset(x[:20_000], y[:20_000] / 100), TensorDataset(x[20_000:], y[20_000:] / 100)

    def loss(self, output, target):
        return F.mse_loss(output, target)


def small_regressor():
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))


def test_the_default_clip_does_not_bias_a_target_that_is_mostly_zero():
    def mean_prediction(*overrides):
        long = [f"trainer.{key}=1000" for key in ("max_steps", "validate_every", "checkpoint_every")]
        summary = run(*long, *overrides, task="test_rates.MostlyZeros", model="test_rates.small_regressor")
        restored = restore(summary["folder"])
        return 100 * restored.model(torch.randn(2000, 4)).mean().item() / restored.task.facts["mean"]

    unclipped = mean_prediction("trainer.clip=null", "run_dir=none")
    assert mean_prediction() == pytest.approx(unclipped, rel=0.02)
    assert mean_prediction("trainer.clip=1.0", "run_dir=fixed") < 0.85 * unclipped


def test_the_default_clip_catches_an_explosion():
    weight = nn.Parameter(torch.zeros(1))
    updater = Updater(torch.optim.SGD([weight], lr=1), "auto", torch.device("cpu"), sharded=False)
    for gradient in (2.0, 15.0, 1e9):
        weight.grad = torch.tensor([gradient])
        updater.apply(None)
    assert -weight.item() == pytest.approx(2 + 15 + 150)


def test_calling_the_adamw_kernel_directly_gives_the_optimizers_own_bits(monkeypatch):
    varied = ["optimizer.groups=[{match: head, lr: 1e-2, eps: 1e-4}]", "trainer.unfreeze=[{match: '0', step: 7}]"]
    varied += [f"scheduler._target_={TORCH}.OneCycleLR", "preflight.enabled=false"]  # it moves the betas too
    run(*varied, "run_dir=direct")
    monkeypatch.setattr("curry_train.infra.training.updates.can_step_directly", lambda _: False)
    run(*varied, "run_dir=own")
    assert_same_run(Path("direct"), Path("own"))
