"""Finds where two runs of the same code part ways."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .ops import Op
from .rounding import differ

Watch = Callable[[Op], None]
Run = Callable[[Watch], Any]  # runs the code, and shows each operation to the watcher
Part = Callable[[Tensor], Tensor | None]  # picks what to compare from an output, or None to pass it over


def swap(old: Tensor, new: Tensor) -> Callable[[Tensor], Tensor]:
    """A change for `transform` that replaces one tensor of a batch."""
    return lambda tensor: new if tensor is old else tensor


def first_difference(one: Run, other: Run, part: Part) -> Op | None:
    """The first operation where a part of the output differs between two runs."""
    for (op, before), (_, after) in zip(_outputs(one, part), _outputs(other, part)):
        if differ(before, after):
            return op
    return None


def _outputs(run: Run, part: Part) -> list[tuple[Op, Tensor]]:
    outputs = []

    def watch(op: Op) -> None:
        # Recurrent and attention layers return their output first, and then their state or their weights.
        output = op.out[0] if isinstance(op.out, tuple | list) else op.out
        if not op.learned or not isinstance(output, Tensor):
            return
        values = part(output)
        if values is not None:
            outputs.append((op, values.clone()))

    run(watch)
    return outputs
