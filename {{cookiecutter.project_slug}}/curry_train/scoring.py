"""The metrics of a trained model on one split, for train.py's test split and for evaluate.py."""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import nn

from curry_train.build import make_validator
from curry_train.infra.task import Task
from curry_train.infra.training.placement import Placement
from curry_train.infra.training.settings import TrainerSettings
from curry_train.infra.training.source import Source
from curry_train.large import is_large, score_large


def score(
    load: Callable[[torch.device], nn.Module], task: Task, source: Source, settings: TrainerSettings
) -> dict[str, float]:
    """`load` gives the model on a device."""
    world = source.reading.world
    if is_large(settings, world):
        return score_large(load, task, source, settings)
    model = load(world.device)
    validator = make_validator(task, model, source, Placement(world.device, settings.precision))
    with closing(source):
        return validator.validate(model, source.one_pass(), world)
