"""A network that only starts out linear has its activations; one that stays linear has none."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from curry_train.infra.preflight import preflight


def mirrored(activation):
    """Its units come in ± pairs, and f(x) - f(-x) is a multiple of x for each activation below."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32, bias=False), activation, nn.Linear(32, 3))
    with torch.no_grad():
        model[0].weight[16:] = -model[0].weight[:16]
        model[2].weight[:, 16:] = -model[2].weight[:, :16]
    return model


def fired(model):
    x = torch.randn(256, 8)
    batches = list(zip(x.split(32), x[:, :3].argmax(1).split(32)))
    before = copy.deepcopy(model.state_dict())
    report = preflight(model, batches, loss_fn=F.cross_entropy, raise_on_error=False, verbose=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return [finding.check for finding in report.findings]


@pytest.mark.parametrize("activation", [nn.LeakyReLU(0.2), nn.PReLU(), nn.Softplus(), nn.Hardswish()], ids=str)
def test_a_start_in_pairs_is_not_taken_for_a_missing_activation(activation):
    assert fired(mirrored(activation)) == []


def test_a_missing_activation_is_named_under_the_same_start():
    assert fired(mirrored(nn.LeakyReLU(True))) == ["no_nonlinearity"]
