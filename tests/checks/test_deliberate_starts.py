"""Starts that only look wrong raise no alarm: zeros, copies, and trained weights that nobody declared."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from setups import Net, digits, images, lora, mlp, rows, setup, train, trained_mlp
from torch import nn

from curry_train.infra.preflight import preflight


def examine(case):
    # A low initial loss is not at issue here, and a finding about it would hide those that it explains.
    return preflight(**vars(case), ignore=["init_loss"], raise_on_error=False, verbose=False)


def zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def siren():
    layers = nn.ModuleList([nn.Linear(2, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 1)])
    nn.init.uniform_(layers[0].weight, -1 / 2, 1 / 2)
    for layer in layers[1:]:
        bound = math.sqrt(6 / 64) / 30
        nn.init.uniform_(layer.weight, -bound, bound)

    def run(model, x):
        for layer in model.layers[:-1]:
            x = torch.sin(30 * layer(x))
        return model.layers[-1](x)

    x = 2 * torch.rand(640, 2) - 1
    y = torch.sin(4 * x[:, :1]) * torch.cos(3 * x[:, 1:])
    return setup(Net(run, layers=layers), (x[:512], y[:512], x[512:], y[512:]), nn.MSELoss(), lr=1e-4)


def adaln_zero():
    def run_block(block, x, condition):
        shift, scale, gate = block.modulation(F.silu(condition)).chunk(3, dim=1)
        return x + gate * block.branch(F.layer_norm(x, (32,)) * (1 + scale) + shift)

    def run(model, x):
        condition = model.condition(x[:, 24:40])
        x = model.embed(x)
        for block in model.blocks:
            x = block(x, condition)
        return model.head(x)

    blocks = [Net(run_block, modulation=zeroed(nn.Linear(32, 96)), branch=mlp(32, 32, depth=1)) for _ in range(3)]
    parts = {"embed": nn.Linear(64, 32), "condition": mlp(16, 32, depth=1), "blocks": nn.ModuleList(blocks)}
    return setup(Net(run, **parts, head=zeroed(nn.Linear(32, 10))), digits())


def adaln_zero_with_decay_in_the_gradient():
    case = adaln_zero()
    case.optimizer = torch.optim.Adam(case.model.parameters(), weight_decay=1e-4)
    return case


def zero_layers_in_a_row():
    """Each wakes a step after the one behind it, while the loss falls at once through the short cut."""

    def run(model, x):
        hidden = model.embed(x)
        branch = model.first(x)
        for layer in model.zeros:
            branch = hidden + layer(torch.tanh(branch))
        return model.head(branch)

    zeros = nn.ModuleList(zeroed(nn.Linear(256, 256)) for _ in range(6))
    parts = {"embed": nn.Linear(64, 256), "first": nn.Linear(64, 256), "head": nn.Linear(256, 10)}
    return setup(Net(run, **parts, zeros=zeros), digits())


def low_rank_adapter():
    return setup(lora(0.1), digits())


def spatial_transformer():
    def run(model, x):
        grid = F.affine_grid(model.locate(x).view(-1, 2, 3), x.shape, align_corners=False)
        return model.classify(F.grid_sample(x, grid, align_corners=False).flatten(1))

    identity = zeroed(nn.Linear(8, 6))
    identity.bias.data = torch.tensor([1.0, 0, 0, 0, 1, 0])
    layers = [nn.Conv2d(1, 8, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(72, 8), nn.ReLU(), identity]
    return setup(Net(run, locate=nn.Sequential(*layers), classify=mlp()), images())


def state_space_layer():
    """Mamba's start: every row of the log decay is log(1..n), and the step's bias is far below zero."""

    def run(model, x):
        x = model.embed(x)
        steps = F.softplus(model.step(x))
        decay = torch.einsum("btd,dn->btdn", steps, -model.log_decay.exp()).exp()
        state = 0
        for time in range(x.shape[1]):
            state = decay[:, time] * state + (steps * x)[:, time, :, None]
        return model.head(F.layer_norm(state.flatten(1), (128,)))

    step = nn.Linear(32, 32)
    nn.init.constant_(step.bias, -4.6)
    log_decay = nn.Parameter(torch.arange(1.0, 5).log().repeat(32, 1))
    return setup(Net(run, embed=nn.Linear(8, 32), step=step, log_decay=log_decay, head=nn.Linear(128, 10)), rows())


def standardized_weights_with_a_gain():
    def run(model, x):
        weight = F.layer_norm(model.weight, (64,)) / 8 * model.gain
        return model.head(F.relu(F.linear(x, weight)))

    parts = {"weight": nn.Parameter(torch.randn(96, 64)), "gain": nn.Parameter(torch.ones(96, 1))}
    return setup(Net(run, **parts, head=nn.Linear(96, 10)), digits())


def with_a_copy(step, frozen=False):
    student = mlp()
    teacher = copy.deepcopy(student).requires_grad_(not frozen)
    return setup(nn.ModuleDict({"student": student, "teacher": teacher}), digits(), step=step)


def agree_with_the_teacher(model, batch):
    x, y = batch
    with torch.no_grad():
        target = model.teacher(x).softmax(1)
    scores = model.student(x + 0.1 * torch.randn_like(x))
    return F.cross_entropy(scores, y) + F.mse_loss(scores.softmax(1), target)


def frozen_teacher():
    return with_a_copy(agree_with_the_teacher, frozen=True)


def teacher_under_no_grad():
    return with_a_copy(agree_with_the_teacher)


def average_kept_for_evaluation():
    return with_a_copy(lambda model, batch: F.cross_entropy(model.student(batch[0]), batch[1]))


def trained_with_sparse_units():
    model = trained_mlp()
    wide = nn.Linear(96, 480)
    wide.weight.data[:96] = model[2].weight.data
    wide.bias.data = torch.cat([model[2].bias.data, torch.full((384,), -20.0)])
    head = nn.Linear(480, 10)
    head.weight.data[:, :96] = model[4].weight.data
    return setup(nn.Sequential(model[0], nn.ReLU(), wide, nn.ReLU(), head), digits())


def trained_until_nothing_is_left():
    case = setup(mlp(), digits(), lr=1e-2)
    train(case, 400)
    case.optimizer = torch.optim.SGD(case.model.parameters(), lr=1e-3, weight_decay=1e-3)
    return case


def loss_that_starts_from_a_marked_zero():
    model = Net(lambda model, x: model.body(x) + model.zero.requires_grad_(), body=mlp())
    model.register_buffer("zero", torch.zeros(()))
    return setup(model, digits())


STARTS = [
    siren,
    adaln_zero,
    adaln_zero_with_decay_in_the_gradient,
    zero_layers_in_a_row,
    low_rank_adapter,
    spatial_transformer,
    state_space_layer,
    standardized_weights_with_a_gain,
    frozen_teacher,
    teacher_under_no_grad,
    average_kept_for_evaluation,
    trained_with_sparse_units,
    trained_until_nothing_is_left,
    loss_that_starts_from_a_marked_zero,
]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("make", STARTS)
def test_a_deliberate_start_raises_no_alarm(make, seed):
    torch.manual_seed(seed)
    assert not examine(make()).findings


def test_an_unused_layer_is_still_named_beside_a_copy_of_it():
    torch.manual_seed(0)
    body = mlp()
    model = Net(lambda model, x: model.body(x), body=body, forgotten=copy.deepcopy(body[2]))
    [finding] = examine(setup(model, digits())).findings
    assert finding.check == "no_gradient"
    assert "forgotten.weight" in finding.where


def test_a_new_layer_that_never_runs_is_still_named_in_a_trained_model():
    torch.manual_seed(0)
    model = Net(lambda model, x: model.body(x), body=trained_mlp(), adapter=nn.Linear(96, 96))
    [finding] = examine(setup(model, digits())).findings
    assert finding.check == "no_gradient"
    assert "adapter.weight" in finding.where
