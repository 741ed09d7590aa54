"""Fits the experiments into an accelerator's memory, by giving them fewer examples."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..core.batches import fields, size
from ..findings import Skip
from .experiments import Probe
from .memory import FEWEST_EXAMPLES, NEGLIGIBLE_BYTES, is_out_of_memory, least_training_bytes
from .ops import tensors_in
from .trace import Trace

T = TypeVar("T")

MOST_HELD_SHARE = 0.1  # of training's memory, for what the first trace keeps while other experiments run


def leave_room(probe: Probe) -> None:
    """Halve the batch if the trace keeps much of it, as it does a language model's scores over its vocabulary."""
    if probe.on_accelerator and _is_finite(probe) and _holds_much(probe.trace):
        whole = _examples(probe)
        if not _halve(probe):
            probe.use_examples(whole)


def _is_finite(probe: Probe) -> bool:
    """If not, the example at fault has to stay in the batch."""
    with suppress(Skip):
        return math.isfinite(probe.loss)
    return False


def _holds_much(trace: Trace) -> bool:
    kept = tensors_in(op.out for op in trace.tail)
    sizes = {id(tensor if tensor._base is None else tensor._base): tensor.numel() * tensor.itemsize for tensor in kept}
    batch = sum(tensor.numel() * tensor.itemsize for tensor in fields(trace.batch).values())
    held = sum(sizes.values()) + 2 * batch  # the probe's copy, and the trace's
    return held > max(NEGLIGIBLE_BYTES, MOST_HELD_SHARE * least_training_bytes(trace.ops))


def within_memory(probe: Probe, experiment: Callable[[], T]) -> T:
    """Run it, on fewer examples if it runs out of memory. Later experiments keep to the number that worked."""
    whole = probe.most_examples or probe.train.sizes[0]
    must_shrink = False
    while True:
        try:
            if must_shrink and not _halve(probe):
                break
            return experiment()
        except RuntimeError as failure:
            if not is_out_of_memory(failure):
                raise
        must_shrink = True  # out here, since the exception holds the failed run's tensors
    probe.use_examples(whole)
    raise Skip("there is not enough device memory for it")


def _examples(probe: Probe) -> int:
    return size(probe.shortened(probe.train.batches[0]))


def _halve(probe: Probe) -> bool:
    """Whether the batch can be cut in two, and the step works on the half."""
    half = _examples(probe) // 2
    if half < FEWEST_EXAMPLES:
        return False
    probe.use_examples(half)
    return _examples(probe) == half and probe.attempt.failure is None
