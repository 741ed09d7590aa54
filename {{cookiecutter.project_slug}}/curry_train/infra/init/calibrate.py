"""Scaling layers on real data. One forward pass does it all, since each layer is fixed before the next one runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..probe.summary import rms
from ..probe.trace import LOOKUPS, Op, Trace, tensors_in
from .layers import Layer

Run = Callable[[Callable[[Op], Any] | None], Trace]


@dataclass
class Goal:
    size: float  # of the layer's output
    centred: bool = False
    relative_to: int | None = None  # the position in the trace of an output that `size` multiplies
    quiet_norm: float = 0.0  # for a head: turn its rows to where the features vary least, and keep them this short


def calibrate(run: Run, goals: dict[Layer, Goal]) -> Trace:
    waiting = {layer.weight: layer for layer in goals}
    wanted, sizes = {goal.relative_to for goal in goals.values()}, list[float]()

    def watch(op: Op) -> Any:
        out, given = None, list(tensors_in((*op.args, *op.kwargs.values())))
        for layer in [waiting.pop(w) for w in op.weights if op.layer and op.name not in LOOKUPS and w in waiting]:
            if any(t is layer.weight or t._base is layer.weight for t in given):  # a copy would not see the change
                goal = goals[layer]
                trunk = sizes[goal.relative_to] if goal.relative_to is not None and goal.relative_to < len(sizes) else 1
                _fit(layer, op, goal, goal.size * trunk)
                out = op.func(*op.args, **op.kwargs)
        result = next(tensors_in([op.out if out is None else out]))
        sizes.append(rms(result) if len(sizes) in wanted else 1.0)
        return out

    return run(watch)


def _rows(values: Tensor, axis: int) -> Tensor:
    return values.movedim(axis, -1).reshape(-1, values.shape[axis]).float()


def _fit(layer: Layer, op: Op, goal: Goal, size: float) -> None:
    given = next(t for t in tensors_in(op.args) if t is not layer.bias)
    if layer.kind == "recurrent" or (op.name == "multi_head_attention_forward" and layer.kind == "qkv"):
        layer.scale(size / (rms(given) or 1))  # its output is hidden inside the operation; its gain is 1
        return
    centred = goal.centred and layer.bias is not None
    if goal.quiet_norm and layer.blocks == 1 and not (layer.transposed and layer.weight.ndim > 2):
        _turn_quiet(layer, _rows(given, op.axis), centred)
    rows = _rows(next(tensors_in([op.func(*op.args, **op.kwargs)])), op.axis)
    mean = rows.mean(0) if centred and len(rows) >= 32 else torch.zeros_like(rows[0])
    spread = rms((rows - mean)[len(rows) // 2 if goal.quiet_norm else 0 :])  # a head, on rows it was not turned on
    if not spread > 1e-5 * rms(rows):  # the same output for every example, or not finite
        return
    factor = size / spread
    if goal.quiet_norm:
        factor = min(factor, goal.quiet_norm / (rms(layer.weight) * layer.shape[1] ** 0.5))
    layer.scale(factor)
    if layer.bias is not None:
        layer.bias.copy_((layer.bias - mean) * factor)


def _turn_quiet(head: Layer, features: Tensor, centred: bool) -> None:
    """Whiten the head's input. For the same small output its weights can then be long, so that gradients are too."""
    features = features[: len(features) // 2].cpu()
    if len(features) < 64 or features.shape[1] > 2048:
        return
    features = features - features.mean(0) * centred
    variances, directions = torch.linalg.eigh((features.T @ features).nan_to_num())
    if variances.mean() > 0:
        whiten = (directions * (variances.clamp_min(0) / variances.mean() + 0.01).rsqrt() @ directions.T).to(
            head.weight
        )
        head.weight.copy_(
            whiten @ head.weight if head.transposed else torch.einsum("oi...,ij->oj...", head.weight, whiten)
        )
