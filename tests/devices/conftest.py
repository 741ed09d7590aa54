"""The tests in on_device/ run on the device that TEST_DEVICE names: "simulated", or a real one such as "cuda"."""

import os

import pytest

from curry_train.infra.core import world

TARGET = os.environ.get("TEST_DEVICE")
collect_ignore = [] if TARGET else ["on_device"]  # test_simulated_devices.py runs them, in a process of their own

if TARGET == "simulated":
    import simulated


@pytest.fixture(params=["cuda", "mps"] if TARGET == "simulated" else [TARGET])
def flavour(request):
    return request.param


@pytest.fixture
def device(flavour, monkeypatch):
    """Commands that are not told to use the CPU pick this device."""
    if TARGET != "simulated":
        yield world.pick_device(TARGET)
        return

    def pick_device(name="auto", *_):
        return simulated.HOST if name == "cpu" else simulated.DEVICE

    monkeypatch.setattr(world, "pick_device", pick_device)
    simulated.card.reset(flavour)
    yield simulated.DEVICE
    assert not simulated.card.refused


@pytest.fixture
def card(device):
    """The simulated device's own record and limits."""
    if TARGET != "simulated":
        pytest.skip("this needs the simulated device")
    return simulated.card
