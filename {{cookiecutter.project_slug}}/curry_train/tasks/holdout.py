"""Setting examples aside: a fold to validate on, and on request a share to test on."""

import numpy as np

from curry_train.infra.task import UserError, split

LARGEST_TEST_SHARE = 0.5


def require_test_share(test: float) -> None:
    if not 0 <= test <= LARGEST_TEST_SHARE:
        raise UserError(f"task.test is a share of the data, from 0 to {LARGEST_TEST_SHARE}, not {test}")


def stratified_parts(strata: np.ndarray, groups: np.ndarray, fold: int, folds: int, test: float) -> list[np.ndarray]:
    """Masks of the training and the validation examples, and of the test examples if `test` is above 0.

    Each stratum, such as a class, is shared out evenly. `groups` gives each example the index of the first one of its
    group, and a group stays in one part. The test examples are the same for every fold.
    """
    require_test_share(test)
    if not test:
        validates = split(strata, groups, fold, folds)
        return [~validates, validates]

    tests = stratified_share(strata, groups, test)
    index_among_rest = np.cumsum(~tests) - 1
    validates = np.zeros_like(tests)
    validates[~tests] = split(strata[~tests], index_among_rest[groups[~tests]], fold, folds)
    return [~validates & ~tests, validates, tests]


def stratified_share(strata: np.ndarray, groups: np.ndarray, share: float) -> np.ndarray:
    """A mask of that share of the groups in each stratum, the same for every training seed."""
    generator = np.random.RandomState(1)  # NumPy keeps this generator's stream fixed over its versions
    firsts = generator.permutation(np.unique(groups))
    firsts = firsts[np.argsort(strata[firsts], kind="stable")]
    stratum_sizes = np.bincount(strata[firsts])
    firsts = firsts[stratum_sizes[strata[firsts]] > 1]  # the only example of a class has to train

    count = round(share * len(firsts))
    if count == 0:
        raise UserError(f"task.test={share} is too small a share to set any example aside")
    evenly_spaced = (np.arange(count) + 0.5) * len(firsts) / count
    return np.isin(groups, firsts[evenly_spaced.astype(int)])
