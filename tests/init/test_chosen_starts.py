"""auto keeps a start that the model's author chose, however it was written."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from registry import case_named
from setups import Net, digits, images, mlp, rare_eights, rows, setup
from starting import changed, first_loss, marked, start, values, watched_and_lone
from torch import nn

from curry_train.infra.core.errors import UserError
from curry_train.infra.init import initialize, load_weights, watch_construction
from curry_train.infra.init.construction import RESETS
from curry_train.infra.init.origins import Origin, find_origins


def through_numpy(layer):
    layer.weight.detach().numpy()[:] *= 0.5


def assign_data(layer):
    layer.weight.data = 0.05 * torch.randn_like(layer.weight)


WRITES = {
    "data.zero_": lambda layer: layer.weight.data.zero_(),
    "data =": assign_data,
    "numpy": through_numpy,
    "one row": lambda layer: layer.weight.data[3].zero_(),
    "scaled": lambda layer: layer.weight.data.mul_(1.05),
    "xavier": lambda layer: nn.init.xavier_uniform_(layer.weight),
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.eye(96))),
    "the bias alone": lambda layer: layer.bias.data.fill_(0.01),
}


@watched_and_lone
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_written_layer_is_kept_and_the_head_after_it_is_started(building, write):
    torch.manual_seed(0)
    with building():
        model = mlp()
        write(model[2])
    before = values(model)
    plan = start(setup(model, digits()))
    assert "4.weight" in changed(model, before)
    assert not changed(model, before) & {"2.weight", "2.bias"}
    assert ("2.weight", "kept", "the model's own start") in plan.rows
    assert "`fresh`" in str(plan)
    assert not marked(model)


def test_the_watch_sees_one_changed_value_and_a_write_after_it_ends():
    with watch_construction():
        model = mlp()
        model[0].weight.data[5, 5] *= -1
    nn.init.kaiming_uniform_(model[2].weight, a=math.sqrt(5))  # the stock distribution, but the author's draw
    before = values(model)
    start(setup(model, digits()))
    assert changed(model, before) == {"4.weight", "4.bias"}


@watched_and_lone
def test_a_subclass_that_overrides_its_reset_is_kept(building):
    class Small(nn.Linear):
        def reset_parameters(self):
            super().reset_parameters()
            self.weight.data.mul_(0.1)

    with building():
        model = nn.Sequential(Small(64, 10))
    before = values(model)
    start(setup(model, digits()))
    assert not changed(model, before)


@watched_and_lone
@given(
    inputs=st.integers(1, 80),
    outputs=st.integers(2, 80),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
)
def test_stock_layers_stay_stock_through_casts_and_copies(building, inputs, outputs, dtype):
    torch.manual_seed(inputs + outputs)
    with building():
        model = nn.Sequential(
            nn.Linear(inputs, outputs),
            nn.ConvTranspose2d(inputs, outputs, 2),
            nn.Bilinear(inputs, 3, outputs),
            nn.GRUCell(inputs, outputs),
            nn.Embedding(outputs + 4, inputs, padding_idx=1),
            nn.MultiheadAttention(2 * outputs, 2),
            nn.GroupNorm(1, outputs),
        )
    model = copy.deepcopy(model.to(dtype).float())
    assert set(find_origins(model, []).values()) == {Origin.STOCK}


def test_the_watch_leaves_nothing_patched_even_after_an_error():
    def patchable():
        methods = [vars(owner)[name] for owner, name in [*RESETS, (nn.Module, "_load_from_state_dict")]]
        return methods, dict(nn.modules.module._global_parameter_registration_hooks)

    before = patchable()
    with pytest.raises(ZeroDivisionError), watch_construction(), watch_construction():
        nn.Linear(2, 1 // 0)
    assert patchable() == before


@watched_and_lone
@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("sine_network_fits_one_image", slice(0, 4)),
        ("gates_and_modulation_start_at_zero", slice(None)),  # adaLN-zero
        ("coupling_flow_starts_as_the_identity", slice(None)),
        ("masked_convolution_models_pixels_in_order", slice(0, 2)),
    ],
)
def test_a_deliberate_design_is_kept_with_the_layers_that_it_rests_on(building, name, parts):
    with building():
        s = case_named(name).build(0)
    before = values(s.model)
    loss = first_loss(s)
    start(s)
    assert not changed(s.model, before) & set(list(dict(s.model.named_parameters()))[parts])
    assert first_loss(s) <= 1.1 * loss


@watched_and_lone
def test_a_spatial_transformer_stays_the_identity(building):
    def run(m, x):
        grid = F.affine_grid(m.locate(x.flatten(1)).view(-1, 2, 3), x.shape, align_corners=False)
        return m.classify(F.grid_sample(x, grid, align_corners=False).flatten(1))

    with building():
        model = Net(run, locate=mlp(64, 6, depth=1), classify=mlp())
        model.locate[-1].weight.data.zero_()
        model.locate[-1].bias.data.copy_(torch.tensor([1.0, 0, 0, 0, 1, 0]))
    before = values(model)
    start(setup(model, images()))
    assert changed(model, before) == {name for name in before if name.startswith("classify")}


@watched_and_lone
def test_a_state_space_block_keeps_its_decay_its_step_and_what_feeds_them(building):
    def run(m, x):
        x = F.silu(m.expand(x))  # [batch, time, 32]
        step = F.softplus(m.step(m.select(x)))
        decay = (-m.log_rates.exp() * step[..., None]).exp()
        return m.head((decay * x[..., None]).mean((1, 3)))

    with building():
        rates = nn.Parameter(torch.arange(1.0, 17).log().repeat(32, 1))
        layers = {"expand": nn.Linear(8, 32), "select": nn.Linear(32, 4), "step": nn.Linear(4, 32)}
        model = Net(run, log_rates=rates, **layers, head=nn.Linear(32, 10))
        model.step.bias.data = torch.logspace(-3, -1, 32).expm1().log()
    before = values(model)
    start(setup(model, rows()))
    assert changed(model, before) == {"head.weight", "head.bias"}
    assert not marked(model)


@watched_and_lone
def test_a_stock_layer_inside_a_network_that_its_author_started_is_kept(building):
    with building():
        model = mlp(depth=5, act=lambda: nn.LayerNorm(96))
        for index in (0, 2, 6):
            nn.init.normal_(model[index].weight, std=0.02)
    before = values(model)
    start(setup(model, digits()))
    assert changed(model, before) == {"8.weight", "8.bias", "10.weight", "10.bias"}


@watched_and_lone
def test_a_bare_vector_of_slopes_is_not_taken_for_trained(building):
    with building():
        model = Net(lambda m, x: m.body(x * m.slopes), slopes=nn.Parameter(torch.logspace(-1, 0, 64)), body=mlp())
    assert ("slopes", "kept", "the model's own start") in start(setup(model, digits())).rows


def detector():
    model = mlp(64, 1)
    nn.init.constant_(model[-1].bias, -math.log(99))
    return setup(model, rare_eights(), F.binary_cross_entropy_with_logits)


@watched_and_lone
def test_a_focal_bias_is_kept_and_the_layers_before_it_are_started(building):
    with building():
        s = detector()
    before = values(s.model)
    start(s)
    assert changed(s.model, before) == {"0.weight", "0.bias", "2.weight", "2.bias"}


def test_a_head_that_fine_tuning_leaves_out_keeps_its_focal_bias():
    s = detector()
    load_weights(s.model, mlp(), fresh=["4"])
    start(s, fresh=["4"])
    assert s.model[4].bias.item() == pytest.approx(-math.log(99))


@pytest.mark.parametrize("options", [{"fresh": ["4"]}, {"rules": [{"match": "head", "strategy": "prior"}]}])
def test_fresh_or_a_rule_starts_a_kept_layer_anew(options):
    s = detector()
    start(s, **options)
    assert s.model[4].bias.item() == pytest.approx(rare_eights()[1].mean().logit().item(), abs=0.05)


def test_fresh_refuses_a_name_that_matches_nothing():
    with pytest.raises(UserError, match="did you mean 'head'"):
        initialize(nn.ModuleDict({"head": nn.Linear(4, 4)}), "xavier", fresh=["haed"])
