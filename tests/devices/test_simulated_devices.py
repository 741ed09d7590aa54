"""The tests in on_device/, on the simulated device. It changes torch for good, so they run in other processes."""

from pathlib import Path

import pytest
import torch
from helpers import ROOT, python
from mps_kernels import runs_on_mps

FOLDER = Path(__file__).parent
# Each process takes seconds to start, so the files share two.
GROUPS = {"checks": "casebook or hazards or simulation", "runs": "not (casebook or hazards or simulation)"}


@pytest.mark.parametrize("group", GROUPS)
def test_on_the_simulated_device(group):
    options = ["-q", "-p", "no:cacheprovider", "-k", GROUPS[group]]
    python("-m", "pytest", *options, FOLDER / "on_device", cwd=ROOT, TEST_DEVICE="simulated")


def test_the_table_of_mps_kernels_is_read_rightly():
    assert all(map(runs_on_mps, ["add.Tensor", "mm", "convolution", "_foreach_add.List"]))
    assert not runs_on_mps("mode")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a GPU")
def test_make_gpu_fails_plainly_without_one():
    output = python(FOLDER / "real_gpu.py", cwd=".", ok=False)
    assert "no GPU" in output and "Traceback" not in output
