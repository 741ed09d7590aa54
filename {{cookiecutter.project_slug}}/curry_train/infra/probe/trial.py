"""Short training runs on a copy of the optimizer, so that the user's own never takes a step."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from operator import and_
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

LONGEST_WARMUP = 20_000


def duplicate(optimizer: Optimizer, scheduler: Any = None) -> tuple[Optimizer, Any]:
    """Copies that drive the same parameters. deepcopy alone would drop an optimizer's own attributes."""
    twin = object.__new__(type(optimizer))
    shared = {id(p): p for group in optimizer.param_groups for p in group["params"]} | {id(optimizer): twin}
    for key, value in vars(optimizer).items():
        if key != "step":  # a scheduler's wrapper, bound to the original
            vars(twin)[key] = type(value)() if key.endswith("_hooks") else copy.deepcopy(value, shared)
    return twin, copy.deepcopy(scheduler, shared)


def rates_ahead(optimizer: Optimizer, scheduler: Any) -> list[list[float]]:
    """Each group's learning rate, step by step, until it has stopped rising."""
    optimizer, scheduler = duplicate(optimizer, scheduler)
    rates = [[float(group.get("lr") or 0) for group in optimizer.param_groups]]
    if isinstance(scheduler, ReduceLROnPlateau) or getattr(scheduler, "optimizer", None) is not optimizer:
        return rates
    meant = [bool(group.get("initial_lr", 1)) for group in optimizer.param_groups]  # to start at some point
    for step in range(LONGEST_WARMUP):
        try:
            scheduler.step()
        except (ValueError, TypeError):  # its schedule has ended, or it needs a metric or an epoch
            break
        rates.append([float(group["lr"]) for group in optimizer.param_groups])
        waiting = [not (a or b or c) for a, b, c in zip(rates[0], rates[1], rates[-1])]
        if step >= 20 and not any(map(and_, waiting, meant)) and sum(rates[-1]) <= sum(rates[-20]):
            break
    return rates


def thin(tensor: Tensor) -> Tensor:
    """A copy of at most some thousands of its values."""
    flat = (tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()).flatten()
    return flat[:: len(flat) // 8192 | 1].clone()


@dataclass
class Trial:
    losses: list[float] = field(default_factory=list)
    start: dict[str, Tensor] = field(default_factory=dict)  # each parameter, thinned
    update: dict[str, Tensor] = field(default_factory=dict)  # its change in step 2, when zero layers have woken
    gradient: dict[str, Tensor] = field(default_factory=dict)  # its gradient in that step
    starved: set[str] = field(default_factory=set)  # parameters whose gradient was exactly zero throughout
    twins: set[tuple[str, int]] = field(default_factory=set)  # weights that end alike all along an axis


def has_twin_units(weight: Tensor, axis: int = 0) -> bool:
    if weight.ndim < 2 or weight.shape[axis] < 2:
        return False
    return all(weight.select(axis, 0).equal(weight.select(axis, other)) for other in (1, -1))


def speed_up(optimizer: Optimizer) -> None:
    """Switch a fresh Adam to its fused kernel, which gives the same steps several times faster."""
    for group in optimizer.param_groups if type(optimizer) in (Adam, AdamW) and not optimizer.state else ():
        ready = [p for p in group["params"] if not torch.nn.parameter.is_lazy(p)]
        if all(p.dtype == torch.float32 and p.is_contiguous() and (p.is_cpu or p.is_cuda) for p in ready):
            group.update(fused=True, foreach=False)


def fit(
    parameters: dict[str, Tensor],
    optimizer: Optimizer,
    losses: Iterable[Callable[[], Tensor]],
    done: Callable[[list[float]], bool],
) -> Trial:
    """Take one step for each of `losses`, until `done`."""
    trial = Trial(start={name: thin(p) for name, p in parameters.items()})
    fed, before = set[str](), trial.start

    def forward(compute: Callable[[], Tensor]) -> Tensor:
        for p in parameters.values():
            p.grad = None
        torch.clear_autocast_cache()
        return compute()

    def closure(compute: Callable[[], Tensor]) -> Any:
        (loss := forward(compute)).backward()
        return loss

    for step, compute in enumerate(losses):
        trial.losses.append(float((loss := forward(compute)).detach()))
        if not math.isfinite(trial.losses[-1]) or done(trial.losses):
            break
        loss.backward()
        if isinstance(optimizer, LBFGS):
            optimizer.step(partial(closure, compute))
        else:
            optimizer.step()
        moved = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        fed |= {name for name, g in moved.items() if name not in fed and (g.is_sparse or g.any())}
        trial.starved = moved.keys() - fed
        if step < 2:
            after = {name: thin(p) for name, p in parameters.items()}
            trial.gradient = {name: thin(g) for name, g in moved.items() if not g.is_sparse}
            trial.update = {name: after[name].float() - before[name].float() for name in trial.gradient}
            before = after
        del moved  # or these gradients would stay in memory beside the next step's
    trial.twins = {(name, axis) for name, p in parameters.items() for axis in (0, 1) if has_twin_units(p, axis)}
    return trial
