"""-m: grids, Optuna, and jobs that fail."""

import json
from pathlib import Path

import pytest
import yaml
from helpers import TOY, Toy

QUICK = ["trainer.max_steps=30", "wandb.mode=disabled"]


def test_a_sweep_ranks_its_jobs_and_averages_folds(command):
    output = command("-m", "optimizer.lr=1e-5,3e-3,0", "task.fold=0,1", *QUICK, ok=False)
    [sweep] = Path("runs").iterdir()
    ranking = (sweep / "summary.txt").read_text().splitlines()
    assert ranking[1].startswith("1. optimizer.lr=0.003: val/loss") and "±" in ranking[1] and ranking[1] in output
    assert ranking[3].startswith("failed: job 4") and len(list(sweep.glob("*/metrics.jsonl"))) == 4


def test_a_crash_in_one_job_keeps_the_ranking(command, monkeypatch):
    read = Toy.read

    def crash_on_the_second_fold(task):
        if task.fold == 1:
            raise RuntimeError("out of memory")
        return read(task)

    monkeypatch.setattr(Toy, "read", crash_on_the_second_fold)
    output = command("-m", *TOY, *QUICK, "task.fold=0,1,2", "run_dir=sweep", ok=False, traceback=True)
    assert "RuntimeError: out of memory" in output
    assert "(job 0, 2)" in Path("sweep/summary.txt").read_text() and "failed: job 1" in output


@pytest.mark.parametrize(
    "arguments",
    [["-m", "seed=3", "--cfg", "job"], ["-m", "--cfg", "job", "seed=3,4"], ["seed=3", "--cfg", "job", "--multirun"]],
)
def test_flags_may_follow_the_sweep_flag(command, arguments):
    assert "seed: 3" in command(*arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("monitor", "direction"), [("val/loss", "minimize"), ("val/accuracy", "maximize"), ("val/accuracy", "minimize")]
)
def test_optuna_finds_the_job_that_we_rank_first(command, monkeypatch, monitor, direction):
    monkeypatch.setattr("logging.raiseExceptions", False)  # Optuna's logger holds on to an earlier test's stderr
    optuna = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1"]
    optuna += ["hydra.sweeper.sampler.seed=0", f"hydra.sweeper.direction={direction}"]
    search = ["optimizer.lr=tag(log,interval(1e-5,1e-2))", f"trainer.monitor={monitor}", "preflight.enabled=false"]
    command("-m", *optuna, *search, *TOY, *QUICK, "run_dir=sweep")
    jobs = [json.loads(path.read_text()) for path in Path("sweep").glob("*/job.json")]
    best = min(jobs, key=lambda job: job["summary"]["score"])
    found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert len(jobs) == 3
    assert abs(found["best_value"]) == pytest.approx(best["summary"]["best"][monitor])
