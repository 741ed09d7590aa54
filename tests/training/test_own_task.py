"""A user's own task: what it may do, and the mistakes that must stop it before it trains."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Noisy, Toy, run
from torch.utils.data import DataLoader, random_split

from curry_train.evaluate import evaluate
from curry_train.infra.core.errors import UserError
from curry_train.infra.run import read_rows


def test_a_random_split_and_a_model_that_samples_evaluate_as_they_validated(monkeypatch):
    monkeypatch.setattr(Toy, "read", lambda _: random_split(Noisy(200, 0, 0.0), [150, 50]))
    monkeypatch.setattr(Toy, "forward", lambda _, model, b: (model(b[0] + 0.1 * torch.randn_like(b[0])), b[1]))
    assert run()["best"] == evaluate("run")


def test_an_unusual_metric_needs_its_direction(monkeypatch):
    monkeypatch.setattr(Toy, "metrics", lambda _, totals: {"misses": totals[2].sum() - totals[0].sum()})
    with pytest.raises(UserError, match="trainer.goal"):
        run("trainer.monitor=val/misses")
    best = run("trainer.monitor=val/misses", "trainer.goal=min")["best"]["val/misses"]
    misses = [row["val/misses"] for row in read_rows(Path("run")) if "val/misses" in row]
    assert best == min(misses) < max(misses)


def test_a_fault_in_the_last_validation_batch_shows_before_training(monkeypatch):
    monkeypatch.setattr(Toy, "totals", lambda _, output, target: output.sum(0)[0] + 0 * output[15, 0])
    with pytest.raises(IndexError):
        run("trainer.batch_size=16", "trainer.log_every=1")
    assert not read_rows(Path("run"))


def with_numpy_facts(task):
    task.facts["mean"] = np.float32(0)
    return Noisy(50, 0, 0.0), Noisy(20, 1, 0.0)


@pytest.mark.parametrize(
    ("read", "named"),
    [
        (with_numpy_facts, r"facts\['mean'\]"),
        (lambda _: None, "two data sets"),
        (lambda _: Noisy(50, 0, 0.0), "two data sets"),
        (lambda _: [DataLoader(Noisy(50, 0, 0.0))] * 2, "not loaders"),
    ],
)
def test_a_mistake_in_read_is_named(monkeypatch, read, named):
    monkeypatch.setattr(Toy, "read", read)
    with pytest.raises(UserError, match=named):
        run()


def test_a_missing_import_or_argument_of_the_model_is_named(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("mine").mkdir()
    Path("mine/model.py").write_text("import pandsa")
    with pytest.raises(UserError, match="No module named 'pandsa'"):
        run("model._target_=mine.model.Net")
    with pytest.raises(UserError, match="model is missing a required argument: 'in_features'"):
        run("model._target_=torch.nn.Linear")
