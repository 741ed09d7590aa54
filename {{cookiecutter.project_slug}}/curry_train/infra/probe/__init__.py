"""Runs experiments on one step, and leaves no trace. The probe measures; the checks judge."""

from .experiments import COSTLY, Probe, measurement
from .user_step import Step, make_step
from .weights import declared

__all__ = ["COSTLY", "Probe", "Step", "declared", "make_step", "measurement"]
