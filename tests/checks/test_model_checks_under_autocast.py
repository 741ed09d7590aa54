"""A step that turns autocast on gets the verdict that it gets in float32."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from registry import SMALL, load
from score import examine
from setups import Net, causal, digits, gpt, mlp, setup, text, token_loss
from torch import nn

from curry_train.infra.preflight import all_checks
from curry_train.infra.probe.rounding import differ

MODULES = ("parameters", "sequence", "layer_settings", "wiring", "propagation", "updates", "learning")
CHECKS = [name for name, check in all_checks().items() if check.function.__module__.endswith(MODULES)]
HALF = [torch.bfloat16, torch.float16]

CASES = [case for case in load(SMALL) if not case.missed]
A_FAULT_FOR_EACH_CHECK = {case.check: case for case in reversed(CASES) if case.check in CHECKS}
SOME_HEALTHY_CASES = [case for case in CASES if case.healthy][::12]


def under_autocast(case, dtype):
    loss_fn = case.loss_fn
    plain = case.step or (lambda model, batch: loss_fn(model(batch[0]), batch[1]))

    def step(model, batch):
        with torch.autocast("cpu", dtype):
            return plain(model, batch)

    case.step = step
    case.loss_fn = None
    return case


def named(case):
    return [finding.check for finding in examine(case).findings]


@pytest.mark.parametrize("check", CHECKS)
def test_a_fault_is_still_named(check):
    case = A_FAULT_FOR_EACH_CHECK[check].build()
    assert check in named(under_autocast(case, torch.bfloat16))


@pytest.mark.parametrize("case", SOME_HEALTHY_CASES, ids=lambda case: case.name)
def test_a_healthy_case_is_still_left_alone(case):
    assert not set(named(under_autocast(case.build(), torch.bfloat16))).intersection(CHECKS)


@pytest.mark.parametrize("dtype", HALF)
def test_a_leak_smaller_than_the_rounding_is_seen(dtype):
    def attend(q, k, v):
        return causal(q, k, v) + 0.01 * v.mean(2, keepdim=True)

    torch.manual_seed(0)
    assert named(under_autocast(setup(gpt(attend), text(), token_loss), dtype)) == ["future_leak"]


@pytest.mark.parametrize("dtype", HALF)
def test_a_signal_that_fades_below_the_rounding_is_seen(dtype):
    torch.manual_seed(0)
    assert named(under_autocast(setup(mlp(depth=12, act=nn.Sigmoid), digits()), dtype)) == ["vanishing_signal"]


@pytest.mark.parametrize("dtype", HALF)
def test_a_linear_model_is_seen_when_its_own_forward_turns_autocast_on(dtype):
    def run(model, x):
        with torch.autocast("cpu", dtype):
            return model.layers(x).float()

    torch.manual_seed(0)
    assert named(setup(Net(run, layers=mlp(act=nn.Identity)), digits())) == ["no_nonlinearity"]


def test_mixing_is_seen_when_only_autocast_matches_the_input_to_the_weights():
    torch.manual_seed(0)
    model = Net(lambda model, x: model.layers(x + 0.1 * x.mean(0)), layers=mlp())
    case = setup(model, digits(), step=lambda model, batch: F.cross_entropy(model(batch[0].bfloat16()), batch[1]))
    assert named(under_autocast(case, torch.bfloat16)) == ["examples_mix"]


def test_the_callers_autocast_is_still_on_afterwards():
    with torch.autocast("cpu", torch.bfloat16):
        examine(setup(mlp(), digits()))
        assert torch.is_autocast_enabled("cpu")


@given(st.sampled_from([torch.float32, *HALF]), st.floats(1e-2, 1e3), st.integers(0, 100))
def test_one_step_of_rounding_is_no_difference_at_any_scale(dtype, scale, seed):
    values = (scale * torch.randn(50, generator=torch.Generator().manual_seed(seed))).to(dtype)
    assert not differ(values, torch.nextafter(values, torch.zeros_like(values)))
    assert differ(values, 1.1 * values)
