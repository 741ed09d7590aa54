"""The strategies that need no data. Each fills one layer's weight; register your own with `@strategy`."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..core.errors import unknown
from .layers import Layer

Fill = TypeVar("Fill", bound=Callable[..., None])

STRATEGIES: dict[str, Callable[..., None]] = {}
DISTRIBUTIONS = ("normal", "uniform")
FAN_MODES = ("fan_in", "fan_out")
QKV_GAIN = 1 / math.sqrt(2)  # makes each of Q, K and V equal to Xavier on their packed matrix
RELU_GAIN = math.sqrt(2)
LSTM_GATES = 4  # in torch's order: input, forget, cell, output


def strategy(fill: Fill) -> Fill:
    """Make `fill(layer, **options)` available by its name, as a strategy and in rules."""
    STRATEGIES[fill.__name__] = fill
    return fill


@strategy
def xavier(layer: Layer, gain: float = 1.0, distribution: str = "uniform") -> None:
    std = _gain(layer, gain) * math.sqrt(2 / (layer.fan_in + layer.fan_out))
    _draw(layer, std, distribution)


@strategy
def kaiming(layer: Layer, gain: float = RELU_GAIN, mode: str = "fan_in", distribution: str = "normal") -> None:
    if mode not in FAN_MODES:
        raise unknown("mode", mode, FAN_MODES)
    fan = layer.fan_in if mode == "fan_in" else layer.fan_out
    _draw(layer, _gain(layer, gain) / math.sqrt(fan), distribution)


@strategy
def lecun(layer: Layer, distribution: str = "normal") -> None:
    kaiming(layer, gain=1.0, distribution=distribution)


@strategy
def orthogonal(layer: Layer, gain: float = 1.0) -> None:
    layer.write(orthonormal(*layer.shape, layer.blocks) * _gain(layer, gain))


@strategy
def normal(layer: Layer, std: float = 0.02) -> None:
    layer.weight.normal_(std=std)


@strategy
def uniform(layer: Layer, bound: float = 0.05) -> None:
    layer.weight.uniform_(-bound, bound)


@strategy
def constant(layer: Layer, value: float = 0.0) -> None:
    layer.weight.fill_(value)


@strategy
def zeros(layer: Layer) -> None:
    layer.weight.zero_()


@strategy
def default(layer: Layer) -> None:
    """What the layer's own constructor does."""
    module = layer.module
    if isinstance(module, nn.MultiheadAttention):
        module._reset_parameters()
    elif hasattr(module, "reset_parameters") and not list(module.children()):  # it might reset its children too
        module.reset_parameters()  # type: ignore[operator]


for _fill in (xavier, kaiming, lecun):
    for _distribution in DISTRIBUTIONS:
        STRATEGIES[f"{_fill.__name__}_{_distribution}"] = partial(_fill, distribution=_distribution)


def orthonormal(rows: int, columns: int, blocks: int = 1) -> Tensor:
    """[blocks, rows, columns], each block with orthonormal rows or columns."""
    q, r = torch.linalg.qr(torch.randn(blocks, max(rows, columns), min(rows, columns)))
    q = q * r.diagonal(dim1=1, dim2=2).sign()[:, None]  # QR alone prefers some signs
    return q if rows >= columns else q.mT


def clear_bias(layer: Layer) -> None:
    """Zero, but for an LSTM's forget gate, which starts open."""
    if layer.bias is None:
        return
    layer.bias.zero_()
    if isinstance(layer.module, nn.LSTM | nn.LSTMCell) and layer.input_to_hidden:
        _, forget, _, _ = layer.bias.chunk(LSTM_GATES)
        forget.fill_(1.0)


def _gain(layer: Layer, gain: float) -> float:
    """The gain is for an activation that follows. Attention and recurrent gates bring their own."""
    if layer.kind == "qkv":
        return QKV_GAIN
    if layer.kind == "recurrent":
        return 1.0
    return gain


def _draw(layer: Layer, std: float, distribution: str) -> None:
    if distribution not in DISTRIBUTIONS:
        raise unknown("distribution", distribution, DISTRIBUTIONS)
    if layer.hidden_to_hidden:  # applied at every time step, so it must keep lengths
        layer.write(orthonormal(*layer.shape, layer.blocks))
    elif distribution == "normal":
        layer.weight.normal_(std=std)
    else:
        bound = std * math.sqrt(3)
        layer.weight.uniform_(-bound, bound)
