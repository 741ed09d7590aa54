"""The processes of one run. With a single process, every method is a plain pass-through."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .attempts import own_store
from .batches import transform
from .console import escape_unprintable
from .errors import UserError, unknown
from .hardware import device_label, failure_to_compute, unseen_gpu

T = TypeVar("T")
DEVICES = ("auto", "cuda", "mps", "cpu")


def pick_device(name: str = "auto") -> torch.device:
    """The named device or, for "auto", the fastest one that works. It warns of a GPU that it has to pass over."""
    if name not in DEVICES:
        raise unknown("device", name, DEVICES)
    if name == "cpu":
        return torch.device("cpu")
    gpu = _gpu(name)
    if gpu is None:
        problem = unseen_gpu()
    elif gpu.type == "mps" and _process_count() > 1:
        problem = "several processes cannot exchange tensors on mps; start one, without torchrun, to use the GPU"
    else:
        problem = failure_to_compute(gpu)
        if problem is None:
            return gpu
        if _process_count() > 1:  # the other ranks' GPUs may work, and they would wait for this one
            raise UserError(problem)
    if name != "auto":
        raise UserError(f"the device is {name}, but {problem or 'this machine does not have one'}")
    if problem and os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"warning: using the CPU, as {problem}", file=sys.stderr)
    return torch.device("cpu")


def _gpu(name: str) -> torch.device | None:
    """This process's, if torch sees one of that kind."""
    if name != "mps" and torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", 0))
        count = torch.cuda.device_count()
        if index >= count:
            raise UserError(f"LOCAL_RANK is {index}, and the GPUs here number {count}; pass --nproc-per-node={count}")
        return torch.device("cuda", index)
    if name != "cuda" and torch.backends.mps.is_available():
        return torch.device("mps")
    return None


def _process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@dataclass
class World:
    """Every rank must make the same calls on it, in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    cpu_group: Any = None  # so that agreeing on a number never waits for an accelerator

    def __str__(self) -> str:
        label = device_label(self.device)
        return label if self.size == 1 else f"{label}, as the first of {self.size} processes"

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
    escape_unprintable()
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if _process_count() == 1:
        yield World(device)
        return

    store, rank, size = next(dist.rendezvous("env://"))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=own_store(store, rank, size), rank=rank, world_size=size)
    world = World(device, rank, size, dist.new_group(backend="gloo"))
    with nullcontext() if world.is_main else redirect_stdout(None):
        yield world
    dist.barrier(world.cpu_group)
    dist.destroy_process_group()
    # Dropping the group waits for its threads. One that is still busy when Python exits aborts the process.
    world.cpu_group = None
