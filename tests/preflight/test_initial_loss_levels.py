"""The level that the initial loss is expected at, and the bands around it."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from setups import Net, reinit
from torch import nn

from curry_train.infra.preflight import PreflightError, assert_init_loss_is_reasonable


def initial(model, x, y, loss_fn):
    return assert_init_loss_is_reasonable(model, (x, y), loss_fn).measurements["init_loss"]


def quiet_head(outputs, bias=0.0):
    head = nn.Linear(8, outputs)
    head.weight.data *= 0.01
    head.bias.data[:] = torch.as_tensor(bias)
    return head


@given(st.integers(2, 300), st.sampled_from(["mean", "sum"]), st.floats(0, 0.3), st.booleans())
def test_cross_entropy_expects_ln_c_however_it_is_set(classes, reduction, smoothing, ignoring):
    torch.manual_seed(0)
    y = torch.randint(classes, (64,)).masked_fill(ignoring & (torch.arange(64) < 20), -100)
    loss_fn = nn.CrossEntropyLoss(reduction=reduction, label_smoothing=smoothing)
    count = int((y >= 0).sum()) if reduction == "sum" else 1
    assert initial(quiet_head(classes), torch.randn(64, 8), y, loss_fn)["expected"] == pytest.approx(
        count * math.log(classes), rel=1e-4
    )


def test_each_loss_has_its_uninformed_level():
    torch.manual_seed(0)
    x, y, rare = torch.randn(200, 8), 3 + torch.randn(200, 1), (torch.arange(200) < 20).long()
    entropy = -0.1 * math.log(0.1) - 0.9 * math.log(0.9)
    for model, target, loss_fn, level in [
        (quiet_head(2, [math.log(0.9), math.log(0.1)]), rare, F.cross_entropy, entropy),
        (nn.Sequential(quiet_head(2), nn.LogSoftmax(1)), rare, F.nll_loss, math.log(2)),
        (quiet_head(1), rare[:, None].float(), F.binary_cross_entropy_with_logits, math.log(2)),
        (quiet_head(1, math.log(1 / 9)), rare[:, None].float(), F.binary_cross_entropy_with_logits, entropy),
        (quiet_head(1), y, F.mse_loss, y.square().mean()),
        (quiet_head(1, y.mean()), y, F.mse_loss, y.var(correction=0)),
        (quiet_head(1), y, F.l1_loss, y.abs().mean()),
        (quiet_head(1), y, lambda out, y: ((out - y) ** 2).mean(), y.square().mean()),
        (quiet_head(8), x.roll(1, 0), lambda a, b: F.cross_entropy(a @ b.T, torch.arange(200)), math.log(200)),
    ]:
        assert initial(model, x, target, loss_fn)["expected"] == pytest.approx(float(level), rel=0.01)


def test_the_bands_and_the_causes():
    torch.manual_seed(0)
    x, y = torch.randn(256, 8), torch.randint(8, (256,))

    def scaled(gain):
        return Net(lambda m, x: m.head(x) * gain, head=reinit(nn.Linear(8, 8), nn.init.eye_))

    with pytest.warns(match="scores are too large"):
        initial(scaled(2.2), x, y, F.cross_entropy)
    with pytest.raises(PreflightError, match="scores are too large"):
        initial(scaled(5), x, y, F.cross_entropy)
    with pytest.warns(match="leak"):
        initial(scaled(3), F.one_hot(y).float(), y, F.cross_entropy)
    with pytest.raises(PreflightError, match="given away"):
        initial(scaled(50), F.one_hot(y).float(), y, F.cross_entropy)
    with pytest.raises(PreflightError, match="not finite"):
        initial(scaled(math.inf), x, y, F.cross_entropy)
    with pytest.raises(PreflightError, match="1000 outputs for 8 classes"):
        assert_init_loss_is_reasonable(quiet_head(1000), (x, y), F.cross_entropy, num_classes=8)
