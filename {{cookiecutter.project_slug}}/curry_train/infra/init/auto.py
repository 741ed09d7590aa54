"""`auto`: chooses each layer's start from what one traced batch shows of its place in the network."""

import math
import re

import torch
from torch import Tensor

from ..probe.summary import rms
from ..probe.trace import NORMS, Op, Trace
from .calibrate import Goal, Run, calibrate
from .layers import Layer, upstream
from .schemes import clear_bias, orthonormal

RECTIFIERS = {"relu", "relu6", "leaky_relu", "prelu", "gelu", "silu", "mish", "hardswish", "softplus"}
SQUASHERS = {"tanh", "hardtanh", "sigmoid"}
POOLS = ("mean", "sum", "amax", "adaptive")

# Output sizes, as standard deviations on the data.
SQUASHED = 0.5  # within tanh's and a gate's straight part
NORMED = 0.4  # a norm undoes the scale, and small weights turn faster
BRANCHES = 0.7  # of the trunk, for all residual branches together
SCORES, VALUES = 0.4, 0.2  # a head's logits; a regression head, as a share of the targets' spread
OWN_TOKEN = 2.5  # a tied head's logit for the token just read
RECURRENCE = 0.8  # the gain of the hidden-to-hidden weights
# How far a small model is sped up. Both fade to 1 as the model grows, since a large one moves fast enough.
LONGEST_HEAD, HEAD_BUDGET = 5.0, 8000  # a head's row length, and that length times the sum of all fan-ins
LARGEST_FEATURES, WIDE = 2.5, 2048  # the gain before the head, and the width that needs none


def auto(
    layers: list[Layer],
    trace: Trace,
    ends: dict[Op, Op],
    spreads: dict[Op, float],
    run: Run,
    kept: set[Tensor],
    adaptive: bool,
) -> None:
    """`ends` maps each residual branch's last layer to its trunk; `spreads` holds each regression head's target std."""
    grafted = any(kept.intersection(op.weights) for op in trace.layers)  # new layers must not disturb trained ones
    branch = 0.0 if grafted else 1 / math.sqrt(len(ends) or 1)
    bold = adaptive and not grafted
    boosts = _boosts(trace, spreads) if bold else {}
    fan_ins = sum(layer.fan_in for layer in layers) or 1
    head_length = min(LONGEST_HEAD, max(1, HEAD_BUDGET / fan_ins)) if bold else 1
    for op in trace.used:
        free_norm = op.name in NORMS and op.weights and not kept.intersection(op.weights)
        if free_norm and op.weights[0].is_leaf and op.weights[0].mean() > 0:  # a zero gain is the author's choice
            op.weights[0].fill_(branch if op in ends else boosts.get(op, 1.0))
            for bias in op.weights[1:]:
                bias.zero_()

    def choose(layer: Layer, op: Op) -> tuple[Goal | None, str]:
        if layer.kind == "recurrent":
            layer.scale(RECURRENCE if "_hh" in layer.name else 1)
            reads_input = re.search(r"_ih(_l0.*)?$", layer.name)
            return Goal(SQUASHED) if reads_input else None, "recurrent, one matrix for each gate"
        if layer.kind == "qkv":
            return Goal(1 / math.sqrt(2)), "gives Q, K or V"
        if layer.role == "head":
            size = VALUES * spreads[op] if op in spreads else SCORES
            return Goal(size, longest=head_length * _share(spreads, op), whitened=bold), "head"
        if op in ends:
            trunk = trace.ops.index(ends[op]) if ends[op].func else None
            return Goal(BRANCHES * branch, True, trunk), f"ends one of {len(ends)} residual branches"
        if grafted and _is_inserted(layer, kept):
            (torch.nn.init.dirac_ if layer.weight.ndim > 2 else torch.nn.init.eye_)(layer.weight)
            layer.scheme = "identity"
            return None, "inserted between trained layers"
        if layer.normed:
            return Goal(NORMED, True), "a norm follows"
        size = SQUASHED if layer.activation in SQUASHERS else boosts.get(op, 1.0)
        return Goal(size, True), f"{layer.activation or 'no activation'} follows" + ", then the head" * (op in boosts)

    by_op, goals = {layer.op: layer for layer in layers}, {}
    for layer in layers:
        if layer.kind not in ("embedding", "positions"):
            _draw(layer, by_op)
            goal, layer.reason = choose(layer, layer.op) if layer.op else (None, "not used by this batch")
            if goal:
                goals[layer] = goal
                layer.scheme += f", output {goal.size:.2g}" + " of the trunk" * (goal.relative_to is not None)
    tables, shrink = [layer for layer in layers if layer.kind == "embedding"], 1.0
    for _ in range(3):  # a tied head cannot be scaled alone, so shrink its table and calibrate again
        _embed(layers, tables, trace, boosts, shrink)
        shared = {table.weight for table in tables if table.role == "head"}
        tied = [head for head in calibrate(run, goals).heads if shared.intersection(head.weights)]
        peak = max((float((head.out.amax(-1) - head.out.mean(-1)).mean()) for head in tied), default=0.0)
        if not peak > 1.5 * OWN_TOKEN:
            break
        shrink *= OWN_TOKEN / peak


def _share(spreads: dict[Op, float], head: Op) -> float:
    """A regression head and its features each take the root of the targets' spread, up to where Adam can move them."""
    return math.sqrt(min(spreads.get(head, 1.0), 1000))


def _boosts(trace: Trace, spreads: dict[Op, float]) -> dict[Op, float]:
    """A gain for the layer or norm that feeds a head. Adam moves a narrow head slowly unless its features are large."""
    boosts: dict[Op, float] = {}
    for head in trace.heads:
        path = head.ancestors(lambda op, head=head: op is head or not (op.layer or op.name in NORMS))[1:]  # type: ignore[misc]
        feeders = [op for op in path if op.layer or op.name in NORMS]
        plain = len(feeders) == 1 and not any(op.name.startswith(POOLS) for op in path)
        width = min(w.numel() for w in head.weights if w.ndim > 1) / head.shape[head.axis]
        gain = min(LARGEST_FEATURES, max(1.0, math.sqrt(WIDE / width))) if plain else 1.0
        boosts |= dict.fromkeys(feeders, gain * _share(spreads, head))
    return boosts


def _mirrored(layer: Layer | None) -> bool:
    plain = layer and layer.kind == "dense" and layer.blocks == 1 and not layer.transposed and layer.role != "head"
    return bool(layer and plain and layer.activation in RECTIFIERS and layer.shape[0] % 2 == 0)


def _draw(layer: Layer, by_op: dict[Op | None, Layer]) -> None:
    """Orthogonal. Around a rectifier, units come in ± pairs: relu(z) - relu(-z) = z, so depth loses nothing at first."""
    before = [by_op.get(op) for op in upstream(layer.op) if op.layer] if layer.op else []
    rows, columns = layer.shape
    paired_out = _mirrored(layer)
    paired_in = len(before) == 1 and _mirrored(before[0]) and layer.kind == "dense" and layer.blocks == 1
    paired_in = paired_in and columns % 2 == 0 and not layer.transposed
    weight = orthonormal(rows // (1 + paired_out), columns // (1 + paired_in), layer.blocks)
    weight = torch.cat([weight, -weight], 2) if paired_in else weight
    weight = torch.cat([weight, -weight], 1) if paired_out else weight
    layer.write(weight / rms(weight) / math.sqrt(layer.fan_in))
    clear_bias(layer)
    layer.scheme = "orthogonal in ± pairs" if paired_out else "orthogonal"


def _embed(layers: list[Layer], tables: list[Layer], trace: Trace, boosts: dict[Op, float], shrink: float) -> None:
    normed = any(op.name in ("layer_norm", "rms_norm") for op in trace.used)
    gain = max((gain for op, gain in boosts.items() if op.name in NORMS), default=0.0)
    stds = []
    for table in tables:
        if table.role == "head":  # the logit of the token just read is gain * width * std
            std = (OWN_TOKEN / gain / table.fan_in if gain else table.fan_in**-0.5) * shrink
            table.reason = "tied to the head"
        elif table.op and not table.op.body:
            std, table.reason = table.fan_in**-0.5 / 2, "embedding that gives the scores"
        else:
            std, table.reason = 1.0 if normed else 2.0, "embedding"
        stds.append(std)
        table.weight.normal_(std=std)
        table.scheme = f"normal, std {std:.2g}"
        clear_bias(table)
    for table in [layer for layer in layers if layer.kind == "positions"]:
        table.weight.normal_(std=(std := min(stds, default=1.0)))
        table.scheme, table.reason = f"normal, std {std:.2g}", "positions, on the scale of what they are added to"


def _is_inserted(layer: Layer, kept: set[Tensor]) -> bool:
    """Whether it is square, and a trained layer reads what it gives."""
    assert layer.op
    later = [layer.op]
    for op in later:
        if not (op.layer and kept.intersection(op.weights)):
            later += [child for child in op.children if child not in later]
    square = layer.weight.shape[0] == layer.weight.shape[1] and layer.role == "hidden"
    return square and any(op.layer and kept.intersection(op.weights) for op in later)
