"""torchrun's agents and restarts, and sweeps through submitit."""

import json
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist
import yaml
from helpers import TORCHRUN, TRAIN, TWO, Toy, assert_same_run, finish, python, run, start
from test_scale import RUN, assert_close_runs

from curry_train.cli import compose
from curry_train.infra.core.attempts import own_store
from curry_train.infra.runs import checkpoints
from curry_train.train import train


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_two_agents_on_loopback_match_one_process(tmp_path):
    meet = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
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


class HangsAsTheOtherDies(Toy):
    """As under NCCL, rank 0 does not fail when rank 1 does. So its agent restarts it without counting that."""

    def after_step(self, model, step):
        print(f"rank {os.environ['RANK']} has count {os.environ['TORCHELASTIC_RESTART_COUNT']}", file=sys.stderr)
        if step != 25 or Path("died").exists():
            return
        if dist.get_rank() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            Path("hanging").touch()
            threading.Event().wait()
        while not Path("hanging").exists():
            time.sleep(0.01)
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def test_agents_with_different_restart_counts_join_and_resume(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    options = [*RUN, "task._target_=test_launchers.HangsAsTheOtherDies", "run_dir=run", "preflight.enabled=false"]
    command = [*TORCHRUN, "--nnodes=2", "--max-restarts=1", *rendezvous, *TRAIN, *options]
    agents = [start(*command, cwd=tmp_path) for _ in range(2)]
    output = "".join(finish(agent) for agent in agents)
    assert "rank 1 has count 1" in output and "rank 0 has count 1" not in output
    assert "resuming after step 20" in output and "trained to step 40" in output


def test_an_attempt_is_not_misled_by_one_that_died_while_joining():
    store = dist.HashStore()
    store.set("question/1", "of a dead process")
    with ThreadPoolExecutor(3) as ranks:
        for _ in range(2):
            stores = list(ranks.map(lambda rank: own_store(store, rank, 3), range(3)))
            assert [own.add("arrivals", 1) for own in stores] == [1, 2, 3]


def test_submitit_runs_a_sweep_locally(tmp_path):
    output = python(*TRAIN, "-m", *RUN, "hydra/launcher=submitit_local", "seed=0,1", "run_dir=sweep", cwd=tmp_path)
    assert "1. all: val/loss" in output and "(job 0, 1)" in output


def test_the_slurm_launcher_asks_for_a_gpu_and_requeues(command):
    launcher = yaml.safe_load(command("hydra/launcher=slurm", "--cfg", "hydra"))["hydra"]["launcher"]
    assert launcher["_target_"].endswith("SlurmLauncher")
    assert launcher["gpus_per_node"] == 1 and launcher["max_num_timeout"] > 0


def test_a_run_saves_before_its_launcher_requeues_it(monkeypatch):
    def warn_of_the_time_limit(_task, _model, step):
        if step == 13:
            signal.raise_signal(signal.SIGUSR2)

    saved_by_then = []
    monkeypatch.setattr(Toy, "after_step", warn_of_the_time_limit, raising=False)
    before = signal.signal(signal.SIGUSR2, lambda *_: saved_by_then.append(checkpoints.find(Path("run"))["step"]))
    try:
        with pytest.raises(SystemExit):
            run("preflight.enabled=false")
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert saved_by_then == [13]

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run("preflight.enabled=false")
    assert checkpoints.find(Path("run"))["step"] == 40
