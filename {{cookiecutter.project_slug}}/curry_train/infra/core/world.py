"""The processes of one run. With a single process, every method is a plain pass-through."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..findings import PreflightError
from .batches import transform
from .errors import UserError

T = TypeVar("T")


def pick_device(name: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = next(kind for kind in available if available[kind]) if name == "auto" else name
    if not available[name]:
        raise UserError(f"trainer.device is {name}, which this machine does not have")
    return torch.device(name, int(os.environ.get("LOCAL_RANK", 0))) if name == "cuda" else torch.device(name)


@dataclass
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    host: Any = None  # a group on the CPU, so that agreeing on a number never waits for an accelerator

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values := values.cpu(), group=self.host)
        return values

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.sum(torch.tensor(int(flag))))

    def from_main(self, compute: Callable[[], T]) -> T:
        """Run this on rank 0 alone. Every rank gets its result, or raises its error."""
        if self.size == 1:
            return compute()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = transform(Tensor.cpu, compute())
            except (UserError, PreflightError, OSError) as failure:  # any other ends this process, and so the rest
                outcome[1] = failure
        dist.broadcast_object_list(outcome, group=self.host)
        if outcome[1] is not None:
            raise outcome[1] if self.rank == 0 else SystemExit(1)
        return outcome[0]

    def spread(self, model: nn.Module, strategy: str, unused_parameters: bool) -> nn.Module:
        """Give every rank the weights of rank 0, then wrap or shard the model."""
        if self.size == 1:
            return model
        model.load_state_dict(self.from_main(model.state_dict))
        if strategy == "ddp":
            return nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused_parameters)
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.size,))
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
        for block in reversed([block for stack in stacks for block in stack if list(block.children())]):
            if not isinstance(block, nn.ModuleList | nn.ModuleDict) and all(uses[p] <= 1 for p in block.parameters()):
                fully_shard(block, mesh=mesh)  # tied weights stay with the root
        fully_shard(model, mesh=mesh)
        return model


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor, gathered. Every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@contextmanager
def join(device_name: str) -> Iterator[World]:
    """Join the processes that torchrun started, if any. Only rank 0 prints."""
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if (size := int(os.environ.get("WORLD_SIZE", 1))) == 1:
        yield World(device)
        return
    store, rank, _ = next(dist.rendezvous("env://"))
    # torchrun keeps its store over a restart, and the old addresses in it would hang the new processes.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)
    world = World(device, rank, size, dist.new_group(backend="gloo"))
    if rank == 0:
        yield world
    else:
        with redirect_stdout(None):
            yield world
    dist.barrier(world.host)
    dist.destroy_process_group()
