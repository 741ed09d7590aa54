"""The keys and types of configs/train.yaml, which explains each of them."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from curry_train.infra.core.errors import UserError
from curry_train.infra.core.seeding import SEED_LIMIT
from curry_train.infra.core.targets import Section
from curry_train.infra.training.settings import TrainerSettings

Options = dict[str, Any]  # a `_target_` and its arguments, which are checked against its own signature


class PreflightSettings(Section):
    enabled: bool
    only: bool
    ignore: list[str] | str
    thresholds: dict[str, dict[str, Any]]


class WandbSettings(Section):
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None


class PhaseSettings(Section):
    optimizer: Options = Field(default_factory=dict)
    scheduler: Options = Field(default_factory=dict)


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=SEED_LIMIT)]
    run_dir: str | None
    resume: str | None
    finetune: str | None
    fresh: list[str]
    pretrained: bool | list[str]
    task: Options
    model: Options
    init: Options
    optimizer: Options
    scheduler: Options = Field(default_factory=dict)
    phases: dict[str, PhaseSettings] = Field(default_factory=dict)
    callbacks: dict[str, Options | None] = Field(default_factory=dict)
    preflight: PreflightSettings
    trainer: TrainerSettings
    wandb: WandbSettings
    environment: dict[str, str] = Field(default_factory=dict)  # filled by cli.py; see infra/runs/environment.py


def parse(raw: dict[str, Any]) -> Config:
    """Check every key and value. The data's path is made absolute in `raw` too, so that the run folder is enough later."""
    if "_target_" not in raw["task"] or "model" not in raw:
        raise UserError("a task's config needs `# @package _global_` as its first line, then `task:` and `model:`")
    path = raw["task"].get("path")
    if isinstance(path, str) and "://" not in path:
        raw["task"]["path"] = str(Path(path).expanduser().absolute())
    return Config.parse(raw)
