"""A model, its data, its loss and its optimizer, put together as one set-up."""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from .examples import Split, digits, images
from .models import convnet, mlp


@dataclass
class Setup:
    """The arguments of one `preflight` call."""

    model: nn.Module
    train_data: Iterable[Any]
    val_data: Iterable[Any] | None
    optimizer: torch.optim.Optimizer
    loss_fn: Callable[[Any, Any], Tensor] | None = None
    step: Callable[[nn.Module, Any], Tensor] | None = None
    scheduler: Any = None
    pretrained: bool | list[str] = False

    def loss(self, batch: Any) -> Tensor:
        if self.step:
            return self.step(self.model, batch)
        return self.loss_fn(self.model(batch[0]), batch[1])


def setup(model: nn.Module, data: Split, loss_fn: Any = None, *, lr: float = 1e-3, **fields: Any) -> Setup:
    """A set-up on (input, target) batches, under AdamW and cross-entropy unless `fields` or `loss_fn` say otherwise."""
    x, y, vx, vy = data
    fields.setdefault("train_data", DataLoader(TensorDataset(x, y), 64, shuffle=True))
    fields.setdefault("val_data", DataLoader(TensorDataset(vx, vy), 64))
    if "optimizer" not in fields:
        fields["optimizer"] = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr)
    if "step" not in fields:
        fields["loss_fn"] = loss_fn or nn.CrossEntropyLoss()
    return Setup(model, **fields)


def stepped(model, train_data, step, val_data=None, lr=1e-3):
    """A set-up on data of any form, which `step(model, batch)` turns into a loss."""
    return Setup(model, train_data, val_data, torch.optim.AdamW(model.parameters(), lr), step=step)


def unlabelled(model, step, scale=None):
    """A set-up whose batches are digits alone."""
    x, _, vx, _ = digits(scale)
    return stepped(model, DataLoader(x, 64, shuffle=True), step, DataLoader(vx, 64))


def keyed(model, data, step, **fields):
    """A set-up whose batches are {"x": ..., "y": ...}."""
    x, y, vx, vy = data
    fields.setdefault("train_data", DataLoader([{"x": a, "y": b} for a, b in zip(x, y)], 48, shuffle=True))
    fields.setdefault("val_data", DataLoader([{"x": a, "y": b} for a, b in zip(vx, vy)], 48))
    return setup(model, data, step=step, **fields)


def classify(model, batch):
    """The usual step for `keyed` batches."""
    return F.cross_entropy(model(batch["x"]), batch["y"])


def from_columns(model, columns, step):
    """A set-up on dict batches; each column is a (training, validation) pair."""

    def loader(part):
        examples = [dict(zip(columns, row)) for row in zip(*(pair[part] for pair in columns.values()))]
        return DataLoader(examples, 64, shuffle=part == 0)

    return Setup(model, loader(0), loader(1), torch.optim.AdamW(model.parameters()), step=step)


def sgd(model, lr=0.05, **options):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, **options)


def digits_under(make, schedule=None):
    """The plain digit classifier under the optimizer `make(parameters)`."""
    model = mlp()
    optimizer = make(list(model.parameters()))
    return setup(model, digits(), optimizer=optimizer, scheduler=schedule and schedule(optimizer))


def train(s: Setup, steps: int) -> None:
    done = 0
    while done < steps:
        for batch in s.train_data:
            s.optimizer.zero_grad()
            s.loss(batch).backward()
            s.optimizer.step()
            if s.scheduler:
                s.scheduler.step()
            done += 1
            if done == steps:
                break
    s.optimizer.zero_grad()


@functools.cache
def _trained_mlp() -> nn.Sequential:
    with torch.random.fork_rng():
        torch.manual_seed(99)
        s = setup(mlp(), digits())
        train(s, 150)
    return s.model


def trained_mlp() -> nn.Sequential:
    """A digit classifier that has learned. Every call gives the same weights, and leaves the seed alone."""
    return copy.deepcopy(_trained_mlp())


def fitted_convnet():
    """A `convnet` trained on the spot, so its weights follow the case's seed."""
    s = setup(convnet(), images(), lr=5e-3)
    train(s, 100)
    return s.model
