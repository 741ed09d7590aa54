"""Traced runs of the user's step on a sample of their data, which change nothing but what the watcher changes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..core.batches import device_of, fields, transform
from ..core.errors import UserError
from ..core.seeding import random_state_kept, seed_all
from ..probe import COSTLY, Step
from ..probe.sandbox import sandbox
from ..probe.scan import Scan
from ..probe.trace import Op, Trace
from .calibrate import Run

EXAMPLES = 512


def prepare(model: nn.Module, data: Iterable[Any], step: Step) -> tuple[Scan, Run]:
    with sandbox(nn.Module(), None, data):
        scan = Scan(data, "training")
    if not scan.batches:
        raise UserError("the training data yields no batches")
    batch = scan.batches[0]

    def run(watch: Callable[[Op], Any] | None) -> Trace:
        given = transform(lambda t: t.to(device_of(model), copy=True), batch)
        modes = {module: module.training for module in model.modules()}
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
        try:
            with random_state_kept(), torch.enable_grad():  # the step may take gradients itself
                seed_all(0)
                if not model.training:
                    model.train()
                if any(map(nn.parameter.is_lazy, model.parameters())):
                    step(model, transform(Tensor.clone, given))
                return Trace(model, given, watch and torch.no_grad()(watch), False).record(lambda: step(model, given))
        finally:
            for module, mode in modes.items():
                module.training = mode
            for buffer, values in buffers:
                buffer.copy_(values)

    with torch.no_grad():
        first = run(None)
        affordable = int(scan.sizes[0] * COSTLY / max(first.work, 1))
        columns = {id(t): column for name, t in fields(batch).items() if (column := scan.column(name)) is not None}
        if not first.failure and affordable > scan.sizes[0] and len(columns) == len(fields(batch)):
            order = torch.randperm(scan.examples, generator=torch.Generator().manual_seed(0))
            rows = order[: min(EXAMPLES, affordable)]
            batch = transform(lambda t: columns[id(t)][rows], batch)
            if run(None).failure:  # the step needs its own batch size
                batch = scan.batches[0]
    return scan, run
