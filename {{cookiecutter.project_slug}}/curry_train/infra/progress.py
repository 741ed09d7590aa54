"""How a run is going: its recent losses, its best validation, and whether it has to stop."""

import math
import signal
import statistics
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from tqdm import tqdm

from .core.errors import UserError
from .data import Reader
from .engine import Engine
from .options import TrainerOptions
from .watch import first_bad_layer

MOST_BAD_STEPS = 20  # in a row; loss scaling needs up to 16 to find its scale
DIVERGED = 10  # times the first loss
MOST_DIVERGED_STEPS = 50


@dataclass
class Progress:
    """Plain values, which a checkpoint keeps."""

    step: int = 0
    unlogged: list[list[float]] = field(default_factory=list)  # loss and gradient norm, for each good step
    first_loss: float | None = None
    bad_steps: int = 0
    diverged_steps: int = 0
    best: dict[str, float] = field(default_factory=dict)
    best_step: int = 0
    stale: int = 0  # validations since the best

    @property
    def healthy(self) -> bool:
        return not self.diverged_steps

    def out_of(self, patience: int | None) -> bool:
        return patience is not None and self.stale >= patience

    def review(self, pending: list[tuple[Tensor, Tensor]], engine: Engine, data: Reader) -> None:
        """Read the latest steps' results off the device, name any that went wrong, and stop if that persists."""
        own = torch.column_stack([torch.stack(column).float() for column in zip(*pending)])
        results = (engine.world.sum(own) / engine.world.size).tolist()
        for step, (loss, norm) in enumerate(results, self.step - len(pending) + 1):
            if not math.isfinite(loss + norm):
                self.bad_steps += 1
                scaling = engine.scaler.is_enabled() and math.isfinite(loss)
                if self.bad_steps == (MOST_BAD_STEPS if scaling else 1):
                    fault = f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
                    place = first_bad_layer(engine, data, step)
                    if engine.world.rank == 0:
                        tqdm.write(f"warning: step {step} was skipped: {fault}, first at {place}", file=sys.stderr)
                if self.bad_steps >= MOST_BAD_STEPS:
                    first = step - self.bad_steps + 1
                    raise UserError(f"the loss or gradient has not been finite since step {first}")
                continue
            self.bad_steps = 0
            self.unlogged.append([loss, norm])
            self.first_loss = loss if self.first_loss is None else self.first_loss
            self.diverged_steps = self.diverged_steps + 1 if loss > DIVERGED * max(abs(self.first_loss), 1) else 0
            if self.diverged_steps >= MOST_DIVERGED_STEPS:
                figures = f"from {self.first_loss:.3g} to {loss:.3g} at step {step}"
                raise UserError(f"the loss has diverged, {figures}; lower optimizer.lr")
        pending.clear()

    def row(self) -> dict[str, float]:
        """The means since the last row."""
        means, self.unlogged = [statistics.fmean(column) for column in zip(*self.unlogged)], []
        return dict(zip(("train/loss", "train/grad_norm"), means))

    def improved(self, metrics: dict[str, float], options: TrainerOptions) -> bool:
        if better := options.score(metrics) < (options.score(self.best) if self.best else math.inf):
            self.best, self.best_step = metrics, self.step
        self.stale = 0 if better else self.stale + 1
        return better


@contextmanager
def signals_deferred() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C, so that the loop can finish its step and save."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
