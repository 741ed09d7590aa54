"""Typed options. Config values are checked against the annotations of what receives them."""

import dataclasses
import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from .core.errors import UserError, unknown

T = TypeVar("T")
LOWER_IS_BETTER = {"loss", "error", "mae", "mse", "rmse", "mape", "nll", "perplexity", "wer", "cer"}
HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "r2", "auc", "precision", "recall", "iou", "dice"}


def _fits(value: Any, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if kind in (int, float):
        return isinstance(value, int | kind) and not isinstance(value, bool)
    return isinstance(value, origin or kind) if (origin or kind) in (bool, str, list, dict, type(None)) else True


def construct(make: Callable[..., T], section: str, options: Mapping[str, Any], /, **offered: Any) -> T:
    """Call `make` with the options, and with those of `offered` that it has a parameter for."""
    signature = inspect.signature(make)
    known = signature.parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    arguments = {key: value for key, value in offered.items() if key in known}
    for key, value in options.items():
        name = f"{section}.{key}".lstrip(".")
        if key not in known and not open_ended:
            raise unknown("option", name, [f"{section}.{other}".lstrip(".") for other in known])
        kind: Any = known[key].annotation if key in known else Any
        if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
            value = construct(kind, name, value)  # type: ignore[arg-type]
        elif dataclasses.is_dataclass(kind) or not _fits(value, kind):
            wanted = inspect.formatannotation(kind).replace("Literal", "one of ")
            raise UserError(f"{name} must be {wanted}, not {value!r}")
        arguments[key] = value
    try:
        signature.bind(**arguments)
    except TypeError as mismatch:
        given = ", ".join(arguments | offered) or "nothing"
        raise UserError(f"{section or 'the config'} is {mismatch}; the config and the data give {given}") from None
    return make(**arguments)


@dataclasses.dataclass
class TrainerOptions:
    """See configs/train.yaml."""

    max_steps: int
    batch_size: int
    accumulate: int
    warmup_steps: int
    decay: Literal["cosine", "linear", "none"]
    clip: float | None
    monitor: str
    goal: Literal["auto", "min", "max"]
    patience: int | None
    log_every: int
    validate_every: int
    watch_every: int
    checkpoint_every: int
    keep_checkpoints: int
    workers: int
    device: Literal["auto", "cuda", "mps", "cpu"]
    precision: Literal["fp32", "bf16", "fp16"]
    compile: bool
    strategy: Literal["ddp", "fsdp"]
    unused_parameters: bool

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_zero = name in ("warmup_steps", "workers")
            if type(value) in (int, float) and (value < 0 or (value == 0 and not may_be_zero)):
                raise UserError(f"trainer.{name} must be {'0 or more' if may_be_zero else 'above 0'}, not {value}")
        if self.goal == "auto":
            words = set(re.split(r"[^a-z0-9]", self.monitor.lower()))
            if not words & (LOWER_IS_BETTER | HIGHER_IS_BETTER):
                raise UserError(f"trainer.monitor, {self.monitor}, is no usual metric: set trainer.goal to min or max")
            self.goal = "min" if words & LOWER_IS_BETTER else "max"

    def score(self, metrics: Mapping[str, float]) -> float:
        """The monitored metric, with the sign that makes lower better."""
        if self.monitor not in metrics:
            raise unknown("trainer.monitor", self.monitor, metrics)
        return metrics[self.monitor] * (1 if self.goal == "min" else -1)
