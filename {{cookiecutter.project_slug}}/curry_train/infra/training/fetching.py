"""Indices turned into a batch. An example's randomness comes from its place in the run, whichever process reads it."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from ..core.datasets import Batched
from ..core.seeding import NUMPY_SEED_LIMIT, mix, seed_all
from .lookups import looked_up

Collate = Callable[[list[Any]], Any]
BAIT_SEED = 0


@dataclass(frozen=True)
class GlobalGenerator:
    seed: Callable[[int], Any]
    has_moved: Callable[[], bool]  # since it was given BAIT_SEED


def _global_generators() -> dict[str, GlobalGenerator]:
    python_next = random.Random(BAIT_SEED).random()
    numpy_next = np.random.RandomState(BAIT_SEED).random()
    torch_state = torch.Generator().manual_seed(BAIT_SEED).get_state()
    return {
        "python": GlobalGenerator(random.seed, lambda: random.random() != python_next),
        "numpy": GlobalGenerator(
            lambda seed: np.random.seed(seed % NUMPY_SEED_LIMIT), lambda: np.random.random() != numpy_next
        ),
        "torch": GlobalGenerator(
            torch.default_generator.manual_seed, lambda: not torch.get_rng_state().equal(torch_state)
        ),
    }


GENERATORS = _global_generators()


class Fetcher:
    """Seeding for each example costs more than reading a simple one, so it seeds only the generators in use.

    The others are set as bait. If one of them has moved after a batch, that batch is read again, seeded. The result
    is always what seeding everything would have given.
    """

    def __init__(self, dataset: Any, collate: Collate, seed: int) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seed = seed
        self.in_use: list[str] = []
        self.may_look_up = collate is default_collate

    def fetch(self, place: int, indices: Tensor) -> Any:
        """`place` is the number of examples that the run has read before these."""
        whole, rows = _through_subsets(self.dataset, indices)
        if type(whole) is TensorDataset and self.collate is default_collate:
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in whole.tensors]
        if isinstance(whole, Batched):
            seed_all(mix(self.seed, place))
            return whole.__getitems__(rows)
        if hasattr(whole, "__getitems__"):  # it has its own way of reading a batch
            self.may_look_up = False
        while True:
            baits = [name for name in GENERATORS if name not in self.in_use]
            for name in baits:
                GENERATORS[name].seed(BAIT_SEED)
            if self.may_look_up:
                batch = looked_up(whole, rows)
            else:
                batch = self.collate(self._examples(place, indices.tolist()))
            taken = [name for name in baits if GENERATORS[name].has_moved()]
            lookup_failed = self.may_look_up and batch is None
            if not taken and not lookup_failed:
                return batch
            self.in_use += taken
            self.may_look_up = False  # it does more than look up, so it is read by example from here on

    def _examples(self, first_place: int, indices: list[int]) -> list[Any]:
        dataset = self.dataset
        if not self.in_use:
            if hasattr(dataset, "__getitems__"):  # as a DataLoader would; Hugging Face's data sets have it
                return dataset.__getitems__(indices)
            return [dataset[index] for index in indices]
        seeders = [GENERATORS[name].seed for name in self.in_use]
        examples = []
        for place, index in enumerate(indices, first_place):
            seed = mix(self.seed, place)
            for seeder in seeders:
                seeder(seed)
            examples.append(dataset[index])
        return examples


def _through_subsets(dataset: Any, indices: Tensor) -> tuple[Any, Tensor]:
    """The data set that `random_split` or `Subset` was given, and the same examples' indices in it."""
    while type(dataset) is Subset:
        chosen = [int(dataset.indices[index]) for index in indices.tolist()]
        dataset = dataset.dataset
        indices = torch.tensor([index + len(dataset) if index < 0 else index for index in chosen])
    return dataset, indices
