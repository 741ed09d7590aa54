"""The order of the training data. It is a pure function of the seed, so a resumed run reads what an unbroken one would."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..core.errors import UserError
from ..core.seeding import mix, random_state_kept, seed_all

BATCHES_SORTED_TOGETHER = 50  # enough to find examples of one length, and few enough that batches vary by epoch


class Order(Protocol):
    @property
    def steps_per_epoch(self) -> float: ...

    def batches(self, after_step: int) -> Iterator[tuple[int, Tensor]]:
        """For each later step, without end: how many examples came before it, and the indices of its own."""
        ...


class Shuffled:
    """Each epoch is a new permutation or, with weights, a new draw. Batches run across its end, so none is short."""

    def __init__(self, count: int, batch_size: int, seed: int, weights: Tensor | None = None) -> None:
        self.count = count
        self.batch_size = batch_size
        self.seed = seed
        self.weights = weights

    @property
    def steps_per_epoch(self) -> float:
        return self.count / self.batch_size

    def batches(self, after_step: int) -> Iterator[tuple[int, Tensor]]:
        place = after_step * self.batch_size
        epoch, offset = divmod(place, self.count)
        waiting = self._epoch(epoch)[offset:]
        while True:
            while len(waiting) < self.batch_size:
                epoch += 1
                waiting = torch.cat([waiting, self._epoch(epoch)])
            yield place, waiting[: self.batch_size]
            waiting = waiting[self.batch_size :]
            place += self.batch_size

    def _epoch(self, epoch: int) -> Tensor:
        generator = torch.Generator().manual_seed(mix(self.seed, epoch))
        if self.weights is None:
            return torch.randperm(self.count, generator=generator)
        # torch.multinomial would do, but it takes no more than 2**24 weights.
        edges = self.weights.cumsum(0)
        draws = torch.rand(self.count, generator=generator, dtype=edges.dtype) * edges[-1]
        return torch.searchsorted(edges, draws, right=True)


class Sampled:
    """The batches of a batch sampler, which is seeded and read anew for each epoch."""

    def __init__(self, sampler: Iterable[Sequence[int]], seed: int) -> None:
        if isinstance(sampler, Iterator):
            raise UserError("`batch_sampler` must return something that can be read for every epoch, not an iterator")
        self.sampler = sampler
        self.seed = seed
        self._first_epoch = self._read(0)

    @property
    def steps_per_epoch(self) -> float:
        return len(self._first_epoch)

    def batches(self, after_step: int) -> Iterator[tuple[int, Tensor]]:
        # Epochs may differ in length, so the only way to a step is through those before it.
        return itertools.islice(self._from_the_start(), after_step, None)

    def _from_the_start(self) -> Iterator[tuple[int, Tensor]]:
        place = 0
        for epoch in itertools.count():
            for indices in self._read(epoch) if epoch else self._first_epoch:
                yield place, indices
                place += len(indices)

    def _read(self, epoch: int) -> list[Tensor]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        with random_state_kept():
            seed_all(mix(self.seed, epoch))
            batches = [torch.as_tensor(indices) for indices in self.sampler]
        if not batches or any(indices.ndim != 1 or not len(indices) for indices in batches):
            raise UserError("a batch sampler must yield lists of indices, and at least one")
        return batches


class ByLength:
    """A batch sampler that puts examples of like length together, so that little of a batch is padding."""

    def __init__(self, lengths: Tensor, batch_size: int) -> None:
        self.lengths = lengths
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[list[int]]:
        count = len(self.lengths)
        order = torch.randperm(count)
        # A few examples are read twice, so that the last batch is whole.
        padded_count = math.ceil(count / self.batch_size) * self.batch_size
        order = order[torch.arange(padded_count) % count]
        batches: list[Tensor] = []
        for pool in order.split(BATCHES_SORTED_TOGETHER * self.batch_size):
            by_length = pool[self.lengths[pool].argsort(stable=True)]
            batches += by_length.split(self.batch_size)
        for position in torch.randperm(len(batches)):
            yield batches[position].tolist()


def balancing_weights(labels: Tensor) -> Tensor:
    """Weights under which every class is drawn equally often."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    return 1 / counts[classes].double()


def checked_weights(weights: object, count: int) -> Tensor:
    values = torch.as_tensor(weights).cpu().double()
    if values.shape != (count,):
        raise UserError(f"`sample_weights` must give one weight for each of {count} examples, not {list(values.shape)}")
    if not values.isfinite().all() or values.min() < 0 or not values.any():
        raise UserError("`sample_weights` must be finite, 0 or more, and not all 0")
    return values
