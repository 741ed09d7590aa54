"""Scaling layers on real data. One forward pass does it all, since each layer is fixed before the next one runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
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
    longest: float | None = None  # for a head: the greatest length of its rows
    whitened: bool = False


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
                out = _again(op)
        result = next(tensors_in([op.out if out is None else out]))
        sizes.append(rms(result) if len(sizes) in wanted else 1.0)
        return out

    trace = run(watch)
    for layer, goal in goals.items():  # a head that runs more than once has to be quiet every time
        outputs = [rms(head.out) for head in trace.heads if goal.longest and layer.weight in set(head.weights)]
        if max(outputs, default=0) > 1.5 * goal.size:
            layer.scale(goal.size / max(outputs))
    return trace


def _again(op: Op) -> Any:
    torch.clear_autocast_cache()
    return op.func(*op.args, **op.kwargs)


def _rows(values: Tensor, axis: int) -> Tensor:
    return values.movedim(axis, -1).reshape(-1, values.shape[axis]).float()


def _fit(layer: Layer, op: Op, goal: Goal, size: float) -> None:
    given = next(t for t in tensors_in(op.args) if t is not layer.bias)
    if layer.kind == "recurrent" or (op.name == "multi_head_attention_forward" and layer.kind == "qkv"):
        layer.scale(size / (rms(given) or 1))  # its output is hidden inside the operation; its gain is 1
        return
    if goal.longest and layer.blocks == 1 and op.name != "einsum" and not (layer.transposed and layer.weight.ndim > 2):
        _turn(layer, _rows(given, op.axis), goal.whitened)
    rows = _rows(next(tensors_in([_again(op)])), op.axis)
    mean = rows.mean(0) if goal.centred and layer.bias is not None and len(rows) >= 32 else torch.zeros_like(rows[0])
    spread = rms((rows - mean)[len(rows) // 2 if goal.whitened else 0 :])  # on rows that it was not turned on
    if not spread > 1e-5 * rms(rows):  # the same output for every example, or not finite
        return
    factor = size / spread
    if goal.longest:
        factor *= min(1, len(rows) / 64) ** 0.5  # a few rows can understate the spread
        factor = min(factor, goal.longest / (rms(layer.weight) * layer.shape[1] ** 0.5))
    layer.scale(factor)
    if layer.bias is not None:
        layer.bias.copy_((layer.bias - mean) * factor)


def _turn(head: Layer, features: Tensor, whitened: bool) -> None:
    """Turn a head's rows away from the features' mean, so that its bias alone sets its mean output.

    Whitening turns them on, to where the features vary least. For the same small output they can then be long,
    and so are the gradients that they send back.
    """
    weight = head.weight.T if head.transposed else head.weight
    count, width = features.shape
    if whitened and count >= 128 and width <= 2048:
        half = (features[: count // 2] - features.mean(0)).cpu().nan_to_num()
        variances, directions = torch.linalg.eigh(half.T @ half)
        stretch = (variances.clamp_min(0) / variances.mean().clamp_min(1e-30) + 0.01).rsqrt()
        weight.copy_(torch.einsum("oi...,ij->oj...", weight, (directions * stretch @ directions.T).to(weight)))
    if width >= 8:
        mean = F.normalize(features.mean(0), dim=0).to(weight)
        weight.sub_(torch.einsum("oi...,i,j->oj...", weight, mean, mean))
