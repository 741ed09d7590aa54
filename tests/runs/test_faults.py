"""Nothing is lost to a kill, a signal, a full disk, a damaged file or a NaN."""

import errno
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import TOY, TRAIN, Toy, assert_same_run, finish, python, start, wait_for_step, weights

from curry_train.cli import compose
from curry_train.infra.core.errors import UserError
from curry_train.infra.core.seeding import mix
from curry_train.infra.distributed import World
from curry_train.infra.run import read_rows
from curry_train.infra.runs import checkpoints
from curry_train.infra.training.interrupts import interrupts_deferred
from curry_train.infra.training.updates import Updater
from curry_train.train import train

KILLS = int(os.environ.get("KILLS", 4))
STEPS = 60 * max(KILLS, 5)
HARD = [*TOY, "model.dropout=0.2", "model.norm=true", "trainer.workers=2", "trainer.accumulate=2"]
HARD += ["trainer.batch_size=16", f"trainer.max_steps={STEPS}", "trainer.checkpoint_every=7", "trainer.log_every=5"]
HARD += ["trainer.validate_every=40"]
SHORT = [*TOY, "trainer.max_steps=40", "trainer.checkpoint_every=10", "trainer.log_every=5", "preflight.enabled=false"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    python(*TRAIN, *HARD, "trainer.workers=0", "run_dir=.", cwd=folder)
    return folder


def test_random_kills_end_with_the_unbroken_runs_weights(unbroken, tmp_path):
    dice, folder = random.Random(0), tmp_path / "run"
    for kill in range(KILLS):
        process = start(*TRAIN, *HARD, "run_dir=run", "resume=latest", cwd=tmp_path)
        wait_for_step(process, folder, max([50 * kill, *(row["step"] for row in read_rows(folder))]) + 1)
        time.sleep(dice.uniform(0, 0.05))
        os.killpg(process.pid, signal.SIGKILL)
        finish(process, ok=False)
    assert "resuming after step" in python(*TRAIN, *HARD, "run_dir=run", "resume=latest", cwd=tmp_path)
    assert_same_run(folder, unbroken)
    assert len(checkpoints.numbered(folder)) == 3


def test_signals_save_and_exit_nonzero_and_the_folder_is_locked(unbroken, tmp_path):
    for number, step in ((signal.SIGTERM, 10), (signal.SIGINT, 100)):
        process = start(*TRAIN, *HARD, "trainer.checkpoint_every=9999", "run_dir=run", "resume=latest", cwd=tmp_path)
        wait_for_step(process, tmp_path / "run", step)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(UserError, match="another process is training"):
            train(compose(*HARD, "run_dir=run", "resume=latest"))
        os.killpg(process.pid, number)
        process.send_signal(signal.SIGCONT)
        output = finish(process, ok=False)
        assert process.returncode == 128 + number and "Traceback" not in output, output
        assert checkpoints.read_checkpoint("run", "latest")["step"] >= step
    train(compose(*HARD, "run_dir=run", "resume=latest"))
    assert_same_run(tmp_path / "run", unbroken)


def test_a_damaged_checkpoint_is_named_and_the_one_before_used(capsys):
    for name in ("whole", "hurt"):
        train(compose(*SHORT, f"run_dir={name}"))
    newest = checkpoints.numbered(Path("hurt"))[-1]
    content = bytearray(newest.read_bytes())
    content[content.index(weights("hurt")["4.weight"].numpy().tobytes())] ^= 1
    newest.write_bytes(content)
    train(compose(*SHORT, "resume=hurt"))
    output = capsys.readouterr()
    assert newest.name in output.err and "resuming after step 30" in output.out
    assert_same_run(Path("hurt"), Path("whole"))


def test_a_full_disk_leaves_the_last_good_checkpoint(monkeypatch):
    def save(state, file, real=torch.save):
        if state.get("step") == 30 and "best" not in getattr(file, "name", "best"):
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(state, file)

    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(UserError, match="No space left"):
        train(compose(*SHORT, "run_dir=run"))
    assert checkpoints.read_checkpoint("run", "latest")["step"] == 20
    assert len(list(Path("run/checkpoints").iterdir())) == 2


def test_an_old_run_is_never_overwritten():
    train(compose(*SHORT, "run_dir=run"))
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    with pytest.raises(UserError, match="already holds a run"):
        train(compose(*SHORT, "run_dir=run"))
    with pytest.raises(UserError, match=r"seed was 0 and is 1; optimizer.lr was 0.002 and is 0.5"):
        train(compose(*SHORT, "run_dir=run", "resume=latest", "seed=1", "optimizer.lr=0.5"))
    train(compose(*SHORT, f"resume={checkpoints.step_path(Path('run'), 20)}"))
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    assert_same_run(next(Path("runs").iterdir()), Path("run"))


def test_a_resumed_model_is_not_judged_as_a_fresh_one(capsys):
    train(compose("wandb.mode=disabled", "trainer.max_steps=300"))
    train(compose("wandb.mode=disabled", "trainer.max_steps=350", "resume=latest"))
    assert capsys.readouterr().out.count("errors 0, warnings 0") == 2
    assert [row["step"] for row in read_rows(next(Path("runs").iterdir()))] == list(range(50, 351, 50))


def spoil(monkeypatch, when, change):
    real = Toy.step

    def step(self, model, batch):
        if when(torch.initial_seed(), self.calls) and model.training:
            with model[1][0].register_forward_hook(lambda _, __, out: change(out), prepend=True):
                return real(self, model, batch)
        return real(self, model, batch)

    monkeypatch.setattr(Toy, "step", step)


def skip_on_device(monkeypatch):
    """Take the branch that CUDA takes. The CPU's fused Adam obeys the same attributes."""
    monkeypatch.setattr(Updater, "decides_on_device", property(lambda _: True, lambda *_: None), raising=False)


@pytest.mark.parametrize("clip", ["0.01", "auto", "null"])
def test_the_step_that_never_waits_clips_alike(monkeypatch, clip):
    spoil(monkeypatch, lambda seed, _: seed == mix(0, 13, 0), lambda out: out + 1e4 * (out - out.detach()))
    train(compose(*SHORT, f"trainer.clip={clip}", "optimizer.eps=1e-3", "run_dir=waits"))
    skip_on_device(monkeypatch)
    train(compose(*SHORT, f"trainer.clip={clip}", "optimizer.eps=1e-3", "run_dir=never"))
    torch.testing.assert_close(weights("waits"), weights("never"))


@pytest.mark.parametrize(("optimizer", "on_device"), [("AdamW", False), ("AdamW", True), ("RMSprop", False)])
def test_a_nan_is_skipped_and_its_step_and_layer_named(monkeypatch, capsys, optimizer, on_device):
    if on_device:
        skip_on_device(monkeypatch)
    spoil(monkeypatch, lambda seed, _: seed == mix(0, 13, 0), lambda out: out * torch.nan)
    train(compose(*SHORT, "model.norm=true", f"optimizer._target_=torch.optim.{optimizer}", "run_dir=run"))
    assert "step 13 was skipped: the loss is not finite, first at 1.0 (Linear)" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in weights("run").values())
    assert checkpoints.read_checkpoint("run", "latest")["optimizer"]["state"][0]["step"] == 39


def test_a_lasting_nan_stops_the_run_and_spares_the_checkpoints(monkeypatch):
    spoil(monkeypatch, lambda _, calls: calls > 30, lambda out: out * torch.nan)
    with pytest.raises(UserError, match="not been finite since step"):
        train(compose(*SHORT, "trainer.max_steps=200", "run_dir=run"))
    for path in checkpoints.numbered(Path("run")):
        assert all(tensor.isfinite().all() for tensor in checkpoints.load(path)["model"].values())


def test_divergence_stops_the_run():
    with pytest.raises(UserError, match="has diverged"):
        train(compose(*SHORT, "trainer.max_steps=300", "optimizer.lr=100", "optimizer.weight_decay=0"))


def test_a_failing_wandb_does_not_stop_training(monkeypatch, capsys):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    assert train(compose(*SHORT, "wandb.mode=offline"))["best"]["val/loss"] < 1.1
    assert "training goes on without it" in capsys.readouterr().err


def test_a_second_ctrl_c_stops_a_step_that_hangs():
    with interrupts_deferred(World(torch.device("cpu"))) as interrupts:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)  # torchrun's echo of the first
        interrupts.received_at -= 10
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
