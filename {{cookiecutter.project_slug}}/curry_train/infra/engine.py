"""One optimizer step, on any number of processes, that never applies a bad gradient."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from .core.batches import transform
from .core.seeding import mix, seed_all
from .core.world import World, whole
from .options import TrainerOptions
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
        self.unsynced = getattr(self.parallel, "no_sync", nullcontext)
        self.sharded = world.size > 1 and options.strategy == "fsdp"
        self.optimizer = make_optimizer()  # after sharding, which replaces the parameters
        self.scheduler = schedule(self.optimizer, options)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=options.precision == "fp16")
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        saved = model.state_dict()
        self.statistics = [name for name, t in model.named_buffers() if name in saved and t.dtype != torch.bool]
        fused = isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW) and self.optimizer.defaults["fused"]
        self.skips_on_device = fused and not self.sharded and world.device.type == "cuda"  # only there is a wait costly

    def loss(self, batch: Any) -> Tensor:
        device = self.world.device
        if device.type != "cpu":
            batch = transform(lambda t: t.to(device, non_blocking=True), batch)
        if self.options.precision == "fp32":
            return self.task.step(self.runner, batch)
        with torch.autocast(device.type, torch.bfloat16 if self.options.precision == "bf16" else torch.float16):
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
            with self.unsynced() if index < len(batches) else nullcontext():
                loss = self.loss(batch)
                if share != 1:
                    loss = loss * share if share else loss.nan_to_num() * 0  # the mean of no labels is NaN
                self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def remember_statistics(self) -> Callable[[Tensor | bool], None]:
        """Returns a function that puts the running statistics back, if its argument is true."""
        before = {name: self.model.get_buffer(name).clone() for name in self.statistics}

        def restore(wanted: Tensor | bool) -> None:
            for name, old in before.items():
                now = self.model.get_buffer(name)
                torch.where(torch.as_tensor(wanted, device=now.device), old, now, out=now)

        return restore

    def step(self, step: int, batches: list[Any]) -> tuple[Tensor, Tensor]:
        """Returns this rank's loss and the gradient norm, still on the device. Skipped if either is not finite."""
        restore_statistics = self.remember_statistics()
        loss = self.backward(step, batches)
        self.scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norms = torch._foreach_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        norm = whole(torch.linalg.vector_norm(torch.stack(norms)))
        health = norm + loss if self.world.size == 1 else norm  # ranks have to agree, and share only the gradient
        clip = self.options.clip or math.inf
        if self.skips_on_device:  # through the two attributes by which GradScaler steers fused Adam
            restore_statistics(bad := ~health.isfinite())
            vars(self.optimizer).update(found_inf=bad.float(), grad_scale=(norm.float() / clip).clamp_(min=1))
            self.optimizer.step()
        elif math.isfinite(health):
            if (excess := float(norm) / clip) > 1:
                torch._foreach_div_(gradients, excess)
            self.optimizer.step()
        else:
            restore_statistics(True)
        self.scaler.update()
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # a skipped step is no reason for a warning
        self.scheduler.step()
        return loss, norm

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
                for key in [key for key, moment in moments.items() if moment.shape == p.shape]:
                    moments[key] = distribute_tensor(moments[key], p.device_mesh, p.placements)
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for group, factor in zip(self.optimizer.param_groups, self.scheduler.lr_lambdas):  # max_steps may have grown
            group["lr"] = group["initial_lr"] * factor(self.scheduler.last_epoch)
