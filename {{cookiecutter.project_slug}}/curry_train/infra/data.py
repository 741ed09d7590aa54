"""The order of the data: a pure function of the seed and the step, so a resumed run reads what an unbroken one would."""

import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from .core.datasets import Batched
from .core.errors import UserError
from .core.seeding import mix, seed_all
from .core.world import World

Collate = Callable[[list[Any]], Any]


def _as_is(batch: Any) -> Any:
    return batch


def loader(
    dataset: Any, batch_size: int, collate: Collate = default_collate, seed: int | None = None
) -> DataLoader[Any]:
    """One plain pass, for preflight and initialization; shuffled if there is a seed."""
    generator = torch.Generator().manual_seed(seed or 0)
    collate = _as_is if isinstance(dataset, Batched) else collate
    return DataLoader(dataset, batch_size, shuffle=seed is not None, collate_fn=collate, generator=generator)


class Reader(Dataset[Any]):
    """Reads batches. Each example's randomness comes from its place in the stream, whichever process reads it."""

    def __init__(self, dataset: Any, collate: Collate, seed: int, workers: int) -> None:
        self.dataset, self.collate, self.seed, self.workers = dataset, collate, seed, workers
        self._epoch, self._order = -1, torch.empty(0)

    def _shuffled(self, start: int, stop: int) -> Tensor:
        """A stretch of the endless stream of epochs. Batches run across their ends, so none is short."""
        epoch, offset = divmod(start, len(self.dataset))
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(mix(self.seed, epoch))
            self._epoch, self._order = epoch, torch.randperm(len(self.dataset), generator=generator)
        indices = self._order[offset : offset + stop - start]
        if len(indices) == stop - start:
            return indices
        return torch.cat([indices, self._shuffled(start + len(indices), stop)])

    def batch(self, start: int, stop: int, shuffled: bool) -> Any:
        indices = self._shuffled(start, stop) if shuffled else torch.arange(start, stop)
        if type(self.dataset) is TensorDataset and self.collate is default_collate:
            return [tensor.index_select(0, indices) for tensor in self.dataset.tensors]
        if isinstance(self.dataset, Batched):
            seed_all(mix(self.seed, start))
            return self.dataset.__getitems__(indices)
        examples = []
        for place, index in enumerate(indices.tolist(), start):
            seed_all(mix(self.seed, place))
            examples.append(self.dataset[index])
        return self.collate(examples)

    def __getitem__(self, parts: list[tuple[int, int, bool]]) -> Any:
        try:
            return [self.batch(*part) for part in parts]
        except UserError as failure:  # as a value, since a worker would bury it in a traceback
            return failure

    def read(
        self, plan: Iterable[list[tuple[int, int, bool]]], device: torch.device
    ) -> Generator[list[Any], None, None]:
        source: Iterable[Any] = map(self.__getitem__, plan)
        if self.workers:
            options = {"pin_memory": device.type == "cuda", "worker_init_fn": _leave_signals_to_parent}
            source = DataLoader(self, None, sampler=plan, num_workers=self.workers, collate_fn=_as_is, **options)  # type: ignore[arg-type]
        for batches in source:
            if isinstance(batches, UserError):
                raise batches
            yield batches

    def steps(self, steps: range, batch_size: int, accumulate: int, world: World) -> Generator[list[Any], None, None]:
        """For each step, this rank's parts of the global batch. Steps count from 1."""
        parts = world.size * accumulate
        if batch_size < parts:
            raise UserError(f"trainer.batch_size, {batch_size}, is too small to split into {parts} parts")
        edges = [batch_size * (world.rank * accumulate + part) // parts for part in range(accumulate + 1)]
        starts = ((step - 1) * batch_size for step in steps)
        return self.read(([(at + a, at + b, True) for a, b in pairwise(edges)] for at in starts), world.device)

    def once(self, batch_size: int, world: World) -> Iterator[tuple[Any, bool]]:
        """This rank's share of one pass, and whether each batch counts. Sharded ranks must all run equally often."""
        total = len(self.dataset)
        starts = [at + world.rank * batch_size for at in range(0, total, world.size * batch_size)]
        plan = [[(at, min(at + batch_size, total), False) if at < total else (0, 1, False)] for at in starts]
        for [batch], at in zip(self.read(plan, world.device), starts):
            yield batch, at < total


def _leave_signals_to_parent(_: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
