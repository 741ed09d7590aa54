"""Accumulation, precision, and real processes on gloo."""

import json
import socket
from pathlib import Path

import pytest
import torch
from helpers import TORCHRUN, TOY, TRAIN, TWO, assert_same_run, finish, python, start, weights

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


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_match_one_and_swap_checkpoints_with_it(strategy, tmp_path):
    train(compose(*RUN, "run_dir=one"))
    parallel = [*TWO, *TRAIN, *RUN, f"trainer.strategy={strategy}", "trainer.accumulate=2"]
    output = python(*parallel, "wandb.mode=offline", cwd=tmp_path)
    [two] = Path("runs").iterdir()
    assert output.count("preflight passed") == len(list(two.glob("wandb/offline-run-*"))) == 1
    assert_close_runs("one", two)
    train(compose(*RUN, f"resume={checkpoints.step_path(two, 20)}", "run_dir=down"))
    assert_close_runs("one", "down")
    python(*parallel, f"resume={checkpoints.step_path(Path('one'), 20)}", "run_dir=up", cwd=tmp_path)
    assert_close_runs("one", "up")


def test_two_agents_on_loopback_match_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meet = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    agents = [start(*meet, f"--node-rank={rank}", *TRAIN, *RUN, cwd=tmp_path) for rank in (0, 1)]
    for agent in agents:
        finish(agent)
    best = train(compose(*RUN, "run_dir=one"))["best"]
    assert_close_runs("one", *Path("runs").iterdir())
    output = python(*TWO, "-m", "curry_train.evaluate", "run_dir=one", cwd=tmp_path)
    [line] = [line for line in output.splitlines() if line.startswith("{")]
    assert json.loads(line) == pytest.approx({"step": 40, **best})


def test_a_killed_worker_is_restarted_and_resumes(tmp_path):
    hard = [*TRAIN, *RUN, "model.dropout=0.2", "model.norm=true"]
    python(*TWO, *hard, "run_dir=unbroken", cwd=tmp_path)
    output = python(*TWO, "--max-restarts=2", *hard, cwd=tmp_path, DIE_ONCE="died")
    assert "resuming after step 20" in output
    assert_same_run(*Path("runs").iterdir(), Path("unbroken"))


def test_every_rank_stops_on_a_failed_preflight(tmp_path):
    output = python(*TWO, *TRAIN, *RUN, "init=zeros", "run_dir=run", cwd=tmp_path, ok=False)
    assert output.count("preflight failed") == 1
    assert not read_rows(tmp_path / "run")


def test_submitit_runs_a_sweep_locally(tmp_path):
    output = python(*TRAIN, "-m", *RUN, "hydra/launcher=submitit_local", "seed=0,1", "run_dir=sweep", cwd=tmp_path)
    assert "1. all: val/loss" in output and "(job 0, 1)" in output
