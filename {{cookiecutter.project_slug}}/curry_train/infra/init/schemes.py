"""The strategies that need no data. Each fills one layer's weight; register your own with `@strategy`."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..core.errors import unknown
from .layers import Layer

Scheme = TypeVar("Scheme", bound=Callable[..., None])
STRATEGIES: dict[str, Callable[..., None]] = {}


def strategy(fill: Scheme) -> Scheme:
    """Make `fill(layer, **options)` available by its name, as a strategy and in rules."""
    STRATEGIES[fill.__name__] = fill
    return fill


def orthonormal(rows: int, columns: int, blocks: int = 1) -> Tensor:
    """[blocks, rows, columns], each block with orthonormal rows or columns."""
    q, r = torch.linalg.qr(torch.randn(blocks, max(rows, columns), min(rows, columns)))
    q = q * r.diagonal(dim1=1, dim2=2).sign()[:, None]
    return q if rows >= columns else q.mT


def _draw(layer: Layer, std: float, distribution: str) -> None:
    if distribution not in ("normal", "uniform"):
        raise unknown("distribution", distribution, ["normal", "uniform"])
    if layer.kind == "recurrent" and "_hh" in layer.name:  # applied at every time step, so it must keep lengths
        layer.write(orthonormal(*layer.shape, layer.blocks))
    elif distribution == "normal":
        layer.weight.normal_(std=std)
    else:
        layer.weight.uniform_(-std * math.sqrt(3), std * math.sqrt(3))


def _gain(layer: Layer, gain: float) -> float:
    """Q, K and V take 1/√2 in place of the gain, which equals Xavier on their packed matrix. Gates take 1."""
    return {"qkv": 1 / math.sqrt(2), "recurrent": 1.0}.get(layer.kind, gain)


@strategy
def xavier(layer: Layer, gain: float = 1.0, distribution: str = "uniform") -> None:
    _draw(layer, _gain(layer, gain) * math.sqrt(2 / (layer.fan_in + layer.fan_out)), distribution)


@strategy
def kaiming(layer: Layer, gain: float = math.sqrt(2), mode: str = "fan_in", distribution: str = "normal") -> None:
    if mode not in ("fan_in", "fan_out"):
        raise unknown("mode", mode, ["fan_in", "fan_out"])
    _draw(layer, _gain(layer, gain) / math.sqrt(getattr(layer, mode)), distribution)


@strategy
def lecun(layer: Layer, distribution: str = "normal") -> None:
    kaiming(layer, 1.0, "fan_in", distribution)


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
    reset = getattr(layer.module, "reset_parameters", None) or getattr(layer.module, "_reset_parameters", None)
    if (reset and not list(layer.module.children())) or isinstance(layer.module, nn.MultiheadAttention):
        reset()  # type: ignore[misc]


STRATEGIES |= {
    f"{fill.__name__}_{distribution}": partial(fill, distribution=distribution)
    for fill in (xavier, kaiming, lecun)
    for distribution in ("uniform", "normal")
}


def clear_bias(layer: Layer) -> None:
    """Zero, but for an LSTM's forget gate, which starts open."""
    if layer.bias is not None:
        layer.bias.zero_()
        if isinstance(layer.module, nn.LSTM | nn.LSTMCell) and "_ih" in layer.name:
            layer.bias.chunk(4)[1].fill_(1.0)
