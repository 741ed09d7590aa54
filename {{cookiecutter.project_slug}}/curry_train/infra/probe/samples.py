"""Small copies of what passes through an operation, which stay when the trace lets go of the activations.

They are kept on the host, since a deep model has many.
"""

import weakref
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from .ops import NORMS, Op

ATTENTION = "scaled_dot_product_attention"
SAMPLED = NORMS | {"sigmoid", "tanh", "softmax", ATTENTION}  # besides the layers

# A sample has about this many values, within these numbers of rows.
SAMPLE_VALUES = 2**17
MOST_ROWS = 512
LEAST_ROWS = 32

MOST_POSITIONS = 64  # of attention
MOST_EXAMPLES = 64  # of a layer's input
INPUT_VALUES = 1024  # for each of those examples


def sample_output(op: Op, output: Tensor) -> None:
    """Set the operation's `sample`, and have a backward pass set its `gradient`."""
    if op.name == ATTENTION and len(op.args) > 1:
        op.sample = _attention_weights(op)
        return
    op.sample = as_rows(output, op.axis)
    if output.requires_grad:
        output.register_hook(partial(_sample_gradient, weakref.ref(op)))  # weak, since the op holds the output


def sample_input(layer: Op, given: Tensor) -> None:
    if not given.is_floating_point() or given.ndim < 2 or given.layout != torch.strided:
        return
    values = given.detach()[:MOST_EXAMPLES].flatten(1)
    stride = values.shape[1] // INPUT_VALUES | 1  # odd, so that it does not keep to a few columns
    layer.incoming = values[:, ::stride].to("cpu", torch.float32, copy=True)


def _sample_gradient(reference: weakref.ref[Op], gradient: Tensor | None) -> None:
    op = reference()
    if op is not None and gradient is not None:
        op.gradient = as_rows(gradient, op.axis)


def _attention_weights(op: Op) -> Tensor:
    """The first head's weights as [queries, keys], which the fused kernel never hands out."""
    queries, keys = map(_first_head, op.args[:2])
    scale = op.kwargs.get("scale") or queries.shape[1] ** -0.5
    return (queries @ keys.T * scale).float().softmax(1).cpu()


def _first_head(values: Tensor) -> Tensor:
    heads = values.detach().reshape(-1, *values.shape[-2:])
    return heads[0, :MOST_POSITIONS].float()


def as_rows(tensor: Tensor, axis: int) -> Tensor:
    """A copy as [rows, units], with the same rows for every tensor of this shape."""
    units = tensor.shape[axis]
    values = torch.atleast_2d(tensor.detach().movedim(axis, -1))
    count = values.numel() // units
    keep = max(LEAST_ROWS, min(MOST_ROWS, SAMPLE_VALUES // units))
    if count <= keep:
        return values.reshape(count, units).to("cpu", torch.float32, copy=True)
    return values[_chosen_rows(values.shape[:-1], keep)].to("cpu", torch.float32)


@lru_cache(maxsize=32)
def _chosen_rows(shape: torch.Size, keep: int) -> tuple[Tensor, ...]:
    """An index for each axis, since to flatten a convolution's output would copy all of it."""
    rows = torch.randint(shape.numel(), (keep,), generator=torch.Generator().manual_seed(0), device="cpu")
    return tuple(map(torch.from_numpy, np.unravel_index(rows.numpy(), shape)))
