"""Telling whether tensors are the same as some seen earlier, without keeping those."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .batches import fields, transform


def checksum(value: Any) -> int:
    """Of the bytes of every tensor in a batch, or of one tensor."""
    total = 0
    for tensor in fields(value).values():
        if tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            content = tensor.detach().cpu().flatten()
            if content.stride() != (1,):
                content = content.clone(memory_format=torch.contiguous_format)
            total = zlib.crc32(content.view(torch.uint8).numpy().data, total)
    return total


def mark_of(batch: Any) -> int:
    """Equal for equal batches. It counts their raw texts and numbers as well as their tensors."""
    return zlib.crc32(ascii(list(_plain_values(batch))).encode(), checksum(batch))


def _plain_values(value: Any) -> Iterator[Any]:
    """Any other object is left out, since its text may hold its address."""
    if isinstance(value, str | bytes | int | float):
        yield value
    elif isinstance(value, np.ndarray):
        yield value.tolist() if value.dtype.hasobject else zlib.crc32(value.tobytes())
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _plain_values(part)


def same_values(one: Any, other: Any) -> bool:
    """For plain values that may hold tensors, which == cannot compare."""
    return repr(transform(checksum, one)) == repr(transform(checksum, other))
