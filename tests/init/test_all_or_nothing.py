"""Init changes the weights, all or none, and nothing else."""

import collections

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from setups import Net, cnn, digits, images, mlp, setup
from starting import changed, start, values
from torch import nn

from curry_train.infra.core.errors import UserError
from curry_train.infra.init.strategies import STRATEGIES


def failing_step(call, failure):
    """A step that goes wrong from its nth call on. It counts where init cannot put the count back."""
    calls = iter(range(1, 100))

    def step(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        if next(calls) < call:
            return loss
        if failure is None:
            return loss * torch.nan
        raise failure

    return step


@pytest.mark.parametrize("call", [1, 3, 4])
@pytest.mark.parametrize("failure", [RuntimeError("out of memory"), None], ids=["raises", "gives NaN"])
def test_auto_keeps_everything_when_the_step_goes_wrong(call, failure):
    s = setup(cnn(), images(), step=failing_step(call, failure))
    before = values(s.model)
    plan = start(s)
    assert not changed(s.model, before)
    assert {got for _, got, _ in plan.rows} == {"kept"}


@pytest.mark.parametrize("call", [1, 3, 4])
def test_ctrl_c_leaves_the_model_as_it_was(call):
    s = setup(cnn(), images(), step=failing_step(call, KeyboardInterrupt()))
    s.model[1].running_mean.fill_(0.5)
    before = values(s.model)
    with pytest.raises(KeyboardInterrupt):
        start(s, fresh=["1"])
    assert not changed(s.model, before)


def test_a_strategy_that_raises_or_gives_nan_changes_nothing(monkeypatch):
    def fails_at_the_head(layer):
        layer.weight.zero_()
        assert layer.role != "head"

    monkeypatch.setitem(STRATEGIES, "broken", fails_at_the_head)
    s = setup(mlp(), digits())
    before = values(s.model)
    with pytest.raises(AssertionError):
        start(s, "broken")
    with pytest.raises(UserError, match=r"not finite in 0\.weight"):
        start(s, "constant", value=float("inf"))
    assert not changed(s.model, before)


@pytest.mark.parametrize("strategy", ["auto", "lsuv"])
def test_nothing_but_the_started_weights_changes(strategy):
    class Task:
        calls = 0

        def step(self, model, batch):
            self.calls += 1
            return F.cross_entropy(model(batch[0]), batch[1])

    def run(m, x):
        m.history.append(1)
        m.recent.append(1)
        m.counts += 1
        m.clock.data += 1
        return m.body(x)

    parts = {"history": [], "recent": collections.deque(), "counts": np.zeros(3)}
    model = Net(run, body=cnn(), clock=nn.Parameter(torch.zeros(())), **parts).eval()
    task = Task()
    before = values(model)
    start(setup(model, images(), step=task.step), strategy)
    assert "body.0.weight" in changed(model, before)
    assert not changed(model, before) & {"clock", *dict(model.named_buffers())}
    assert (task.calls, model.history, list(model.recent), model.counts.tolist()) == (0, [], [], [0, 0, 0])
    assert not any(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
