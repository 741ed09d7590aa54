"""Epochs turned into steps, which is all that the loop counts."""

import math
from dataclasses import dataclass

from ..core.errors import UserError
from .settings import Interval, TrainerSettings

NO_EPOCHS = "the training stream has no length, so count in steps rather than epochs"


@dataclass
class Timeline:
    settings: TrainerSettings
    steps_per_epoch: float | None  # a stream may have no length

    def __post_init__(self) -> None:
        intervals = (self.settings.log_every, self.settings.validate_every, self.settings.checkpoint_every)
        if "epoch" in intervals and self.steps_per_epoch is None:
            raise UserError(NO_EPOCHS)

    @property
    def max_steps(self) -> int:
        if self.settings.max_epochs is None:
            return self.settings.max_steps
        return self.steps_in(self.settings.max_epochs)

    def steps_in(self, epochs: float) -> int:
        steps = epochs * self._epoch_length()
        return math.ceil(round(steps, 6))  # rounded first, or a float's last bit could add a step

    def epochs_done(self, step: int) -> int:
        return math.floor(round(step / self._epoch_length(), 6))

    def is_due(self, step: int, interval: Interval) -> bool:
        if interval == "epoch":
            return self.epochs_done(step) > self.epochs_done(step - 1)
        return step % interval == 0

    def _epoch_length(self) -> float:
        if self.steps_per_epoch is None:
            raise UserError(NO_EPOCHS)
        return self.steps_per_epoch
