"""Validation's metrics, the test split, and scoring another file."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import TOY, TRAIN, TWO, Noisy, Toy, python, run
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from curry_train.evaluate import evaluate
from curry_train.infra.run import read_rows
from curry_train.infra.task import Task, UserError
from curry_train.restore import restore


def points(count, seed):
    dice = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=dice)
    return TensorDataset(x, (x[:, 0] + 0.5 * torch.randn(count, generator=dice) > 0).long())


def classifier():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))


def margin(output):
    return output[:, 1] - output[:, 0]


class Points(Task):
    def __init__(self, fold=0, folds=5):
        pass

    def read(self):
        return points(300, 0), points(128, 1), points(90, 2)


class ScoresAsTotals(Points):
    def totals(self, output, target):
        return torch.stack([margin(output), target])

    def metrics(self, totals):
        return {"auroc": roc_auc_score(totals[1], totals[0])}


class Gathered(Points):
    def gathered_metrics(self, outputs, targets):
        return {"auroc": roc_auc_score(targets, margin(outputs))}


class WithTorchmetrics(Points):
    def metric_objects(self):
        import cpu_torchvision  # noqa: F401
        from torchmetrics.classification import MulticlassAUROC

        return {"auroc": MulticlassAUROC(2)}


def true_auroc(data, folder="run"):
    x, y = data.tensors
    return roc_auc_score(y, margin(restore(folder).model(x)).detach())


@pytest.mark.parametrize("task", ["ScoresAsTotals", "Gathered", "WithTorchmetrics"])
def test_auroc_is_that_of_the_whole_split(task):
    summary = run("trainer.monitor=val/auroc", task=f"test_metrics.{task}", model="test_metrics.classifier")
    assert summary["best"]["val/auroc"] == pytest.approx(true_auroc(points(128, 1)), abs=1e-5)
    assert summary["best"]["val/auroc"] == max(row.get("val/auroc", 0) for row in read_rows("run"))
    assert evaluate("run") == pytest.approx(summary["best"])


@pytest.mark.parametrize(("task", "strategy"), [("ScoresAsTotals", "fsdp"), ("WithTorchmetrics", "ddp")])
def test_two_processes_gather_the_same_auroc(task, strategy):
    targets = [f"task._target_=test_metrics.{task}", "model._target_=test_metrics.classifier"]
    options = ["trainer.max_steps=20", "trainer.batch_size=30", "trainer.ema=0.9", f"trainer.strategy={strategy}"]
    python(*TWO, *TRAIN, *TOY, *targets, *options, "run_dir=run", cwd=".")
    assert read_rows("run")[-1]["val/auroc"] == pytest.approx(true_auroc(points(128, 1)), abs=1e-5)
    tested = json.loads(Path("run/test.json").read_text())
    assert tested["test/auroc"] == pytest.approx(true_auroc(points(90, 2)), abs=1e-5)


def test_totals_that_are_means_are_refused(monkeypatch):
    monkeypatch.setattr(Toy, "totals", lambda _, output, target: output.abs().mean()[None])
    with pytest.raises(UserError, match="gives means"):
        run()


def test_a_metric_with_the_model_and_batch_in_hand_is_a_mean_over_examples(monkeypatch):
    def validation_step(task, model, batch):
        return Task.validation_step(task, model, batch) | {"exact_match": (batch[1][:, 0] == 1).float().mean()}

    monkeypatch.setattr(Toy, "validation_step", validation_step)
    best = run("trainer.batch_size=16", "trainer.monitor=val/exact_match")["best"]
    assert best["val/exact_match"] == pytest.approx(float((Noisy(37, 1, 0.0).y[:, 0] == 1).float().mean()))


@pytest.mark.parametrize("task", [Gathered, WithTorchmetrics])
def test_an_output_that_meets_no_loss_is_not_taken_for_class_scores(task, monkeypatch):
    monkeypatch.setattr(
        task, "validation_step", lambda _, model, batch: {"output": model(batch[0]), "target": batch[1]}
    )
    summary = run("trainer.monitor=val/auroc", task=f"test_metrics.{task.__name__}", model="test_metrics.classifier")
    assert list(summary["best"]) == ["val/auroc"]


def test_the_test_split_is_scored_once_with_the_best_weights(monkeypatch):
    sizes = []

    def gathered_metrics(_, outputs, targets):
        sizes.append(len(targets))
        return {"error": len(sizes)}  # so that the first validation is the best

    monkeypatch.setattr(Points, "gathered_metrics", gathered_metrics)
    options = ["trainer.monitor=val/error", "preflight.enabled=false"]
    summary = run(*options, task="test_metrics.Points", model="test_metrics.classifier")
    x, y = points(90, 2).tensors
    assert sizes == [128, 128, 90]
    assert summary["test"]["test/loss"] == pytest.approx(F.cross_entropy(restore("run").model(x), y).item())
    assert json.loads(Path("run/test.json").read_text()) == {"step": 20, **summary["test"]}
    assert "Test split, with the weights of step 20" in Path("run/report.html").read_text()


@dataclass
class FromFile(Task):
    path: str
    keeps_its_facts: bool = True

    def read(self):
        x, y = torch.load(self.path)
        if not self.keeps_its_facts:
            self.facts.pop("mean", None)
        x = x - self.facts.setdefault("mean", x.mean(0))
        return TensorDataset(x[20:], y[20:]), TensorDataset(x[:20], y[:20])


@pytest.mark.parametrize("keeps_its_facts", [True, False])
def test_evaluate_scores_every_example_of_another_file(keeps_its_facts):
    x, y = points(70, 1).tensors
    torch.save(points(200, 0).tensors, "a.pt")
    torch.save((x + 0.5, y), "b.pt")
    options = ["+task.path=a.pt", f"+task.keeps_its_facts={keeps_its_facts}"]
    run(*options, task="test_metrics.FromFile", model="test_metrics.classifier")
    if not keeps_its_facts:
        with pytest.raises(UserError, match=r"changed facts\['mean'\].*read_labelled"):
            evaluate("run", input="b.pt")
        return
    restored = restore("run")
    expected = F.cross_entropy(restored.model(x + 0.5 - restored.task.facts["mean"]), y).item()
    assert evaluate("run", input="b.pt")["test/loss"] == pytest.approx(expected)
