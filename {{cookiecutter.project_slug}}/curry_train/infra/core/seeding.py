"""The global random generators of Python, NumPy and torch, handled as one."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

SEED_LIMIT = 2**63  # torch takes a signed 64-bit seed
NUMPY_SEED_LIMIT = 2**32
HAS_MPS = torch.backends.mps.is_available()


def mix(*numbers: int) -> int:
    """One seed from several numbers. Python hashes a tuple of integers alike in every process."""
    return hash(numbers) % SEED_LIMIT


def seed_all(seed: int) -> None:
    """Like torch.manual_seed, for Python and NumPy too, and cheap enough to call on every step."""
    random.seed(seed)
    np.random.seed(seed % NUMPY_SEED_LIMIT)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    if HAS_MPS:
        torch.mps.manual_seed(seed)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Whatever is drawn inside, the draws that follow are those that would have come anyway."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        if HAS_MPS:
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield
