"""One optimizer step, on any number of processes, that never waits for the device and never applies a bad gradient."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from .batches import transform
from .data import mix
from .distributed import World, whole
from .options import TrainerOptions
from .probe.sandbox import seed_all
from .task import Task


def schedule(optimizer: Optimizer, options: TrainerOptions) -> LambdaLR:
    warmup = min(options.warmup_steps, options.max_steps // 10)

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        left = max(1, options.max_steps - step) / (options.max_steps - warmup)
        return {"cosine": math.sin(left * math.pi / 2) ** 2, "linear": left, "none": 1.0}[options.decay]

    return LambdaLR(optimizer, factor)


class Engine:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        make_optimizer: Callable[[], Optimizer],
        options: TrainerOptions,
        world: World,
        seed: int,
    ) -> None:
        self.task, self.model, self.options, self.world, self.seed = task, model, options, world, seed
        if not model.training:
            model.train()
        self.parallel = world.spread(model, options.strategy, options.unused_parameters)
        self.runner: Any = torch.compile(self.parallel) if options.compile else self.parallel
        self.sharded = world.size > 1 and options.strategy == "fsdp"
        self.optimizer = make_optimizer()  # after sharding, which replaces the parameters
        self.scheduler = schedule(self.optimizer, options)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=options.precision == "fp16")
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        saved = model.state_dict()
        self.statistics = [name for name, t in model.named_buffers() if name in saved and t.dtype != torch.bool]
        fused = isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW) and self.optimizer.defaults["fused"]
        self.skips_on_device = fused and not self.sharded and world.device.type != "mps"

    def loss(self, batch: Any) -> Tensor:
        batch = (
            batch
            if self.world.device.type == "cpu"
            else transform(lambda t: t.to(self.world.device, non_blocking=True), batch)
        )
        if self.options.precision == "fp32":
            return self.task.step(self.runner, batch)
        with torch.autocast(
            self.world.device.type, torch.bfloat16 if self.options.precision == "bf16" else torch.float16
        ):
            return self.task.step(self.runner, batch)

    def shares(self, batches: list[Any]) -> list[float]:
        """Each part's weight, so that the parts of all ranks add up to the mean over the whole batch."""
        if len(batches) == self.world.size == 1:
            return [1.0]
        counts = [self.task.count(batch) for batch in batches]
        total = float(self.world.sum(torch.tensor(float(sum(counts)), dtype=torch.float64)))
        return [count * self.world.size / (total or 1) for count in counts]  # the ranks' gradients are averaged

    def backward(self, step: int, batches: list[Any]) -> Tensor:
        seed_all(mix(self.seed, step, self.world.rank))  # so no random state has to be saved
        for p in self.parameters:
            p.grad = None
        losses = []
        for index, (batch, share) in enumerate(zip(batches, self.shares(batches)), 1):
            with self._unsynced() if index < len(batches) else nullcontext():
                loss = self.loss(batch)
                if share != 1:
                    loss = loss * share if share else loss.nan_to_num() * 0  # the mean of no labels is NaN
                self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def _unsynced(self) -> AbstractContextManager[Any]:
        return getattr(self.parallel, "no_sync", nullcontext)()

    @contextmanager
    def statistics_kept(self) -> Iterator[list[Tensor]]:
        """Restore the running statistics where the condition that the block appends holds."""
        before, spoiled = [self.model.get_buffer(name).clone() for name in self.statistics], list[Tensor]()
        yield spoiled
        for name, old in zip(self.statistics, before):
            torch.where(spoiled[0], old, new := self.model.get_buffer(name), out=new)

    def step(self, step: int, batches: list[Any]) -> Tensor:
        """Returns this rank's loss and the gradient norm, still on the device. The norm is NaN if the step was skipped."""
        with self.statistics_kept() as spoiled:
            loss = self.backward(step, batches).float()
            self.scaler.unscale_(self.optimizer)
            gradients = [
                p.grad.coalesce().values() if p.grad.is_sparse else p.grad
                for p in self.parameters
                if p.grad is not None
            ]
            norm = whole(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))).float()
            if self.world.size == 1:  # elsewhere the ranks have to agree, and only the gradient is shared
                norm = norm + 0 * loss
            spoiled.append(bad := ~norm.isfinite())
        excess = (norm / self.options.clip).clamp_(min=1) if self.options.clip else None
        if self.skips_on_device:
            vars(self.optimizer).update(found_inf=bad.float(), grad_scale=excess)  # how GradScaler steers fused Adam
            self.optimizer.step()
        elif not bad:
            for p in self.parameters if excess is not None and excess > 1 else ():
                if p.grad is not None:
                    p.grad.div_(float(excess))  # type: ignore[arg-type]
            self.optimizer.step()
        self.scaler.update()
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # a skipped step is no reason for a warning
        self.scheduler.step()
        return torch.stack([loss.view(()), norm])

    def settle(self) -> None:
        """Make the ranks alike around a validation: the same running statistics, and every shard back in place."""
        for buffer in self.model.buffers() if self.world.size > 1 else ():
            torch.distributed.broadcast(buffer, 0)
        for module in self.model.modules() if self.sharded else ():
            getattr(module, "reshard", lambda: None)()

    def state(self) -> dict[str, Any]:
        """Whole and on the CPU, so that it loads on any number of processes."""
        self.settle()
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        return {name: transform(lambda t: whole(t).cpu(), part.state_dict()) for name, part in parts.items()}  # type: ignore[attr-defined]

    def restore(self, state: dict[str, Any]) -> None:
        """All but the weights, which are loaded before the model is sharded."""
        if self.sharded:
            from torch.distributed.tensor import distribute_tensor

            for index, moments in state["optimizer"]["state"].items():
                p: Any = self.parameters[index]
                moments |= {
                    k: distribute_tensor(t, p.device_mesh, p.placements)
                    for k, t in moments.items()
                    if t.shape == p.shape
                }
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for group, factor in zip(self.optimizer.param_groups, self.scheduler.lr_lambdas):  # max_steps may have grown
            group["lr"] = group["initial_lr"] * factor(self.scheduler.last_epoch)
