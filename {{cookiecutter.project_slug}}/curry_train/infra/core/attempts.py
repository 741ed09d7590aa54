"""Keeps the processes of one torchrun attempt apart from what earlier attempts left in its store.

torchrun keeps its store over a restart, and the old addresses in it would hang the new processes. Its restart count
cannot tell the attempts apart, since each agent counts only the failures of its own workers.
"""

import secrets
import time

import torch.distributed as dist

from .errors import UserError, some

POLL_SECONDS = 0.01


def own_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that no earlier attempt has used. Rank 0 names it, and every rank must call this."""
    attempt = _name_attempt(store, size) if rank == 0 else _ask_for_attempt(store, rank)
    return dist.PrefixStore(attempt, store)


def _ask_for_attempt(store: dist.Store, rank: int) -> str:
    question = secrets.token_hex()  # new, so that no old answer fits it
    store.set(f"question/{rank}", question)
    attempt = store.get(f"answer/{question}").decode()
    store.set(f"{attempt}/joined/{rank}", "")
    return attempt


def _name_attempt(store: dist.Store, size: int) -> str:
    """The question in the store may be a dead process's, so it answers until each rank says that it has heard."""
    attempt = secrets.token_hex()
    deadline = time.monotonic() + dist.constants.default_pg_timeout.total_seconds()
    missing = list(range(1, size))
    while missing:
        if time.monotonic() > deadline:
            raise UserError(f"these ranks never joined: {some(map(str, missing))}")
        for rank in missing:
            if store.check([f"question/{rank}"]):
                question = store.get(f"question/{rank}").decode()
                store.set(f"answer/{question}", attempt)
        time.sleep(POLL_SECONDS)
        missing = [rank for rank in missing if not store.check([f"{attempt}/joined/{rank}"])]
    return attempt
