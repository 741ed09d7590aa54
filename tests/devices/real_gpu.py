"""What `make gpu` runs: the benchmark and then the tests in on_device/, on this machine's GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
MOST_SECONDS = 570  # with the start of this script, under ten minutes


def run_on(kind):
    """Whether all went well. The tests run even if the benchmark has failed, since time on a GPU may be hard to get."""
    tests = ["-m", "pytest", "-q", "-n", "4", "-ra", "--durations=5", "tests/devices/on_device"]
    benchmark = ["benchmarks/accelerator.py", kind]
    environment = os.environ | {"TEST_DEVICE": kind, "THOROUGH": "1"}
    deadline = time.monotonic() + MOST_SECONDS
    passed = True
    for arguments in (benchmark, tests):
        try:
            timeout = deadline - time.monotonic()
            finished = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, timeout=timeout)
        except subprocess.TimeoutExpired:
            sys.exit(f"make gpu: not finished after {MOST_SECONDS} s")
        passed = passed and finished.returncode == 0
    return passed


def main():
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        sys.exit(f"make gpu: torch {torch.__version__} finds no GPU here. `make simulated` needs none.")
    print(f"torch {torch.__version__} on {accelerator.type}", flush=True)
    if not run_on(accelerator.type):
        sys.exit("make gpu: failed")


if __name__ == "__main__":
    main()
