"""The one way into a task's code. Training, validation, init and preflight all pass through it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..core.batches import transform

T = TypeVar("T")
HALF_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Placement:
    """The device and the precision in which the model computes."""

    device: torch.device
    precision: str

    def run(self, function: Callable[[Any, Any], T], model: Any, batch: Any) -> T:
        """Call `function(model, batch)` there."""
        if self.device.type != "cpu":
            batch = transform(lambda tensor: tensor.to(self.device, non_blocking=True), batch)
        if self.precision not in HALF_PRECISIONS:
            return function(model, batch)
        with torch.autocast(self.device.type, HALF_PRECISIONS[self.precision]), _plain_attention():
            return function(model, batch)


@contextmanager
def _plain_attention() -> Iterator[None]:
    """In eval mode nn.Transformer takes a fast path that fails under autocast, and torch avoids it only on CUDA."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
