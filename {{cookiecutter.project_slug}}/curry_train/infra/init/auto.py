"""`auto`: chooses each layer's start from what one traced batch shows of its place in the network."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..probe.ops import NORMS, Op
from ..probe.trace import Trace
from .calibrate import Goal, calibrate
from .layers import Layer, rms
from .prior import Spread
from .runner import Runner
from .strategies import QKV_GAIN, clear_bias, orthonormal
from .topology import RECTIFIERS, SQUASHERS, layers_after, layers_before

POOLS = ("mean", "sum", "amax", "adaptive")

# Output sizes, as standard deviations on the data.
SQUASHED = 0.5  # within the straight part of tanh or a gate
NORMED = 0.4  # a norm undoes the scale, and small weights turn faster
BRANCHES = 0.7  # of the trunk, for all residual branches together
SCORES = 0.4  # a head's logits
VALUES = 0.2  # a regression head, as a share of the targets' spread
RECURRENCE = 0.8  # the gain of the hidden-to-hidden weights

EMBEDDING_STD = 2.0
NORMED_EMBEDDING_STD = 1.0  # in a model with layer norms
SCORING_EMBEDDING = 0.5  # the length of a row whose products with other rows are the scores
OWN_TOKEN = 2.5  # a tied head's logit for the token just read
LOUD_OWN_TOKEN = 1.5 * OWN_TOKEN
TIED_HEAD_TRIES = 3

# How far a small model is sped up for Adam. Both gains fade to 1 as the model grows: a large one moves fast enough.
LONGEST_HEAD = 5.0  # the length of a head's rows
HEAD_BUDGET = 8000  # that length, times the sum of all fan-ins
LARGEST_FEATURES = 2.5  # the gain before the head
WIDE = 2048  # the width that needs none
LARGEST_SPREAD = 1000.0  # weights that made up for more would be too large for Adam's steps to move


@dataclass
class Auto:
    layers: list[Layer]  # those to start
    norms: list[Op]  # those whose gain may be set
    ends: dict[Op, Op]  # each residual branch's last layer or norm, and its trunk
    spreads: dict[Op, Spread]  # of each regression head's targets
    trained: set[Tensor]  # new layers must not disturb these
    bold: bool  # whether to add the gains that speed Adam up
    trace: Trace
    runner: Runner

    def start(self) -> None:
        for op in self.norms:
            gain = op.weights[0]
            gain.fill_(self._branch_share if op in self.ends else self._boosts.get(op, 1.0))

        goals = {}
        for layer in self.layers:
            if layer.kind in ("embedding", "positions"):
                continue
            self._draw(layer)
            goal, layer.reason = self._choose(layer)
            if goal is not None:
                goals[layer] = goal
                layer.scheme += f", output {goal.size:.2g}"
                if goal.relative_to is not None:
                    layer.scheme += " of the trunk"

        # A tied head cannot be scaled alone. If it is too loud, shrink its table and calibrate again.
        shrink = 1.0
        for _ in range(TIED_HEAD_TRIES):
            self._draw_tables(shrink)
            own_token = self._tied_head_peak(calibrate(self.runner, goals))
            if not own_token > LOUD_OWN_TOKEN:
                break
            shrink *= OWN_TOKEN / own_token

    def _choose(self, layer: Layer) -> tuple[Goal | None, str]:
        """What the layer's output should be, and why. With no goal, it stays as it is drawn here."""
        op = layer.op
        if op is None:
            return None, "not used by this batch"
        if layer.kind == "recurrent":
            if layer.hidden_to_hidden:
                layer.scale(RECURRENCE)
            reads_the_input = layer.key in ("weight_ih", "weight_ih_l0", "weight_ih_l0_reverse")
            return Goal(SQUASHED) if reads_the_input else None, "recurrent, one matrix for each gate"
        if layer.kind == "qkv":
            return Goal(QKV_GAIN), "gives Q, K or V"
        if layer.role == "head":
            size = VALUES * self.spreads[op].usual if op in self.spreads else SCORES
            return Goal(size, longest=self._head_length * self._share_of_spread(op), whitened=self.bold), "head"
        if op in self.ends:
            trunk = self.ends[op]
            position = self.trace.ops.index(trunk) if trunk.func else None  # the batch itself has none
            goal = Goal(BRANCHES * self._branch_share, centred=True, relative_to=position)
            return goal, f"ends one of {len(self.ends)} residual branches"
        if self._is_inserted(layer, op):
            _make_identity(layer)
            return None, "inserted between trained layers"
        if layer.normed:
            return Goal(NORMED, centred=True), "a norm follows"

        size = SQUASHED if layer.activation in SQUASHERS else self._boosts.get(op, 1.0)
        reason = f"{layer.activation or 'no activation'} follows"
        if op in self._boosts:
            reason += ", then the head"
        return Goal(size, centred=True), reason

    def _draw(self, layer: Layer) -> None:
        """Orthogonal. Around a rectifier, units come in ± pairs: relu(z) - relu(-z) = z, so depth loses nothing."""
        rows, columns = layer.shape
        before = [self._by_op.get(op) for op in layers_before(layer.op)] if layer.op else []
        reads_pairs = len(before) == 1 and _gives_pairs(before[0]) and _is_one_matrix(layer) and columns % 2 == 0
        gives_pairs = _gives_pairs(layer)

        weight = orthonormal(rows // 2 if gives_pairs else rows, columns // 2 if reads_pairs else columns, layer.blocks)
        if reads_pairs:
            weight = torch.cat([weight, -weight], dim=2)
        if gives_pairs:
            weight = torch.cat([weight, -weight], dim=1)
        layer.write(weight / rms(weight) / math.sqrt(layer.fan_in))
        clear_bias(layer)
        layer.scheme = "orthogonal in ± pairs" if gives_pairs else "orthogonal"

    def _draw_tables(self, shrink: float) -> None:
        stds = []
        for table in self.layers:
            if table.kind == "embedding":
                std, table.reason = self._table_std(table, shrink)
                stds.append(std)
                _draw_table(table, std)
        for table in self.layers:
            if table.kind == "positions":
                table.reason = "positions, on the scale of what they are added to"
                _draw_table(table, min(stds, default=1.0))

    def _table_std(self, table: Layer, shrink: float) -> tuple[float, str]:
        width = table.fan_in
        if table.role == "head":
            # After a norm, the logit of the token just read is the norm's gain * width * std.
            gains = [boost if op in self.norms else 1.0 for op, boost in self._boosts.items() if op.name in NORMS]
            std = OWN_TOKEN / max(gains) / width if gains else 1 / math.sqrt(width)
            return std * shrink, "tied to the head"
        if table.op and not table.op.body:
            return SCORING_EMBEDDING / math.sqrt(width), "embedding that gives the scores"
        normed = any(op.name in ("layer_norm", "rms_norm") for op in self.trace.used)
        return NORMED_EMBEDDING_STD if normed else EMBEDDING_STD, "embedding"

    def _tied_head_peak(self, trace: Trace) -> float:
        """How far a tied head's top logit lies above its mean logit."""
        tied = {layer.weight for layer in self.layers if layer.kind == "embedding" and layer.role == "head"}
        outputs = [head.out for head in trace.heads if tied.intersection(head.weights)]
        return max((float((logits.amax(-1) - logits.mean(-1)).mean()) for logits in outputs), default=0.0)

    def _is_inserted(self, layer: Layer, op: Op) -> bool:
        """Whether it is square, and a trained layer reads what it gives."""
        is_square = layer.weight.shape[0] == layer.weight.shape[1] * layer.blocks
        if not self.trained or layer.role != "hidden" or not is_square:
            return False
        return any(self.trained.intersection(later.weights) for later in layers_after(op))

    def _share_of_spread(self, head: Op) -> float:
        """A regression head and its features each make up for the root of the targets' spread."""
        return math.sqrt(min(self.spreads.get(head, Spread()).overall, LARGEST_SPREAD))

    @cached_property
    def _by_op(self) -> dict[Op | None, Layer]:
        return {layer.op: layer for layer in self.layers}

    @cached_property
    def _branch_share(self) -> float:
        """Independent branches add up as their root. Beside trained layers, a new branch starts at nothing."""
        return 0.0 if self.trained else 1 / math.sqrt(len(self.ends) or 1)

    @cached_property
    def _head_length(self) -> float:
        if not self.bold:
            return 1.0
        fan_ins = sum(layer.fan_in for layer in self.layers)
        return min(LONGEST_HEAD, max(1.0, HEAD_BUDGET / fan_ins))

    @cached_property
    def _boosts(self) -> dict[Op, float]:
        """A gain for the layer or norm before each head. Adam moves a narrow head slowly if its features are small."""
        boosts: dict[Op, float] = {}
        for head in self.trace.heads if self.bold else ():
            path = _path_to_feeders(head)
            feeders = [op for op in path if op.layer or op.name in NORMS]
            pooled = any(op.name.startswith(POOLS) for op in path)
            sizes = [weight.numel() for weight in head.weights if weight.ndim > 1]
            gain = 1.0
            if len(feeders) == 1 and not pooled and sizes and head.shape:
                width = min(sizes) / head.shape[head.axis]
                gain = min(LARGEST_FEATURES, max(1.0, math.sqrt(WIDE / width)))
            boosts |= dict.fromkeys(feeders, gain * self._share_of_spread(head))
        return boosts


def _path_to_feeders(head: Op) -> list[Op]:
    """The operations before a head, back to and including the nearest layers and norms."""
    return head.ancestors(lambda op: op is head or not (op.layer or op.name in NORMS))[1:]


def _is_one_matrix(layer: Layer) -> bool:
    return layer.kind == "dense" and layer.blocks == 1 and not layer.transposed


def _gives_pairs(layer: Layer | None) -> bool:
    if layer is None or not _is_one_matrix(layer) or layer.role == "head":
        return False
    outputs, _ = layer.shape
    return layer.activation in RECTIFIERS and outputs % 2 == 0


def _make_identity(layer: Layer) -> None:
    if layer.weight.ndim > 2:
        torch.nn.init.dirac_(layer.weight, groups=layer.blocks)
    else:
        torch.nn.init.eye_(layer.weight)
    layer.scheme = "identity"


def _draw_table(table: Layer, std: float) -> None:
    table.weight.normal_(std=std)
    clear_bias(table)  # a tied head's
    table.scheme = f"normal, std {std:.2g}"
