import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from setups import Net, cnn, digits, gpt, images, mlp, resnet, rows, setup, text, token_loss
from starting import changed, start, values
from torch import nn

from curry_train.infra.core.errors import UserError
from curry_train.infra.init import initialize, load_weights, strategy
from curry_train.infra.init.strategies import STRATEGIES

VARIANCES = {
    "xavier_uniform": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "xavier_normal": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "kaiming_uniform": lambda fan_in, _: 2 / fan_in,
    "kaiming_normal": lambda fan_in, _: 2 / fan_in,
    "lecun": lambda fan_in, _: 1 / fan_in,
}


class InputsFirst(nn.Module):
    """A linear layer stored as [in, out], as GPT-2's are."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.matrix = nn.Parameter(0.02 * torch.randn(inputs, outputs))
        self.offset = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return torch.addmm(self.offset, x, self.matrix)


@given(st.sampled_from(list(VARIANCES)), st.integers(10, 30), st.integers(10, 30), st.sampled_from([1, 2, 4]))
def test_variances_follow_their_formulas(name, a, b, groups):
    torch.manual_seed(0)
    for layer, fan_in, fan_out in [
        (nn.Linear(8 * a, 8 * b), 8 * a, 8 * b),
        (InputsFirst(8 * a, 8 * b), 8 * a, 8 * b),
        (nn.Embedding(8 * a, 8 * b), 8 * b, 8 * a),
        (nn.Conv2d(4 * a, 4 * b, 3, groups=groups), 36 * a / groups, 36 * b / groups),
        (nn.ConvTranspose2d(4 * a, 4 * b, 4, 2, groups=groups), 16 * a / groups, 64 * b / groups),
    ]:
        initialize(layer, name)
        assert next(layer.parameters()).var().item() == pytest.approx(VARIANCES[name](fan_in, fan_out), rel=0.1)


def test_gain_and_fan_mode():
    layer = nn.Linear(100, 400)
    initialize(layer, "kaiming", gain=3.0, mode="fan_out")
    assert layer.weight.var().item() == pytest.approx(9 / 400, rel=0.05)
    with pytest.raises(UserError, match="did you mean 'gain'"):
        initialize(layer, "xavier", gian=2)


@pytest.mark.parametrize("name", ["xavier", "kaiming", "orthogonal", "lecun"])
def test_recurrent_gates_are_orthogonal_and_attention_takes_half_the_variance(name):
    lstm = nn.LSTM(8, 16, 2, bidirectional=True)
    attention = nn.MultiheadAttention(128, 4)
    initialize(nn.ModuleList([lstm, attention]), name)
    for gate in lstm.weight_hh_l1_reverse.detach().chunk(4):
        torch.testing.assert_close(gate @ gate.T, torch.eye(16))
    assert (lstm.bias_ih_l0 + lstm.bias_hh_l0).tolist() == [0] * 16 + [1] * 16 + [0] * 32
    assert attention.in_proj_weight.var().item() == pytest.approx(1 / (2 * 128), rel=0.05)


def test_the_trace_finds_q_k_and_v_behind_rotary_positions():
    def rotate(x):
        angles = torch.arange(8.0)[:, None]
        return x * angles.cos() + x.roll(1, -1) * angles.sin()

    def run(m, x):
        x = m.query(x)
        return m.value(x + m.key(F.scaled_dot_product_attention(rotate(m.a(x)), rotate(m.b(x)), m.c(x)))).mean(1)

    square = {name: nn.Linear(32, 32) for name in ("a", "b", "c", "key")}
    model = Net(run, query=nn.Linear(8, 32), **square, value=nn.Linear(32, 10))
    start(setup(model, rows()), "xavier", rules=[{"match": "qkv", "strategy": "zeros"}])
    assert [name for name, layer in model.named_children() if not layer.weight.any()] == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["xavier", "kaiming", "orthogonal", "default"])
def test_names_change_nothing_without_data(name):
    def started(names, class_name):
        torch.manual_seed(0)
        layers = [
            nn.Embedding(64, 64),
            nn.Linear(64, 192),
            nn.LSTM(64, 64),
            type(class_name, (InputsFirst,), {})(64, 96),
        ]
        model = nn.ModuleDict(zip(names, layers))
        initialize(model, name)
        return list(model.parameters())

    plain = started(["a", "b", "c", "d"], "Plain")
    torch.testing.assert_close(started(["pos", "qkv", "to_hh", "w_v"], "SomeNorm"), plain, rtol=0, atol=0)


def test_norms_and_reparametrized_weights_are_no_layers():
    wrappers = (nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm)
    model = nn.Sequential(nn.LayerNorm((8, 8)), *(wrap(nn.Linear(64, 64)) for wrap in wrappers))
    before = values(model)
    initialize(model, "zeros")
    assert not changed(model, before)


@pytest.mark.parametrize("name", ["auto", "lsuv", *STRATEGIES])
def test_frozen_and_loaded_weights_ties_and_padding_rows_survive(name):
    torch.manual_seed(0)
    model = gpt(embedding_std=1.0)
    model.tokens.padding_idx = 0
    model.tokens.weight.data[0] = 0
    model.blocks[0].qkv.requires_grad_(False)
    model.blocks[0].out.bias.requires_grad_(False)
    load_weights(model.blocks[1], gpt().blocks[1])
    before = values(model)
    start(setup(model, [part[:64] for part in text()], token_loss), name)
    moved = changed(model, before)
    assert "blocks.0.ffn.0.weight" in moved
    assert not [key for key in moved if key.startswith(("blocks.0.qkv", "blocks.0.out.bias", "blocks.1"))]
    assert model.head.weight is model.tokens.weight
    assert not model.tokens.weight[0].any()


def test_a_named_strategy_replaces_an_earlier_start():
    s = setup(mlp(), digits())
    for name in ("auto", "kaiming", "orthogonal", "zeros", "xavier"):
        before = values(s.model)
        start(s, name)
        assert changed(s.model, before) >= {"0.weight", "2.weight", "4.weight"}


def test_lsuv_gives_every_layer_unit_variance():
    torch.manual_seed(0)
    data = digits(255)
    s = setup(mlp(depth=8), data)
    start(s, "lsuv")
    assert [s.model[:end](data[0]).std().item() for end in range(1, 18, 2)] == pytest.approx([1] * 9, abs=0.15)


@pytest.mark.parametrize(("residual", "factor"), [("zero", 0), ("tiny", 0.01), ("depth", 0.5)])
def test_residual_branches_start_small(residual, factor):
    torch.manual_seed(0)
    s = setup(resnet(4), images())
    start(s, "kaiming", residual=residual)
    assert [block.branch[-1].weight.mean().item() for block in s.model[0][1:]] == pytest.approx([factor] * 4)
    s = setup(gpt(), text(), token_loss)
    start(s, "lecun", residual=residual)
    assert s.model.blocks[1].out.weight.std().item() == pytest.approx(factor / math.sqrt(48), rel=0.1)


def test_rules_and_a_users_strategy(monkeypatch):
    monkeypatch.setitem(STRATEGIES, "sevens", None)

    @strategy
    def sevens(layer):
        layer.weight.fill_(7)

    rules = [
        {"match": "input", "strategy": "uniform", "bound": 0.01},
        {"match": "head", "strategy": "prior"},
        {"match": "Conv2d", "strategy": "sevens"},
    ]
    s = setup(cnn(), images())
    start(s, "xavier", rules=rules)
    assert s.model[0].weight.abs().max() <= 0.01
    assert (s.model[3].weight == 7).all()
    assert s.model[-1].bias.any()


def test_a_rule_finds_a_position_table_by_its_use():
    s = setup(gpt(), text(), token_loss)
    start(s, rules=[{"match": "positions", "strategy": "constant", "value": 0.1}])
    assert (s.model.places.weight == 0.1).all()


def test_a_rule_that_matches_nothing_is_an_error():
    with pytest.raises(UserError, match="BatchNorm2d"):
        initialize(cnn(), "xavier", rules=[{"match": "BatchNorm2d", "strategy": "zeros"}])
