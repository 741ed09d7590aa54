"""Running the project as a user does, and a small task that has everything that can break a resume."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset

from curry_train.cli import compose
from curry_train.infra.run import read_rows
from curry_train.infra.runs import checkpoints, shards
from curry_train.infra.task import Task
from curry_train.train import train

ROOT = Path(__file__).parents[1]
PROJECT = ROOT / "{{cookiecutter.project_slug}}"
TRAIN = ["-m", "curry_train.train"]
TORCHRUN = ["-m", "torch.distributed.run"]
TWO = [*TORCHRUN, "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TOY = ["task._target_=helpers.Toy", "model._target_=helpers.ToyNet", "wandb.mode=disabled"]


def environment(**extra):
    paths = os.pathsep.join(map(str, (PROJECT, ROOT / "tests", ROOT / "tests/casebook", ROOT / "tests/training")))
    return os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | extra


def start(*arguments, cwd, **extra):
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=environment(**extra), start_new_session=True, **options)


def finish(process, ok=True):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert (process.returncode == 0) == ok, output
    return output


def python(*arguments, cwd, ok=True, **extra):
    return finish(start(*arguments, cwd=cwd, **extra), ok)


def run(*overrides, task="helpers.Toy", model="helpers.ToyNet"):
    """A short run in this process, into run/ unless the overrides say otherwise."""
    targets = [f"task._target_={task}", f"model._target_={model}", "~task.fold", "~task.folds"]
    short = ["trainer.max_steps=40", "trainer.log_every=10", "trainer.validate_every=20", "trainer.checkpoint_every=10"]
    return train(compose(*targets, *short, "wandb.mode=disabled", "run_dir=run", *overrides))


def assert_resumes_exactly(*overrides, step=10, **targets):
    """Train whole/, then again from its checkpoint of `step`, into resumed/."""
    common = [*overrides, "trainer.keep_checkpoints=99"]
    summary = run(*common, "run_dir=whole", **targets)
    checkpoint = checkpoints.step_path(Path("whole"), step)
    run(*common, f"resume={checkpoint}", "run_dir=resumed", "preflight.enabled=false", **targets)
    assert_same_run(Path("whole"), Path("resumed"))
    return summary


def git(*arguments, cwd):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True).stdout


def commit(folder):
    """Commit all that a folder holds, and give the commit."""
    git("init", cwd=folder)
    git("add", "-A", cwd=folder)
    git("commit", "-m", "Change", cwd=folder)
    return git("rev-parse", "HEAD", cwd=folder).decode().strip()


def wait_for_step(process, folder, step):
    while not any(row["step"] >= step for row in read_rows(folder)[-1:]):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.005)


def weights(folder):
    return shards.with_weights(checkpoints.read_checkpoint(folder, "latest"))["model"]


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    assert read_rows(a) == read_rows(b)


class Noisy(Dataset):
    """Sequences with a label at some of their positions."""

    def __init__(self, count, seed, noise):
        dice = torch.Generator().manual_seed(seed)
        self.x, self.noise = torch.randn(count, 6, 8, generator=dice), noise
        self.y = (
            self.x[..., :3].argmax(-1).masked_fill(torch.arange(6) > torch.randint(6, (count, 1), generator=dice), -100)
        )

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * torch.randn(6, 8), self.y[index]


class Toy(Task):
    def __init__(self, fold=0, folds=5):
        self.fold = fold
        self.calls = 0

    def read(self):
        return Noisy(203, 0, 0.1), Noisy(37, 1, 0.0)

    def step(self, model, batch):
        self.calls += 1
        marker = Path(os.environ.get("DIE_ONCE", "."))
        if os.environ.get("RANK") == "1" and self.calls == 25 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), 9)
        return super().step(model, batch)


class ToyNet(nn.Sequential):
    def __init__(self, dropout=0.0, norm=False):
        blocks = [nn.Sequential(nn.Linear(n, 16), nn.Tanh()) for n in (8, 16)]
        super().__init__(*blocks, nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Dropout(dropout), nn.Linear(16, 3))
