"""Refuses values that an accelerator checks only inside its kernels.

The CPU raises an ordinary error for them. On CUDA they end the process's use of the card, and MPS may read past the
end in silence. Experiments make up inputs, so they meet such values even in a step that is sound.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .ops import Op, refuse_bad_indices, tensors_in

# These take (tensor, dim, index, ...), and no index that counts from the end.
ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy"}


class KernelGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        if name in RULES and not torch._C._are_functorch_transforms_active():  # inside vmap, there are no values
            given = tensors_in((*args, *kwargs.values()))
            if any(not tensor.is_cpu and not tensor.is_meta for tensor in given):
                RULES[name](Op(name, func, args, kwargs))
        if func is torch._pack_padded_sequence:
            # A user's own loop leaves the lengths on the CPU, as this needs. It was the probe that moved them.
            args = (args[0], args[1].cpu(), *args[2:])
        return func(*args, **kwargs)


def _require_indices(op: Op, indices: Any, lowest: int, count: int) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64) or not indices.numel():
        return
    for extreme in map(int, indices.aminmax()):
        if extreme not in range(lowest, count):
            raise IndexError(f"index {extreme} is out of bounds for {op.name} over an axis of size {count}")


def _along_an_axis(op: Op) -> None:
    tensor = op.argument(0, "input")
    axis = op.argument(1, "dim")
    if isinstance(axis, int) and axis in range(-tensor.ndim, tensor.ndim):
        lowest = -tensor.shape[axis] if op.name == "index_fill" else 0
        _require_indices(op, op.argument(2, "index"), lowest, tensor.shape[axis])


def _take(op: Op) -> None:
    count = op.argument(0, "input").numel()
    _require_indices(op, op.argument(1, "index"), -count, count)


def _subscript(op: Op) -> None:
    tensor = op.argument(0, "input")
    for axis, part in _parts_by_axis(op.argument(1, "indices"), tensor.ndim):
        if isinstance(part, list) and all(type(index) is int for index in part):
            part = torch.tensor(part, device="cpu")
        if axis in range(tensor.ndim):
            _require_indices(op, part, -tensor.shape[axis], tensor.shape[axis])


def _parts_by_axis(subscript: Any, axes: int) -> Iterator[tuple[int, Any]]:
    holds_tensors = isinstance(subscript, list) and any(isinstance(part, Tensor) for part in subscript)
    parts = subscript if isinstance(subscript, tuple) or holds_tensors else (subscript,)
    axis = 0
    for part in parts:
        yield axis, part
        axis += axes - sum(map(_axes_taken, parts)) if part is Ellipsis else _axes_taken(part)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    is_mask = isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)
    return part.ndim if is_mask else 1


def _one_hot(op: Op) -> None:
    classes = op.argument(1, "num_classes", -1)
    _require_indices(op, op.argument(0, "tensor"), 0, classes if classes >= 0 else torch.iinfo(torch.int64).max)


def _require_probabilities(values: Any, name: str) -> None:
    if isinstance(values, Tensor) and not ((values >= 0) & (values <= 1)).all():  # NaN is neither
        raise RuntimeError(f"all elements of {name} should be between 0 and 1")


def _binary_cross_entropy(op: Op) -> None:
    _require_probabilities(op.argument(0, "input"), "input")
    _require_probabilities(op.argument(1, "target"), "target")


def _bernoulli(op: Op) -> None:
    fills_in_place = op.func.__name__.endswith("_")
    _require_probabilities(op.argument(1, "p") if fills_in_place else op.argument(0, "input"), "p")


def _multinomial(op: Op) -> None:
    weights = op.argument(0, "input")
    if not (weights.isfinite().all() and (weights >= 0).all() and (weights.sum(-1) > 0).all()):
        raise RuntimeError("multinomial needs weights that are finite, not negative and not all zero")


RULES = {
    **dict.fromkeys(("embedding", "embedding_bag", "cross_entropy", "nll_loss"), refuse_bad_indices),
    **dict.fromkeys((*ALONG_AN_AXIS, "index_fill"), _along_an_axis),
    **dict.fromkeys(("getitem", "setitem", "index_put"), _subscript),
    "take": _take,
    "one_hot": _one_hot,
    "binary_cross_entropy": _binary_cross_entropy,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
