"""How the sandbox restores: in place, only what changed, and at a bounded cost."""

import copy
import math
import queue
import tracemalloc
import types
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from setups import cnn
from torch import nn

from curry_train.infra.probe.reach import reachable
from curry_train.infra.probe.sandbox import sandbox, state_kept


def refusing(base):
    """A subclass that can only be changed through its base class."""

    def refuse(*_):
        raise AssertionError("the sandbox called an overridden method")

    methods = ["clear", "update", "extend", "append", "pop", "copy", "items", "keys", "values"]
    methods += ["__setitem__", "__delitem__", "__setattr__", "__iter__", "__len__", "__copy__", "__eq__"]
    return type("Refusing", (base,), dict.fromkeys(methods, refuse))


def holding(*things):
    model = nn.Module()
    model.things = things
    return model


@pytest.mark.parametrize("base", [dict, OrderedDict, list, deque, set])
def test_a_container_is_restored_without_its_own_methods(base):
    content = {"b": 1, "a": 2}
    container = base.__new__(refusing(base))
    if issubclass(base, dict):
        for key, value in content.items():
            base.__setitem__(container, key, value)
    else:
        base.__init__(container, content)
    with sandbox(holding(container), None, None):
        base.clear(container)
    restored = list(base.__iter__(container))
    assert sorted(restored) == ["a", "b"] and (base is set or restored == ["b", "a"])


def nested(inner):
    mappings = st.dictionaries(st.text("abc", max_size=2), inner, max_size=3)
    lists = st.lists(inner, max_size=3)
    objects = mappings.map(lambda attributes: types.SimpleNamespace(**attributes))
    return lists | lists.map(tuple) | lists.map(deque) | mappings | mappings.map(OrderedDict) | objects


def vandalize(value):
    if isinstance(value, types.SimpleNamespace):
        vandalize(vars(value))
    elif isinstance(value, dict):
        for part in value.values():
            vandalize(part)
        value.pop(next(iter(value), None), None)
        value["new"] = 1
    elif isinstance(value, list | deque | tuple):
        for part in value:
            vandalize(part)
        if not isinstance(value, tuple):
            value.reverse()
            value.append(1)
    elif isinstance(value, np.ndarray | torch.Tensor):
        value += 1


NUMBERS = st.lists(st.integers(0, 9), min_size=1, max_size=3)


@given(st.recursive(st.integers() | NUMBERS.map(np.array) | NUMBERS.map(torch.tensor), nested, max_leaves=12))
def test_any_nest_of_containers_is_restored(state):
    before = repr(state)
    with sandbox(holding(state), None, None):
        vandalize(state)
    assert repr(state) == before


def test_what_did_not_change_is_not_written():
    array = np.array([1.0, math.nan])
    recent = deque([1, 2, 3])
    reading = iter(recent)  # it raises once the deque has been written to
    writes = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_:
                writes.append(args[0].shape)
            return func(*args, **(kwargs or {}))

    model = holding(array, recent, torch.tensor([math.nan]))
    model.layer = nn.Linear(2, 3)
    with Spy(), sandbox(model, None, None):
        array.flags.writeable = False
        model.layer.bias.data.zero_()
    assert writes == [(3,)] and list(reading) == [1, 2, 3]


def test_a_sign_of_zero_is_restored():
    zero = torch.zeros(1)
    with sandbox(holding(zero), None, None):
        zero.neg_()
    assert not zero.signbit()


def test_millions_of_items_are_neither_visited_nor_copied():

    task = types.SimpleNamespace(rows=[[0]] * 3_000_000, pixels=np.zeros(2**27, np.uint8), steps=0)
    task.rows.append([0])  # so that the list has room for more
    tracemalloc.start()
    try:
        with sandbox(nn.Module(), task, None):
            task.rows.append([1])
            task.steps += 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**21
    assert len(task.rows) == 3_000_001 and task.steps == 0


def test_a_bushy_data_set_is_visited_only_in_part():
    documents = [[[word] for word in range(250)] for _ in range(250)]
    assert len(reachable(documents)) < 6_000


def test_a_librarys_object_that_talks_to_a_thread_is_left_alone():
    messages = queue.Queue()
    task = types.SimpleNamespace(messages=messages, steps=0)
    with sandbox(nn.Module(), task, None):
        messages.put("already on its way")
        task.steps += 1
    assert task.steps == 0 and messages.get_nowait() == "already on its way"


def test_a_scripted_model_is_restored():
    with pytest.warns(DeprecationWarning):
        model = torch.jit.script(cnn())
    before = copy.deepcopy(model.state_dict())
    with sandbox(model, None, None):
        model(torch.randn(4, 1, 8, 8))
        next(model.parameters()).data.zero_()
        model.eval()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


def test_state_kept_keeps_only_the_parameters_values():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 2)).eval()
    task = types.SimpleNamespace(steps=[], view=model[2].weight.detach())
    random_state = torch.get_rng_state()
    with state_kept(model, task, None):
        model.train()
        model(torch.randn(8, 3)).sum().backward()
        task.steps.append(1)
        for parameter in model.parameters():
            parameter.data.fill_(7)
    assert all((parameter == 7).all() and parameter.grad is None for parameter in model.parameters())
    assert [type(layer) for layer in model] == [nn.Linear, nn.BatchNorm1d, nn.Linear]
    assert not model[1].running_mean.any() and model[1].num_batches_tracked == 0
    assert not any(module.training or module._forward_pre_hooks for module in model.modules())
    assert not task.steps and torch.get_rng_state().equal(random_state)
    assert model(torch.randn(8, 3)).shape == (8, 2)


def test_a_lazy_parameter_that_only_the_step_holds_is_lazy_again():
    weight = nn.UninitializedParameter()
    with sandbox(nn.Module(), [weight], None):
        weight.materialize([3])
    assert nn.parameter.is_lazy(weight)
