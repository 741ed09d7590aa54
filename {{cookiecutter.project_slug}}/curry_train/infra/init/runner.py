"""Traced runs of the user's step on a sample of their data, which change nothing but what the watcher changes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..core.batches import device_of, fields, transform
from ..core.errors import UserError
from ..core.modes import enter_training
from ..core.seeding import seed_all
from ..probe import COSTLY, Step
from ..probe.ops import Op, tensors_in
from ..probe.sandbox import state_kept
from ..probe.scan import Scan
from ..probe.trace import Trace
from .construction import watch_construction
from .copies import update_copies

Watch = Callable[[Op], Any]  # sees each operation as it ends, and may return another output for it

MOST_EXAMPLES = 512  # enough to measure each unit's mean, and to whiten a head


class Runner:
    """Every run has the same batch and the same random draws, so that two runs differ only by the weights."""

    def __init__(self, model: nn.Module, step: Step, data: Iterable[Any]) -> None:
        self.model = model
        self.step = step
        self.data = data
        self.copies: dict[Tensor, Tensor] = {}  # follow their originals as those change
        self.used_as_is: set[Tensor] = set()  # weights that a layer takes with no scaling, masking or normalizing

        if any(map(nn.parameter.is_lazy, model.parameters())):
            # One plain run gives the lazy layers their shapes and their stock start. The survey meets any failure again.
            with watch_construction(), self._trial() as batch, suppress(Exception):
                step(model, batch)

    @cached_property
    def scan(self) -> Scan:
        with state_kept(nn.Module(), None, self.data):
            scan = Scan(self.data, "training")
        if not scan.batches:
            raise UserError("the training data yields no batches")
        return scan

    @cached_property
    def batch(self) -> Any:
        return self.scan.batches[0]

    def run(self, watch: Watch | None = None) -> Trace:
        @torch.no_grad()
        def watch_and_follow(op: Op) -> Any:
            if op.layer:
                self.used_as_is.update(weights_given(op))
            replacement = watch(op) if watch else None
            if replacement is not None and self.copies:
                changed = set(op.weights)
                update_copies({copy: original for copy, original in self.copies.items() if original in changed})
            return replacement

        update_copies(self.copies)
        with self._trial() as batch:
            trace = Trace(self.model, batch, watch_and_follow, samples=False)
            return trace.record(lambda: self.step(self.model, batch))

    @contextmanager
    def _trial(self) -> Iterator[Any]:
        """Yields a copy of the batch, with the model as it trains."""
        batch = transform(lambda tensor: tensor.to(device_of(self.model), copy=True), self.batch)
        with state_kept(self.model, self.step, None), torch.enable_grad():  # the step may take gradients itself
            seed_all(0)
            enter_training(self.model)
            yield batch

    def survey(self) -> Trace:
        """The first run. A cheap model gets a larger batch from here on, for steadier statistics."""
        first = self.run()
        larger = self._larger_batch(first) if first.failure is None else None
        if larger is None:
            return first
        self.batch = larger
        second = self.run()
        if second.failure is None:
            return second
        self.batch = self.scan.batches[0]  # the step needs its own batch size
        return first

    def _larger_batch(self, first: Trace) -> Any:
        size = self.scan.sizes[0]
        affordable = int(size * COSTLY / max(first.work, 1))
        if affordable <= size:
            return None
        columns = {}
        for name, tensor in fields(self.batch).items():
            columns[tensor] = self.scan.column(name)
        if any(column is None for column in columns.values()):
            return None  # the batches differ in shape, and cannot be joined
        order = torch.randperm(self.scan.examples, generator=torch.Generator().manual_seed(0))
        rows = order[: min(MOST_EXAMPLES, affordable)]
        return transform(lambda tensor: columns[tensor][rows], self.batch)  # type: ignore[index]


def weights_given(op: Op) -> set[Tensor]:
    """The parameters that an operation takes as they are or as a view, so that it sees a change to them."""
    given = tensors_in((*op.args, *op.kwargs.values()))
    bases = (tensor if tensor._base is None else tensor._base for tensor in given)
    return {tensor for tensor in bases if isinstance(tensor, nn.Parameter)}


def loss_of(trace: Trace) -> float:
    """NaN if the step failed."""
    if trace.failure is not None:
        return float("nan")
    return sum(float(part.detach().float().mean()) for part in fields(trace.result).values())
