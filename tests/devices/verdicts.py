"""Preflight's verdict on one set-up, on the CPU and on another device."""

import torch
from score import examine
from torch import nn

from curry_train.infra.core.batches import copy_to


def moved(setup, device):
    setup.model.to(device)
    if isinstance(setup.loss_fn, nn.Module):
        setup.loss_fn.to(device)
    if setup.optimizer.state:
        setup.optimizer.load_state_dict(setup.optimizer.state_dict())  # which puts the state beside the weights
    return setup


def verdict(report):
    """Who found what, and how grave it is."""
    assert not [result for result in report.results if result.status == "crashed"], report
    return [(finding.check, finding.severity) for finding in report.findings]


def verdict_on(device, make):
    torch.manual_seed(0)
    return verdict(examine(moved(make(), device)))


def failure_of_a_step(setup, device):
    """What a plain step raises on that device, with none of the project's code in it."""
    try:
        batch = copy_to(device, next(iter(setup.train_data)))
        moved(setup, device).loss(batch).backward()
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}"
    return None
