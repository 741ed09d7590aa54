"""Tells optimizers such as Adam, whose steps ignore the gradient's scale, from those such as SGD."""

import copy
import math
import warnings
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.seeding import random_state_kept

# The trial is on a few small stand-ins, so that it costs the same for any model.
MOST_PARAMETERS = 4  # of each group
SIDE = 4
STEPS = 8  # RAdam takes its first five steps as SGD would
SMALL_GRADIENT = 1e-3  # far above the usual eps
LARGE_GRADIENT = 1e-1  # below the usual clipping threshold
TRIAL_RATE = 1e-2  # large enough to show in float32; a schedule may have set the real rate to zero
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")  # the user's hooks must not see the trial


def is_adaptive(optimizer: Optimizer) -> bool:
    """Whether the optimizer's step stays about the same when the gradient is scaled. It is tried on a small copy.

    One that cannot be tried counts as not adaptive, since the start that suits SGD is safe for every optimizer.
    """
    with random_state_kept(), warnings.catch_warnings(action="ignore"):
        for sparse in (False, True):
            try:
                small = _last_step_length(optimizer, SMALL_GRADIENT, sparse)
                large = _last_step_length(optimizer, LARGE_GRADIENT, sparse)
            except Exception:  # it takes only the other kind of gradient, or needs more than a gradient
                continue
            halfway_to_proportional = math.sqrt(LARGE_GRADIENT / SMALL_GRADIENT)
            return large < halfway_to_proportional * small
    return False


def _last_step_length(optimizer: Optimizer, gradient_size: float, sparse: bool) -> float:
    trial = _small_copy(optimizer)
    parameters = [parameter for group in trial.param_groups for parameter in group["params"]]
    directions = [_pattern(parameter.shape, parameter.device) for parameter in parameters]

    def closure() -> Any:
        loss = 0.0
        for parameter, direction in zip(parameters, directions):
            gradient = gradient_size * direction
            parameter.grad = gradient.to_sparse() if sparse else gradient
            loss += (gradient * parameter.detach()).sum()  # type: ignore[assignment]
        return loss

    for _ in range(STEPS):
        before = _flat(parameters)
        closure()  # for an optimizer that ignores its closure
        trial.step(closure)
    return float((_flat(parameters) - before).norm())


def _flat(parameters: list[Tensor]) -> Tensor:
    return torch.cat([parameter.detach().flatten().cpu() for parameter in parameters])


def _pattern(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device)


def _small_copy(optimizer: Optimizer) -> Optimizer:
    """The same optimizer with the same settings, on small stand-ins for its parameters, and with no history."""
    trial = object.__new__(type(optimizer))
    state: dict[Tensor, Any] = defaultdict(dict)
    stand_ins: dict[int, Any] = {id(optimizer): trial, id(optimizer.state): state}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            axes = 2 if nn.parameter.is_lazy(parameter) else parameter.ndim
            stand_in = nn.Parameter(_pattern((SIDE,) * axes, parameter.device))
            stand_ins[id(parameter)] = stand_in
            # Some optimizers, such as Adagrad, make their state in the constructor and count on it.
            for key, value in optimizer.state.get(parameter, {}).items():
                state[stand_in][key] = _blank(value, parameter, stand_in)
        stand_ins[id(group["params"])] = [stand_ins[id(parameter)] for parameter in group["params"][:MOST_PARAMETERS]]

    # Copying the optimizer itself would drop a subclass's attributes, so they are copied one by one.
    for name, value in vars(optimizer).items():
        if name == "step":
            continue  # a scheduler's wrapper, which would step the real optimizer
        vars(trial)[name] = OrderedDict() if name in STEP_HOOKS else copy.deepcopy(value, stand_ins)

    for group in trial.param_groups:
        if "weight_decay" in group:
            group["weight_decay"] = 0.0  # it would hide the gradient's part in the step
        if group.get("lr") is not None:
            group["lr"] = TRIAL_RATE
    return trial


def _blank(value: Any, parameter: Tensor, stand_in: Tensor) -> Any:
    """One entry of a parameter's state, as it would be for the stand-in before the first step."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if value.shape == parameter.shape:
        return torch.zeros_like(stand_in)
    return value.new_zeros([1 if side == 1 else SIDE for side in value.shape])
