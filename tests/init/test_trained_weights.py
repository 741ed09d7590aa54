"""No strategy touches trained weights unasked, however they arrived."""

import copy
import functools
import io

import pytest
import torch
from setups import Net, cnn, digits, images, mlp, resnet, setup, train, trained_mlp
from starting import changed, marked, start, values, watched_and_lone
from torch import nn

from curry_train.infra.core.errors import UserError
from curry_train.infra.init import grow, initialize, load_weights, watch_construction
from curry_train.infra.preflight import preflight

trained = functools.cache(trained_mlp)


def loaded(**options):
    model = mlp()
    model.load_state_dict(values(trained()), **options)
    return model


def loaded_on_meta():
    with torch.device("meta"):
        model = mlp()
    model.load_state_dict(values(trained()), assign=True)
    return model


def unpickled():
    file = io.BytesIO()
    torch.save(trained(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def copied_in():
    model = mlp()
    for ours, theirs in zip(model.parameters(), trained().parameters()):
        ours.data.copy_(theirs)
    return model


ARRIVALS = {
    "load_state_dict": loaded,
    "assigned": lambda: loaded(assign=True),
    "meta": loaded_on_meta,
    "rounded": lambda: loaded().bfloat16().float(),
    "unpickled": unpickled,
    "copied in": copied_in,
}


@watched_and_lone
@pytest.mark.parametrize("strategy", ["auto", "xavier"])
@pytest.mark.parametrize("arrive", ARRIVALS.values(), ids=ARRIVALS)
def test_a_trained_body_is_kept_and_a_new_head_is_started(building, strategy, arrive):
    trained()
    with building():
        model = nn.Sequential(*arrive()[:-1], nn.Linear(96, 10))
    before = values(model)
    start(setup(model, digits()), strategy)
    assert changed(model, before) == {"4.weight", "4.bias"}
    assert not marked(model[4])


@pytest.mark.parametrize("steps", [1, 10])
def test_a_lone_call_keeps_what_was_trained_only_briefly(steps):
    torch.manual_seed(0)
    s = setup(mlp(), digits(), lr=1e-4)
    train(s, steps)
    before = values(s.model)
    start(s)
    assert not changed(s.model, before)


def test_a_checkpoint_loaded_in_a_constructor_needs_no_pretrained():
    trained()
    with watch_construction():
        s = setup(loaded(), digits())
    start(s)
    assert marked(s.model) == set(s.model.state_dict())
    assert not preflight(**vars(s), verbose=False).findings


@watched_and_lone
@pytest.mark.parametrize("strategy", ["auto", "kaiming"])
def test_a_trained_network_deep_inside_a_larger_new_one_is_kept(building, strategy):
    torch.manual_seed(0)
    earlier = setup(cnn(), images())
    train(earlier, 40)
    with building():
        inner = cnn()
        inner.load_state_dict(earlier.model.state_dict())
        model = nn.Sequential(nn.Sequential(inner[:-1]), mlp(512, 10, depth=8))
    before = values(model)
    start(setup(model, images()), strategy)
    assert {name[0] for name in changed(model, before)} == {"1"}
    assert {name[0] for name in marked(model)} == {"0"}


def test_what_pretrained_forgets_to_list_is_kept():
    model = Net(lambda m, x: m.a(x) + m.b(x), a=trained_mlp(), b=copied_in())
    model.b[0].weight.data.mul_(1.5)
    before = values(model)
    start(setup(model, digits()), pretrained=["a"])
    assert not changed(model, before)


def test_fresh_restarts_trained_weights_with_their_statistics_and_unmarks_them():
    torch.manual_seed(0)
    s = setup(cnn(), images())
    train(s, 20)
    start(s)
    before = values(s.model)
    start(s, fresh=["4", "7"])
    assert {name[0] for name in changed(s.model, before)} == {"4", "7"}
    assert not s.model[4].running_mean.any()
    assert marked(s.model[3])
    assert not marked(s.model[4:])


def test_a_rule_restarts_the_trained_layer_that_it_names_and_a_broad_rule_passes_over_it():
    def restarted(match):
        model = nn.Sequential(*trained_mlp()[:-1], nn.Linear(96, 10))
        initialize(model, "xavier", rules=[{"match": match, "strategy": "zeros"}], verbose=False)
        return [index for index in (0, 2, 4) if not model[index].weight.any()]

    assert restarted("2") == [2]
    assert restarted("Linear") == [4]


def test_no_rule_replaces_what_was_loaded_on_request():
    model = mlp()
    load_weights(model, trained())
    initialize(model, "xavier", rules=[{"match": "*", "strategy": "zeros"}], verbose=False)
    assert not changed(model, values(trained()))


def test_loading_is_strict_and_preflight_then_trusts_the_weights():
    s = setup(mlp(), digits())
    assert len(load_weights(s.model, trained())) == 6
    assert not preflight(**vars(s)).findings

    other = mlp(64, 3)
    before = values(other)
    with pytest.raises(UserError, match=r"2 of another shape \(4.weight, 4.bias\)"):
        load_weights(other, trained())
    assert not changed(other, before)
    assert load_weights(other, trained(), fresh=["4"]) == ["0.weight", "0.bias", "2.weight", "2.bias"]


def test_a_file_that_holds_no_weights_is_named(tmp_path):
    (tmp_path / "notes.pt").write_text("no weights")
    with pytest.raises(UserError, match=r"notes\.pt is not a file of weights"):
        load_weights(mlp(), tmp_path / "notes.pt")


def test_a_grown_model_computes_what_the_shallow_one_did():
    torch.manual_seed(0)
    for shallow, deep, data in ((copy.deepcopy(trained()), mlp(depth=5), digits()), (resnet(2), resnet(4), images())):
        s = setup(deep, data)
        grow(deep, shallow, s.train_data, s.loss_fn)
        torch.testing.assert_close(deep.eval()(data[2]), shallow.eval()(data[2]))
