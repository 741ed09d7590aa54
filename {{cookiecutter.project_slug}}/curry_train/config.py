"""The types of configs/train.yaml."""

from dataclasses import dataclass
from typing import Any, Literal

from curry_train.infra.options import TrainerOptions


@dataclass
class PreflightOptions:
    enabled: bool
    only: bool
    ignore: list[str] | str
    thresholds: dict[str, dict[str, Any]]


@dataclass
class WandbOptions:
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None


@dataclass
class Config:
    seed: int
    run_dir: str | None
    resume: str | None
    finetune: str | None
    fresh: list[str]
    pretrained: bool | list[str]
    task: dict[str, Any]
    model: dict[str, Any]
    init: dict[str, Any]
    optimizer: dict[str, Any]
    preflight: PreflightOptions
    trainer: TrainerOptions
    wandb: WandbOptions
