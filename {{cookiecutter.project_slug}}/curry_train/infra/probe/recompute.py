"""Computes the end of a traced step again, with some of its tensors replaced and without running the model."""

from collections.abc import Iterable

from torch import Tensor

from ..core.batches import transform
from ..findings import Skip
from .memory import is_out_of_memory
from .ops import Op, tensors_in


class Replay:
    """Call it with a tensor of the traced run to get the one that takes its place."""

    def __init__(self, ops: list[Op], changes: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._new = {id(old): new.clone() for old, new in changes}
        given = set(self._new)
        for op in ops:
            if id(op.out) in given:
                given.remove(id(op.out))  # later operations with this output are in-place ones, and must run
            elif any(id(tensor) in self._new for tensor in tensors_in((*op.args, *op.kwargs.values()))):
                self._run_again(op)

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._new:
            return self._new[id(tensor)]
        return tensor.detach()

    def _run_again(self, op: Op) -> None:
        args, kwargs = transform(self, (op.args, op.kwargs))
        in_place = bool(op.args) and op.out is op.args[0]
        if in_place and id(op.out) not in self._new:  # it must not write into the trace's own tensor
            start = op.out if op.overwritten is None else op.overwritten
            args = (start.detach().clone(), *args[1:])
        try:
            out = op.call(*args, **kwargs)
        except (RuntimeError, IndexError) as failure:
            if is_out_of_memory(failure):
                raise
            raise Skip(f"the loss's {op.name} cannot be computed again on other outputs") from failure
        if out is None:  # an assignment to a slice
            out = args[0]
        for old, new in zip(tensors_in([op.out]), tensors_in([out])):
            self._new[id(old)] = new
