"""For code that reads a run's results, such as a test or a notebook."""

from .runs.checkpoints import read_checkpoint
from .runs.locating import RUNS
from .runs.metrics import read_rows

__all__ = ["RUNS", "read_checkpoint", "read_rows"]
