"""Worker processes: what preflight sees of them, how long they live, and how they end."""

import json
import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TOY, TRAIN, Noisy, Toy, python, run


class OwnGenerator(Noisy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.tensor(self.generator.normal(size=(6, 8))).float(), self.y[index]


@pytest.mark.parametrize(("kind", "expected"), [(OwnGenerator, ["workers_share_randomness"]), (Noisy, [])])
def test_preflight_checks_the_workers_that_will_train(monkeypatch, kind, expected):
    monkeypatch.setattr(Toy, "read", lambda _: (kind(203, 0, 0.1), Noisy(37, 1, 0.0)))
    run("trainer.workers=2", "preflight.only=true")
    findings = json.loads(Path("run/preflight.json").read_text())["findings"]
    assert [finding["check"] for finding in findings] == expected


class NotingWhoReads(Noisy):
    def __getitem__(self, index):
        if multiprocessing.parent_process():
            Path(f"reader-{os.getpid()}").touch()
        return super().__getitem__(index)


def test_validation_keeps_its_workers_and_the_run_leaves_none(monkeypatch):
    monkeypatch.setattr(Toy, "read", lambda _: (Noisy(203, 0, 0.1), NotingWhoReads(37, 1, 0.0)))
    run("trainer.workers=2", "trainer.batch_size=8", "trainer.validate_every=5", "preflight.enabled=false")
    assert len(list(Path().glob("reader-*"))) == 2
    assert not multiprocessing.active_children()


class Breaking(Noisy):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        if self.reads > 400:
            raise ValueError("a corrupt example")
        return super().__getitem__(index)


class BreaksInAWorker(Toy):
    def read(self):
        return Breaking(203, 0, 0.1), Noisy(37, 1, 0.0)


def test_a_data_set_that_raises_in_a_worker_ends_the_process():
    options = ["task._target_=test_workers.BreaksInAWorker", "trainer.workers=2", "trainer.validate_every=2"]
    assert "a corrupt example" in python(*TRAIN, *TOY, *options, "preflight.enabled=false", cwd=".", ok=False)
