"""A resume continues the run that was meant, and never costs it anything."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TOY, Noisy, Toy, ToyNet, assert_resumes_exactly, run, weights
from hypothesis import given
from hypothesis.extra import numpy as arrays

from curry_train.evaluate import evaluate
from curry_train.infra.core.seeding import mix
from curry_train.infra.run import read_checkpoint, read_rows
from curry_train.infra.runs import checkpoints
from curry_train.infra.runs.storable import can_hold, decode, encode
from curry_train.infra.task import UserError
from curry_train.restore import restore

AT_A_PATH = {"task": "test_resuming.AtAPath"}


class AtAPath(Toy):
    def __init__(self, path, noise=0.1):
        super().__init__()
        self.path = path
        self.noise = noise

    def read(self):
        return Noisy(203, int(Path(self.path).read_text()), self.noise), Noisy(37, 1, 0.0)


@pytest.fixture(autouse=True)
def two_files(in_a_scratch_folder):
    Path("a").write_text("2")
    Path("b").write_text("3")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*") if path.is_file()}


def test_latest_means_the_latest_run_of_the_same_command():
    a, b = (run(f"+task.path={path}", "run_dir=null", **AT_A_PATH)["folder"] for path in "ab")
    before = contents(b)
    assert run("+task.path=a", "run_dir=null", "resume=latest", "trainer.max_steps=50", **AT_A_PATH)["folder"] == a
    assert read_rows(a)[-1]["step"] == 50 and contents(b) == before


def test_other_data_is_refused_and_moved_data_is_not():
    run("+task.path=a", **AT_A_PATH)
    with pytest.raises(UserError, match="the data at task.path has changed"):
        run("+task.path=b", "resume=latest", **AT_A_PATH)
    with pytest.raises(UserError, match="the data at task.path has changed"):
        evaluate("run", path="b")
    shutil.move("a", "moved")
    assert evaluate("run", path="moved") == run("+task.path=moved", "resume=latest", **AT_A_PATH)["best"]


def test_a_new_key_is_refused_unless_it_is_the_default():
    run("+task.path=a", **AT_A_PATH)
    with pytest.raises(UserError, match="task.noise was 0.1 and is 0.5"):
        run("+task.path=a", "+task.noise=0.5", "resume=latest", **AT_A_PATH)
    assert run("+task.path=a", "+task.noise=0.1", "resume=latest", **AT_A_PATH)["best"]


def test_each_command_of_a_requeued_job_finds_its_own_folder(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    first = run("+task.path=a", "run_dir=null", **AT_A_PATH)["folder"]
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert run("+task.path=a", "run_dir=null", **AT_A_PATH)["folder"] == first
    second = run("+task.path=b", "run_dir=null", **AT_A_PATH)["folder"]
    assert second != first and not weights(first)["4.weight"].equal(weights(second)["4.weight"])


def crash_after(step):
    """Leave the folder as if the run had died before it saved anything later."""
    for path in checkpoints.numbered(Path("run")):
        if path > checkpoints.step_path(Path("run"), step):
            path.unlink()


def test_resuming_never_makes_the_best_checkpoint_worse():
    best = run("trainer.keep_checkpoints=9")["best"]
    crash_after(10)
    assert run("resume=latest", "trainer.max_steps=12")["best"] == best == evaluate("run")


@pytest.mark.parametrize("option", ["preflight.only=true", "preflight.thresholds.enough_validation.least=wrong"])
def test_a_resume_that_does_not_train_changes_nothing(option):
    run("trainer.keep_checkpoints=9")
    crash_after(10)
    before = contents("run")
    with suppress(UserError):
        run("resume=latest", "trainer.max_steps=99", option)
    after = contents("run")
    assert after.pop(Path("run/report.html")) and before.pop(Path("run/report.html"))
    assert after == before


def test_an_outlier_on_the_last_step_is_saved_all_the_same(monkeypatch):
    step = Toy.step
    monkeypatch.setattr(
        Toy, "step", lambda *given: step(*given) * (1000 if torch.initial_seed() == mix(0, 40, 0) else 1)
    )
    run()
    assert read_rows("run")[-1]["train/loss"] > 20
    assert checkpoints.numbered(Path("run"))[-1].name == "step-000000040.pt"


def test_pruning_spares_a_users_copy():
    run()
    copy = Path("run/checkpoints/step-000000020-keep.pt")
    shutil.copy(checkpoints.step_path(Path("run"), 20), copy)
    late_copy = shutil.copy(copy, "run/checkpoints/step-999999999 copy.pt")
    run("resume=latest", "trainer.max_steps=90")
    assert copy.exists() and Path(late_copy).exists() and len(checkpoints.numbered(Path("run"))) == 3


class WithExtraState(ToyNet):
    extra = {"scale": np.float32(2), "counts": np.arange(3)}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_numpy_values_in_a_models_state_load_again():
    summary = assert_resumes_exactly(model="test_resuming.WithExtraState")
    assert evaluate("whole") == summary["best"]
    assert torch.load("whole/checkpoints/best.pt", weights_only=True)["step"] == 40
    extra = read_checkpoint("whole")["model"]["_extra_state"]
    assert type(extra["scale"]) is np.float32 and extra["counts"].tolist() == [0, 1, 2]


def test_a_checkpoint_that_pickled_numpy_values_opens():
    torch.save({"model": {"_extra_state": WithExtraState.extra}}, "old.pt")
    assert read_checkpoint("old.pt")["model"]["_extra_state"]["scale"] == 2


@given(
    arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
)
def test_any_array_survives_a_checkpoint(array):
    stored = encode({"values": [array]})
    [back] = decode(stored)["values"]
    assert can_hold(stored)
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_a_resume_never_starts_over_in_a_folder_that_is_no_run():
    run("trainer.max_steps=1", "preflight.enabled=false")
    with pytest.raises(UserError, match="is no run folder"):
        run("resume=run/checkpoints", "run_dir=null")
    Path("other").mkdir()
    Path("other/config.yaml").write_text("mine: true")
    with pytest.raises(UserError, match="already has a config.yaml"):
        run("resume=latest", "run_dir=other")


def test_a_resumed_sweep_goes_on_in_its_own_folder(command):
    sweep = ["-m", *TOY, "seed=0,1", "trainer.max_steps=5", "preflight.enabled=false"]
    command(*sweep)
    assert command(*sweep, "resume=latest").count("resuming after step 5") == 2


def test_settings_from_the_environment_act_by_their_values(monkeypatch):
    monkeypatch.setenv("SCRATCH", "elsewhere")
    monkeypatch.setenv("PRECISION", "bf16")
    summary = run("run_dir='${oc.env:SCRATCH}/one'", "trainer.precision=${oc.env:PRECISION}", "trainer.max_epochs=2")
    assert evaluate("elsewhere/one") == summary["best"]
    assert restore("elsewhere/one").task.max_steps == 7
