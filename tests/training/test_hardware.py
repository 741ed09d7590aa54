"""Choosing a device, with torch's view of the machine made up."""

import os
import platform

import pytest
import torch
from helpers import TOY, run

from curry_train.cli import call
from curry_train.evaluate import evaluate
from curry_train.infra.core import world
from curry_train.infra.core.hardware import failure_to_compute
from curry_train.infra.core.world import pick_device
from curry_train.infra.task import UserError
from curry_train.predict import predict


@pytest.fixture
def machine(monkeypatch):
    def have(gpus=0, mps=False, working=True, **variables):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(world, "failure_to_compute", lambda _: None if working else "no kernel image")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return have


def test_each_rank_gets_its_own_gpu_or_an_error(machine):
    machine(gpus=2, LOCAL_RANK="1", WORLD_SIZE="3")
    assert pick_device() == torch.device("cuda", 1)
    machine(gpus=2, LOCAL_RANK="2")
    with pytest.raises(UserError, match="--nproc-per-node=2"):
        pick_device()
    assert pick_device("cpu").type == "cpu"


def test_a_mac_uses_its_gpu_only_with_one_process(machine, capsys):
    machine(mps=True)
    assert pick_device().type == "mps"
    machine(mps=True, WORLD_SIZE="2")
    assert pick_device().type == "cpu"
    assert "without torchrun" in capsys.readouterr().err
    with pytest.raises(UserError, match="without torchrun"):
        pick_device("mps")


def test_a_gpu_that_cannot_compute_is_named(machine, capsys):
    machine(gpus=1, working=False)
    assert pick_device().type == "cpu"
    assert "warning: using the CPU, as no kernel image" in capsys.readouterr().err
    with pytest.raises(UserError, match="no kernel image"):
        pick_device("cuda")
    machine(gpus=1, working=False, WORLD_SIZE="2")
    with pytest.raises(UserError, match="no kernel image"):
        pick_device()


def test_computing_is_really_tried():
    assert failure_to_compute(torch.device("cpu")) is None
    assert "cannot compute on meta" in failure_to_compute(torch.device("meta"))


@pytest.mark.parametrize(("cuda", "reason"), [(None, "built without CUDA"), ("13.0", "a driver for CUDA 13.0")])
def test_a_gpu_that_torch_does_not_see_is_named(machine, monkeypatch, tmp_path, capsys, cuda, reason):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GeForce GTX 1080'\n")
    tool.chmod(0o755)
    machine(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="0")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert pick_device().type == "cpu"
    warning = capsys.readouterr().err
    assert "GeForce GTX 1080" in warning and reason in warning

    pick_device("cpu")
    machine(CUDA_VISIBLE_DEVICES="")
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    pick_device()
    assert not capsys.readouterr().err


def test_an_apple_gpu_that_torch_does_not_see_is_named(machine, monkeypatch, capsys):
    machine(PATH="")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    pick_device()
    assert "an Apple GPU" in capsys.readouterr().err


def test_the_device_is_named_before_anything_else(command):
    assert command(*TOY, "trainer.device=cpu", "preflight.only=true").startswith("device: cpu\n")


def test_evaluate_and_predict_take_a_device(machine, command):
    run("trainer.device=cpu", "preflight.enabled=false")
    machine(gpus=1)  # which this torch could not use
    assert "device: cpu" in command("run_dir=run", "device=cpu", main=lambda: call(evaluate))
    assert "did you mean 'cuda'" in command("run_dir=run", "device=cuda0", main=lambda: call(evaluate), ok=False)
    with pytest.raises(UserError, match="the device is mps, but"):
        predict("run", "run", "out.csv", device="mps")
