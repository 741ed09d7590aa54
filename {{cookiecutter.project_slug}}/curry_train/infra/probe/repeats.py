"""How often the training data gives the same example again."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from numbers import Integral

from torch.utils.data import DataLoader, IterableDataset

from .experiments import Probe, measurement

FEW_VALUES = 4  # an example with no more distinct values than this has twins by chance


@dataclass(frozen=True)
class Repeats:
    draws: int
    distinct: int
    reachable: float  # how many distinct ones endless drawing would give


def _repeats(draws: Iterable[Hashable]) -> Repeats:
    counts = Counter(draws)
    seen = Counter(counts.values())
    # Chao's estimate: many that were seen once, against few that were seen twice, mean many more to come.
    # So a sampler that repeats the rare classes on purpose is still seen to reach all of the common one.
    unseen = seen[1] * (seen[1] - 1) / (2 * (seen[2] + 1))
    return Repeats(counts.total(), len(counts), len(counts) + unseen)


@measurement
def example_keys(probe: Probe) -> list[int]:
    """A hash of each training example that was read, in order."""
    return probe.train.fingerprints(list(probe.train.fields[0]))


@measurement
def repeated_examples(probe: Probe) -> Repeats:
    return _repeats(example_keys(probe))


@measurement
def repeated_indices(probe: Probe) -> Repeats | None:
    """What the sampler draws, if the data is a loader that reads by number."""
    loader = probe.train_data
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    indices = list(itertools.islice(loader.sampler, probe.train.examples))
    if not all(issubclass(kind, Integral) for kind in set(map(type, indices))):
        return None
    return _repeats(indices)


def draws_with_replacement(probe: Probe) -> bool:
    drawn = repeated_indices(probe)
    return drawn is not None and drawn.distinct < drawn.draws


@measurement
def examples_are_varied(probe: Probe) -> bool:
    """Whether two examples would hardly ever be equal by chance."""
    examples = (tensor[0] for tensor in probe.train.fields[0].values() if tensor.ndim > 1 and len(tensor))
    return any(len(example.cpu().unique()) > FEW_VALUES for example in examples)


@measurement
def streamed_by_every_worker(probe: Probe, workers: int) -> bool:
    """Whether each example comes once from each worker."""
    keys = example_keys(probe)
    if not keys:
        return False
    # The workers take turns, so unshuffled copies of a stream give the same batch twice running.
    size = probe.train.sizes[0]
    if keys[:size] == keys[size : 2 * size]:
        return True
    if not probe.train.complete or not examples_are_varied(probe):
        return False
    return all(count % workers == 0 for count in Counter(keys).values())
