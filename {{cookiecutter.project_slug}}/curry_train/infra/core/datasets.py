"""Helpers for a task's `read`: data sets that build whole batches, and folds."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from .errors import UserError


class Batched(Dataset[Any]):
    """A data set that builds a whole batch at once, which is many times faster than collating examples."""

    def __getitems__(self, indices: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(part[0] for part in self.__getitems__([index]))


def split(strata: np.ndarray, groups: np.ndarray, fold: int, folds: int) -> np.ndarray:
    """Which examples validate: one fold of each stratum, the same for every training seed.

    `groups` gives each example the index of the first one of its group; a group stays on one side.
    """
    if not 0 <= fold < folds or folds < 2:
        raise UserError(f"task.fold must be 0 to {folds - 1} and task.folds at least 2, not {fold} and {folds}")
    generator = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed over its versions
    firsts = generator.permutation(np.unique(groups))
    firsts = firsts[np.argsort(strata[firsts], kind="stable")]
    stratum_sizes = np.bincount(strata[firsts])
    alone = stratum_sizes[strata[firsts]] == 1  # the only example of a class has to train
    validates = np.zeros(len(groups), bool)
    validates[firsts[~alone][fold::folds]] = True
    if not validates.any():
        raise UserError(f"{len(firsts)} distinct examples are too few to set any aside for validation")
    return validates[groups]
