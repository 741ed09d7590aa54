"""What the tests of init share."""

import contextlib

import pytest
import torch

from curry_train.infra.init import initialize, watch_construction

# train.py watches the model being built; a lone call has only the values to go by.
watched_and_lone = pytest.mark.parametrize(
    "building", [watch_construction, contextlib.nullcontext], ids=["watched", "lone"]
)


def start(s, strategy="auto", **options):
    return initialize(s.model, strategy, s.train_data, s.loss_fn, s.step, verbose=False, **options)


def values(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def changed(module, before):
    return {name for name, tensor in module.state_dict().items() if not tensor.equal(before[name])}


def marked(module):
    return {name for name, parameter in module.named_parameters() if getattr(parameter, "loaded", False)}


def first_loss(s):
    torch.manual_seed(5)
    return s.loss(next(iter(s.train_data))).item()
