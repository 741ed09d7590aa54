"""What differs on Windows and macOS, brought about here: encodings, open files and spawned workers."""

import io
import multiprocessing
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import Noisy, Toy, assert_same_run, run
from torch.utils.data import IterableDataset

from curry_train import train
from curry_train.infra.runs.folder import LOCK


def test_a_cp1252_stream_takes_any_name(monkeypatch):
    rows = [f"{number % 17},{number * 7 % 13},{'żółć' if number % 17 > 8 else 'łąka'}" for number in range(200)]
    Path("people.csv").write_text("\n".join(["wiek,długość,płeć", *rows]), "utf-8")
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    options = ["task=table", "task.path=people.csv", "task.target=płeć", "run_dir=płeć", "trainer.max_steps=2"]
    monkeypatch.setattr(sys, "argv", ["train", *options, "wandb.mode=disabled"])
    monkeypatch.setattr(sys, "stdout", stream)
    train.main()
    assert rb"run folder: p\u0142e\u0107" in stream.buffer.getvalue()


def test_an_empty_run_folder_is_unlocked_before_it_is_deleted(command, monkeypatch):
    remove = shutil.rmtree

    def remove_unless_locked(folder):
        FileLock(folder / LOCK).acquire(timeout=0).lock.release()
        remove(folder)

    monkeypatch.setattr(shutil, "rmtree", remove_unless_locked)
    command("task=table", "task.path=absent.csv", "task.target=y", ok=False)
    assert not list(Path("runs").iterdir())


class Flowing(IterableDataset):
    def __iter__(self):
        examples = Noisy(203, 0, 0.1)
        return (examples[index] for index in range(len(examples)))


class Streamed(Toy):
    def read(self):
        return Flowing(), Noisy(37, 1, 0.0)


@pytest.fixture
def spawning():
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize("task", ["helpers.Toy", "test_other_systems.Streamed"])
def test_spawned_workers_train_as_forked_ones_do(task, request):
    options = ["trainer.workers=1", "trainer.max_steps=4", "trainer.batch_size=16", "init=default"]
    options += ["init.prior_bias=false", "preflight.enabled=false"]
    run(*options, "run_dir=forked", task=task)
    request.getfixturevalue("spawning")
    run(*options, "run_dir=spawned", task=task)
    assert_same_run(Path("forked"), Path("spawned"))
    assert not multiprocessing.active_children()
