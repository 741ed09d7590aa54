import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from registry import case_named, load
from setups import (
    Net,
    cnn,
    diabetes,
    digits,
    gpt,
    images,
    mlp,
    rare_eights,
    resnet,
    setup,
    text,
    token_loss,
    trained_mlp,
)
from torch import nn

from curry_train.infra.core.errors import UserError
from curry_train.infra.init import grow, initialize, load_weights, strategy
from curry_train.infra.init.schemes import STRATEGIES
from curry_train.infra.preflight import preflight

FORMULAS = {
    "xavier_uniform": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "xavier_normal": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "kaiming_uniform": lambda fan_in, _: 2 / fan_in,
    "kaiming_normal": lambda fan_in, _: 2 / fan_in,
    "lecun": lambda fan_in, _: 1 / fan_in,
}
EVERY = ["auto", "lsuv", *STRATEGIES]


def start(s, name="auto", **options):
    return initialize(s.model, name, s.train_data, s.loss_fn, s.step, verbose=False, **options)


@given(st.sampled_from(list(FORMULAS)), st.integers(10, 30), st.integers(10, 30), st.sampled_from([1, 2, 4]))
def test_variances_follow_their_formulas(name, a, b, groups):
    torch.manual_seed(0)
    for layer, fan_in, fan_out in [
        (nn.Linear(8 * a, 8 * b), 8 * a, 8 * b),
        (nn.Embedding(8 * a, 8 * b), 8 * b, 8 * a),
        (nn.Conv2d(4 * a, 4 * b, 3, groups=groups), 36 * a / groups, 36 * b / groups),
        (nn.ConvTranspose2d(4 * a, 4 * b, 4, 2, groups=groups), 16 * a / groups, 64 * b / groups),
    ]:
        initialize(layer, name)
        assert layer.weight.var().item() == pytest.approx(FORMULAS[name](fan_in, fan_out), rel=0.1)


def test_gain_and_fan_mode():
    initialize(layer := nn.Linear(100, 400), "kaiming", gain=3.0, mode="fan_out")
    assert layer.weight.var().item() == pytest.approx(9 / 400, rel=0.05)
    with pytest.raises(UserError, match="did you mean 'gain'"):
        initialize(layer, "xavier", gian=2)


@pytest.mark.parametrize("name", ["xavier", "kaiming", "orthogonal", "lecun"])
def test_recurrent_gates_are_orthogonal_and_attention_takes_half_the_variance(name):
    lstm, packed = nn.LSTM(8, 16, 2, bidirectional=True), nn.MultiheadAttention(128, 4)
    apart = nn.ModuleDict({key: nn.Linear(128, 128) for key in ("q_proj", "k_proj", "v_proj")})
    initialize(nn.ModuleList([lstm, packed, apart]), name)
    for gate in lstm.weight_hh_l1_reverse.detach().chunk(4):
        torch.testing.assert_close(gate @ gate.T, torch.eye(16))
    assert (lstm.bias_ih_l0 + lstm.bias_hh_l0).tolist() == [0] * 16 + [1] * 16 + [0] * 32
    for weight in (packed.in_proj_weight, apart["k_proj"].weight):
        assert weight.var().item() == pytest.approx(2 / (128 + 3 * 128), rel=0.05)


@pytest.mark.parametrize("name", EVERY)
def test_frozen_and_loaded_weights_ties_and_padding_rows_survive(name):
    model = gpt()
    model.tokens.padding_idx = 0
    model.tokens.weight.data[0] = 0
    model.blocks[0].qkv.requires_grad_(False), model.blocks[0].out.bias.requires_grad_(False)
    load_weights(model.blocks[1], gpt().blocks[1])
    kept = [*model.blocks[0].qkv.parameters(), model.blocks[0].out.bias, *model.blocks[1].parameters()]
    before, free = [p.clone() for p in kept], model.blocks[0].ffn[0].weight.clone()
    start(setup(model, text(), token_loss), name)
    assert all(map(torch.equal, kept, before)) and not model.blocks[0].ffn[0].weight.equal(free)
    assert model.head.weight is model.tokens.weight and not model.tokens.weight[0].any()


def test_auto_keeps_weights_that_are_plainly_trained():
    model = Net(lambda m, x: m.head(m.backbone(x)), backbone=trained_mlp()[:-1], head=nn.Linear(96, 10))
    plan = start(setup(model, digits()))
    torch.testing.assert_close(model.backbone.state_dict(), trained_mlp()[:-1].state_dict())
    assert [row[1] == "kept" for row in plan.rows] == [True, True, False]


@pytest.mark.parametrize("name", ["auto", "xavier", "kaiming", "orthogonal"])
def test_the_prior_bias_predicts_the_marginal(name):
    x, y, *_ = data = digits()
    y[y > 4] = 0  # five classes are absent
    start(s := setup(mlp(), data), name, prior_bias=True)
    shares = s.model(x).mean(0).softmax(0)
    assert shares[0].item() == pytest.approx((y == 0).float().mean().item(), abs=0.12) and shares.min() > 0
    for tail, loss_fn in (((), F.binary_cross_entropy_with_logits), ((nn.Sigmoid(),), F.binary_cross_entropy)):
        start(s := setup(mlp(64, 1, *tail), data := rare_eights(), loss_fn), name, prior_bias=True)
        assert s.model[:5](data[0]).mean().item() == pytest.approx(data[1].mean().logit().item(), abs=0.5)
    start(s := setup(mlp(10, 1), data := diabetes(raw_targets=True), F.mse_loss), name, prior_bias=True)
    assert s.model(data[0]).mean().item() == pytest.approx(data[1].mean().item(), rel=0.05)


def test_auto_learns_nothing_from_the_targets_but_their_marginal():
    x, y, vx, vy = digits()
    states = []
    for labels in (y, y[torch.randperm(len(y))]):
        torch.manual_seed(0)
        start(s := setup(mlp(), (x, labels, vx, vy)))
        states.append(s.model.state_dict())
    torch.testing.assert_close(*states)


TOPICS = ["initial_loss", "scores", "causality", "mixing", "symmetry", "generative", "objectives", "learning_rate"]


@pytest.mark.parametrize("case", [case for case in load(TOPICS) if case.healthy], ids=lambda case: case.name)
def test_preflight_is_quiet_after_auto(case):
    start(s := case.build(0), pretrained=s.pretrained)
    assert not preflight(**vars(s), verbose=False).findings


@pytest.mark.parametrize(
    "name",
    [
        "every_parameter_zero",
        "unit_normal_weights",
        "thirty_relu_layers_at_default_init",
        "twelve_sigmoid_layers",
        "unit_normal_embedding_tied_to_the_head",
        "negative_biases_kill_the_relus",
        "regression_targets_far_from_the_output",
    ],
)
def test_auto_cures_bad_starts(name):
    start(s := case_named(name).build(0))
    assert not preflight(**vars(s), verbose=False).findings


def test_lsuv_gives_every_layer_unit_variance():
    start(s := setup(mlp(depth=8), data := digits(255)), "lsuv")
    assert [s.model[:end](data[0]).std().item() for end in range(1, 18, 2)] == pytest.approx([1] * 9, abs=0.15)


@pytest.mark.parametrize(("residual", "factor"), [("zero", 0), ("tiny", 0.01), ("depth", 0.5)])
def test_residual_branches_start_small(residual, factor):
    start(s := setup(resnet(4), images()), "kaiming", residual=residual)
    assert [block.branch[-1].weight.mean().item() for block in s.model[0][1:]] == pytest.approx([factor] * 4)
    start(s := setup(gpt(), text(), token_loss), "lecun", residual=residual)
    assert s.model.blocks[1].out.weight.std().item() == pytest.approx(factor / math.sqrt(48), rel=0.1)


def test_rules_and_a_users_strategy(monkeypatch):
    monkeypatch.setitem(STRATEGIES, "sevens", None)

    @strategy
    def sevens(layer):
        layer.weight.fill_(7)

    rules = [
        {"match": "input", "strategy": "uniform", "bound": 0.01},
        {"match": "BatchNorm2d", "strategy": "zeros"},
        {"match": "head", "strategy": "prior"},
        {"match": "Conv2d", "strategy": "sevens"},
    ]
    with pytest.raises(UserError, match="BatchNorm2d"):
        start(setup(cnn(), images()), "xavier", rules=rules)
    start(s := setup(cnn(), images()), "xavier", rules=[rules[0], *rules[2:]])
    assert s.model[0].weight.abs().max() <= 0.01 and (s.model[3].weight == 7).all() and s.model[-1].bias.any()
    start(s := setup(gpt(), text(), token_loss), rules=[{"match": "positions", "strategy": "constant", "value": 0.1}])
    assert (s.model.places.weight == 0.1).all()


def test_loading_is_strict_and_preflight_then_trusts_the_weights():
    s = setup(mlp(), digits())
    assert len(load_weights(s.model, trained_mlp())) == 6
    assert not preflight(**vars(s)).findings
    before = copy.deepcopy((other := mlp(64, 3)).state_dict())
    with pytest.raises(UserError, match=r"2 of another shape \(4.weight, 4.bias\)"):
        load_weights(other, trained_mlp())
    torch.testing.assert_close(other.state_dict(), before)
    assert load_weights(other, trained_mlp(), fresh=["4"]) == ["0.weight", "0.bias", "2.weight", "2.bias"]


def test_a_grown_model_computes_what_the_shallow_one_did():
    for shallow, deep, data in ((trained_mlp(), mlp(depth=5), digits()), (resnet(2), resnet(4), images())):
        s = setup(deep, data)
        grow(deep, shallow, s.train_data, s.loss_fn)
        torch.testing.assert_close(deep.eval()(data[2]), shallow.eval()(data[2]))
