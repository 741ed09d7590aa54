"""Telling whether tensors are the same as some seen earlier, without keeping those."""

import zlib
from typing import Any

import torch

from .batches import fields, transform


def checksum(value: Any) -> int:
    """Of the bytes of every tensor in a batch, or of one tensor."""
    total = 0
    for tensor in fields(value).values():
        if tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            content = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            total = zlib.crc32(content.view(torch.uint8).numpy().data, total)
    return total


def mark_of(batch: Any) -> int:
    """Equal for equal batches, even for one of raw texts, which has no tensor."""
    return checksum(batch) or zlib.crc32(ascii(batch).encode())


def same_values(one: Any, other: Any) -> bool:
    """For plain values that may hold tensors, which == cannot compare."""
    return repr(transform(checksum, one)) == repr(transform(checksum, other))
