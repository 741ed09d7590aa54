"""The processes of one run. With a single process, every method is a plain pass-through."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .batches import transform
from .errors import UserError

T = TypeVar("T")


def pick_device(name: str = "auto") -> torch.device:
    """The named device or, for "auto", the fastest one that this machine has."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind in available if available[kind])
    if not available[name]:
        raise UserError(f"trainer.device is {name}, which this machine does not have")
    if name == "cuda":
        return torch.device(name, int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(name)


@dataclass
class World:
    """Every rank must make the same calls on it, in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    cpu_group: Any = None  # so that agreeing on a number never waits for an accelerator

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, number: float) -> float:
        if self.size == 1:
            return number
        total = torch.tensor(number, dtype=torch.float64)
        dist.all_reduce(total, group=self.cpu_group)
        return float(total)

    def any(self, flag: bool) -> bool:
        return self.sum(flag) > 0

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    def from_main(self, compute: Callable[[], T]) -> T:
        """Run this on rank 0 alone, and give every rank its result. If it raises, the other ranks exit."""
        if self.size == 1:
            return compute()
        if not self.is_main:
            succeeded, result = self._broadcast(None)
            if not succeeded:
                raise SystemExit(1)  # rank 0 shows the cause
            return result
        try:
            result = transform(Tensor.cpu, compute())
        except Exception:
            self._broadcast((False, None))
            raise
        self._broadcast((True, result))
        return result

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, group=self.cpu_group)
        return box[0]


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor, gathered. Every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@contextmanager
def join(device_name: str) -> Iterator[World]:
    """Join the processes that torchrun started, if any. Only rank 0 prints."""
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return

    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store over a restart, and the old addresses in it would hang the new processes.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    world = World(device, rank, size, dist.new_group(backend="gloo"))
    with nullcontext() if world.is_main else redirect_stdout(None):
        yield world
    dist.barrier(world.cpu_group)
    dist.destroy_process_group()
