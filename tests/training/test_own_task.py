"""A user's own task: what it may do, and the mistakes that must stop it before it trains."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Noisy, Toy, run, weights
from torch.utils.data import DataLoader, random_split

from curry_train.evaluate import evaluate
from curry_train.infra.core.errors import UserError
from curry_train.infra.run import read_rows
from curry_train.infra.task import Task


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


class RawTexts(Task):
    def read(self):
        words = [f"{'ab'[number % 2]}{number}" for number in range(250)]
        return words[:200], words[200:]

    def forward(self, model, batch):
        labels = torch.tensor([word[0] == "a" for word in batch]).long()
        return model(labels[:, None] + torch.randn(len(batch), 8)), labels


def test_a_batch_of_raw_texts_counts_its_examples(monkeypatch):
    options = ["trainer.accumulate=2", "preflight.enabled=false"]
    assert run(*options, task="test_own_task.RawTexts")["best"]["val/loss"] < 0.6
    monkeypatch.setattr(RawTexts, "collate", staticmethod(lambda words: [list(word) for word in words]))
    with pytest.raises(UserError, match="needs a `count`"):
        run(*options, "run_dir=other", task="test_own_task.RawTexts")


def test_one_logit_gets_an_accuracy_and_other_ignored_labels_are_left_out():
    logits = torch.tensor([[2.0], [-1.0], [3.0], [1.0]])
    totals = Task().totals(logits, torch.tensor([1, 0, 0, 255]))
    assert Task().metrics(totals)["accuracy"] == pytest.approx(2 / 3)


def test_a_part_with_no_labels_adds_nothing(monkeypatch):
    def masked_mean(_, output, target):
        losses = torch.nn.functional.cross_entropy(output.flatten(0, 1), target.flatten(), reduction="none")
        return {"each": losses.sum() / (target != -100).sum()}

    def read(_):
        data = Noisy(203, 0, 0.0)
        data.y[::2] = -100
        return data, Noisy(37, 1, 0.0)

    monkeypatch.setattr(Toy, "loss", masked_mean)
    monkeypatch.setattr(Toy, "read", read)
    for parts in (1, 16):
        options = ["trainer.batch_size=16", "init=default", "init.prior_bias=false", "preflight.enabled=false"]
        best = run(*options, f"trainer.accumulate={parts}", f"run_dir={parts}")["best"]
        assert best["val/each"] == best["val/loss"]
    torch.testing.assert_close(weights("1"), weights("16"), rtol=1e-3, atol=1e-4)
