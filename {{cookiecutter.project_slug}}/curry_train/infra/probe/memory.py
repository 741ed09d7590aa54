"""An accelerator's memory. Users size their batch to fill it, so an experiment has only what training would take."""

import math

import torch

from .ops import NORMS, Op

# CUDA's allocator takes memory from the card in blocks of at least this size, so less is not worth saving.
NEGLIGIBLE_BYTES = 2**21
BYTES_PER_VALUE = 4
FEWEST_EXAMPLES = 2  # batch norm needs two

# Only CUDA's own allocator raises OutOfMemoryError. MPS and CUDA's libraries say it in a plain RuntimeError.
OUT_OF_MEMORY_SIGNS = ("out of memory", "_STATUS_ALLOC_FAILED")


def is_out_of_memory(failure: BaseException) -> bool:
    if isinstance(failure, torch.OutOfMemoryError):
        return True
    return isinstance(failure, RuntimeError) and any(sign in str(failure) for sign in OUT_OF_MEMORY_SIGNS)


def output_bytes(op: Op) -> int:
    return BYTES_PER_VALUE * math.prod(op.shape)


def least_training_bytes(ops: list[Op]) -> int:
    """What a training step surely holds besides the weights: their gradients, or else what its layers gave."""
    activations = sum(output_bytes(op) for op in ops if op.layer or op.name in NORMS)
    trained = {weight for op in ops for weight in op.weights if weight.requires_grad}
    return max(activations, BYTES_PER_VALUE * sum(weight.numel() for weight in trained))
