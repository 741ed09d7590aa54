"""Each phase of a GAN is judged by its own parameters."""

import pytest
import torch
import torch.nn.functional as F
from setups import images
from torch import nn
from torch.utils.data import DataLoader

from curry_train.infra.preflight import preflight


def gan():
    torch.manual_seed(0)
    generator = nn.Sequential(
        nn.ConvTranspose2d(16, 32, 4),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.ConvTranspose2d(32, 1, 4, stride=2, padding=1),
        nn.Tanh(),
    )
    critic = nn.Sequential(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(256, 1))
    return nn.ModuleDict({"generator": generator, "critic": critic})


def fakes(model, real):
    return model.generator(torch.randn(len(real), 16, 1, 1))


def judged(scores, label):
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))


def generator_step(model, real):
    return judged(model.critic(fakes(model, real)), 1.0)


def critic_step(model, real):
    return judged(model.critic(fakes(model, real).detach()), 0.0) + judged(model.critic(real), 1.0)


def wasserstein_step(model, real):
    fake = fakes(model, real).detach()
    between = torch.lerp(real, fake, torch.rand(len(real), 1, 1, 1)).requires_grad_()
    [slope] = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    return model.critic(fake).mean() - model.critic(real).mean() + 10 * penalty


def findings(model, phase, step, optimized=None):
    report = preflight(
        model,
        DataLoader(images(2)[0] - 1, 64, shuffle=True),
        step=step,
        optimizer=torch.optim.Adam((optimized or model[phase]).parameters(), lr=2e-4, betas=(0.5, 0.999)),
        trains=model[phase].parameters(),
        raise_on_error=False,
        verbose=False,
    )
    return report.findings


PHASES = [("generator", generator_step), ("critic", critic_step), ("critic", wasserstein_step)]


@pytest.mark.parametrize(("phase", "step"), PHASES)
def test_a_healthy_phase_is_left_alone(phase, step):
    assert not findings(gan(), phase, step)


@pytest.mark.parametrize(("phase", "step"), PHASES)
def test_one_optimizer_may_hold_both_networks(phase, step):
    model = gan()
    assert not findings(model, phase, step, optimized=model)


def test_a_generator_behind_a_detach_is_named():
    def step(model, real):
        return judged(model.critic(fakes(model, real).detach()), 1.0)

    [finding] = findings(gan(), "generator", step)
    assert (finding.check, finding.severity) == ("no_gradient", "error")
    assert finding.where.startswith("generator.")


def test_a_generator_that_its_own_step_never_runs_is_named():
    [finding] = findings(gan(), "generator", lambda model, real: judged(model.critic(real), 1.0))
    assert finding.check == "no_gradient"


def test_a_phase_with_the_other_networks_optimizer_is_named():
    model = gan()
    [finding] = findings(model, "generator", generator_step, optimized=model.critic)
    assert finding.check == "not_in_optimizer"


def test_the_critics_own_wiring_is_examined_in_its_phase():
    model = gan()
    model.critic[1] = nn.LeakyReLU(True)
    assert [finding.check for finding in findings(model, "critic", critic_step)] == ["no_nonlinearity"]
