"""The one way into a task's code. Training, validation, init and preflight all pass through it."""

from collections.abc import Callable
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
        with torch.autocast(self.device.type, HALF_PRECISIONS[self.precision]):
            return function(model, batch)
