"""The life of a loader's worker processes."""

import atexit
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from .interrupts import REQUEUE_SIGNALS, STOP_SIGNALS


def loader_options(workers: int, device: torch.device) -> dict[str, Any]:
    """For a DataLoader whose data set gives whole batches."""
    return {
        "batch_size": None,
        "collate_fn": as_is,
        "num_workers": workers,
        "pin_memory": device.type == "cuda",
        "worker_init_fn": _leave_signals_to_the_parent,
        "generator": torch.Generator(),  # or starting it would draw from the global one
    }


def as_is(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_parent(_: int) -> None:
    """Ctrl-C and a cluster's signals reach every process, and the parent needs its workers to finish the step."""
    for number in STOP_SIGNALS + REQUEUE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def running(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """Start a loader, and stop its workers on the way out.

    They ignore the SIGTERM by which Python ends its children at exit, and it would wait on them for ever.
    """
    iterator = iter(loader)
    processes = list(getattr(iterator, "_workers", ()))

    def stop() -> None:
        atexit.unregister(stop)
        if processes:
            iterator._shutdown_workers()  # type: ignore[attr-defined]
        for process in processes:
            process.kill()  # one that is stuck in the data set's code never hears the polite request

    atexit.register(stop)
    try:
        yield iterator
    finally:
        stop()
