"""The probe's measurements as plain values, for preflight.json and the pictures."""

from typing import Any

from torch import Tensor

from . import Probe
from .trace import Op


def dead_share(op: Op) -> float:
    """The share of a layer's units that are negative, and pass no gradient, for every example."""
    if op.sample is None or op.gradient is None:
        return 0.0
    return float(((op.sample.amax(0) <= 0) & (op.sample.amin(0) < 0) & (op.gradient.abs().amax(0) == 0)).float().mean())


def rms(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def describe(probe: Probe) -> dict[str, Any]:
    layers = [
        {
            "name": op.place or op.line,
            "mean": float(op.sample.mean()),
            "std": float(op.sample.std(correction=0)),
            "gradient": None if op.gradient is None else rms(op.gradient),
            "dead": dead_share(op),
        }
        for op in probe.attempt.ops
        if op.layer and op.sample is not None
    ]
    scans = [probe.train, *filter(None, [vars(probe).get("val")])]
    return {"layers": layers, "inputs": probe.attempt.inputs, "data": [str(scan) for scan in scans]}
