"""Checkpoints leave out the frozen weights that the model's constructor loads, and no others."""

from pathlib import Path

import pytest
import torch
from helpers import Noisy, Toy, assert_resumes_exactly, run, weights
from torch import nn

from curry_train.evaluate import evaluate
from curry_train.infra.task import UserError

PROBED = {"model": "test_base_weights.probed"}


def probed():
    base = nn.Linear(8, 64)
    base.load_state_dict(torch.load("base.pt"))
    random_features = nn.Linear(64, 16)
    return nn.Sequential(base.requires_grad_(False), nn.Tanh(), random_features.requires_grad_(False), nn.Linear(16, 3))


def train_a_base(seed):
    torch.manual_seed(seed)
    base = nn.Linear(8, 64)
    model = nn.Sequential(base, nn.Tanh(), nn.Linear(64, 3))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    data = Noisy(200, 0, 0.0)
    for _ in range(100):
        optimizer.zero_grad()
        Toy().step(model, (data.x, data.y)).backward()
        optimizer.step()
    torch.save(base.state_dict(), "base.pt")


@pytest.fixture(autouse=True)
def a_base_model(in_a_scratch_folder):
    train_a_base(0)


def test_a_run_without_its_base_resumes_evaluates_and_fine_tunes():
    best = assert_resumes_exactly(**PROBED)["best"]
    assert sorted(weights("whole")) == ["2.bias", "2.weight", "3.bias", "3.weight"]
    assert evaluate("whole") == best
    tuned = run("finetune=whole", "trainer.max_steps=1", "optimizer.lr=1e-9", "preflight.enabled=false", **PROBED)
    assert tuned["best"] == pytest.approx(best)


def test_another_base_is_refused():
    run(**PROBED)
    best = run("trainer.save_frozen=true", "run_dir=complete", **PROBED)["best"]
    train_a_base(1)
    assert evaluate("complete") == best
    with pytest.raises(UserError, match="other pretrained weights.*0.weight"):
        evaluate("run")


def test_a_frozen_weight_that_has_moved_is_saved(monkeypatch):
    monkeypatch.setattr(Toy, "after_step", lambda _, model, step: model[0].weight.data.mul_(0.99))
    assert run(**PROBED)["best"] == evaluate("run")
    assert "0.weight" in weights(Path("run")) and "0.bias" not in weights(Path("run"))
