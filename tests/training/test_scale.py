"""Accumulation, precision, and real processes on gloo."""

from pathlib import Path

import pytest
import torch
from helpers import TOY, TRAIN, TWO, Toy, ToyNet, python, weights

from curry_train.cli import compose
from curry_train.evaluate import evaluate
from curry_train.infra.run import read_rows
from curry_train.infra.runs import checkpoints
from curry_train.train import train

# 15 examples split unevenly over 2 ranks, with other numbers of counted labels in each part.
RUN = [*TOY, "trainer.max_steps=40", "trainer.batch_size=15", "trainer.checkpoint_every=10", "trainer.log_every=10"]


def assert_close_runs(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=1e-3, atol=1e-4)
    assert read_rows(Path(a)) == [pytest.approx(row, rel=1e-3) for row in read_rows(Path(b))]


def test_accumulation_equals_the_large_batch():
    for parts in (1, 4):
        train(compose(*RUN, f"trainer.accumulate={parts}", f"run_dir={parts}"))
    assert_close_runs("1", "4")


@pytest.mark.parametrize("switch", ["precision=bf16", "precision=fp16", "compile=true"])
def test_switches_train_alike_and_checkpoint_plainly(switch):
    plain, switched = (train(compose(*RUN, *extra))["best"] for extra in ([], [f"trainer.{switch}", "run_dir=run"]))
    assert switched["val/loss"] == pytest.approx(plain["val/loss"], rel=0.1)
    assert evaluate("run") == pytest.approx(switched)


class Tempered(ToyNet):
    """With a scalar parameter, and a buffer that is not contiguous and that each rank changes in its own way."""

    def __init__(self):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.tensor(1.0))
        self.register_buffer("latest", torch.zeros(8, 6).T, persistent=False)

    def forward(self, x):
        if self.training:
            self.latest.copy_(x[0])
        return super().forward(x) * self.temperature


class ReadsTheHead(Toy):
    def step(self, model, batch):
        return super().step(model, batch) + 0.01 * model[-1].weight.square().sum() * model.temperature

    def after_validation(self, model, step, metrics):
        if torch.distributed.is_initialized():
            buffers = [None, None]
            torch.distributed.all_gather_object(buffers, model.latest.tolist())
            assert buffers[0] == buffers[1]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_match_one_and_swap_checkpoints_with_it(strategy, tmp_path):
    odd = [*RUN, "model._target_=test_scale.Tempered", "task._target_=test_scale.ReadsTheHead"]
    train(compose(*odd, "run_dir=one"))
    parallel = [*TWO, *TRAIN, *odd, f"trainer.strategy={strategy}", "trainer.accumulate=2"]
    output = python(*parallel, "wandb.mode=offline", cwd=tmp_path)
    [two] = Path("runs").iterdir()
    assert output.count("preflight passed") == len(list(two.glob("wandb/offline-run-*"))) == 1
    assert_close_runs("one", two)
    train(compose(*odd, f"resume={checkpoints.step_path(two, 20)}", "run_dir=down"))
    assert_close_runs("one", "down")
    python(*parallel, f"resume={checkpoints.step_path(Path('one'), 20)}", "run_dir=up", cwd=tmp_path)
    assert_close_runs("one", "up")


def test_every_rank_stops_on_a_failed_preflight(tmp_path):
    output = python(*TWO, *TRAIN, *RUN, "init=zeros", "run_dir=run", cwd=tmp_path, ok=False)
    assert output.count("preflight failed") == 1
    assert not read_rows(tmp_path / "run")
