import copy

import pytest
import torch
from torch import nn, optim

from curry_train.infra.init import is_adaptive


class Adam(optim.SGD):
    """Plain descent under a misleading name."""


class SignSGD(optim.Optimizer):
    def __init__(self, parameters, size):
        super().__init__(parameters, {})
        self.size = size

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(self.size * parameter.grad.sign())


ADAPTIVE = ["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adafactor", "RMSprop", "SparseAdam", "Muon"]


@pytest.mark.parametrize("name", [*ADAPTIVE, "SGD", "ASGD", "LBFGS"])
def test_torchs_optimizers(name):
    optimizer = getattr(optim, name)([nn.Parameter(torch.zeros(30, 20))])
    assert is_adaptive(optimizer) == (name in ADAPTIVE)


def test_behaviour_decides_and_not_the_name():
    parameters = list(nn.Linear(3, 2).parameters())
    assert not is_adaptive(Adam(parameters, lr=0.1, momentum=0.9, weight_decay=10.0))
    assert is_adaptive(SignSGD(parameters, 0.01))
    assert is_adaptive(optim.AdamW(nn.LazyLinear(2).parameters(), fused=True))


def test_the_optimizer_its_schedule_and_the_random_state_are_untouched():
    model = nn.Linear(8, 8)
    optimizer = optim.AdamW(model.parameters())
    optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)  # the rate starts at zero
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    optimizer.register_step_post_hook(lambda *_: pytest.fail("a hook of the real optimizer ran"))

    def state():
        return optimizer.state_dict()["state"], model.state_dict(), model.weight.grad, torch.get_rng_state()

    before = copy.deepcopy(state())
    assert is_adaptive(optimizer)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert optimizer.param_groups[0]["lr"] == 0
