"""The simulated device is as strict as it claims, or the other tests would prove nothing."""

import pytest
import torch
import torch.nn.functional as F


def refused(card, action):
    with pytest.raises((RuntimeError, TypeError, IndexError)):
        action()
    reasons = list(card.refused)
    card.reset(card.flavour)
    return bool(reasons)


def test_it_refuses_mixed_devices(card, device):
    assert refused(card, lambda: torch.ones(2, device=device) + torch.ones(2))
    assert refused(card, lambda: torch.ones(2)[torch.zeros(1, dtype=torch.long, device=device)])


def test_each_flavour_has_its_own_limits(card, device):
    values = torch.ones(2, device=device)
    if card.flavour == "mps":
        assert refused(card, values.double)
        assert refused(card, values.mode)
        return
    assert values.double().mode().values == 1
    with pytest.raises(RuntimeError, match="device-side assert"):
        values.gather(0, torch.tensor([2], device=device))
    assert refused(card, values.sum)  # and all that follows


def test_only_cuda_rounds_convolutions(card, device):
    signal = torch.randn(4, 16, 8)
    weight = torch.randn(16, 16, 1)
    error = (F.conv1d(signal.to(device), weight.to(device)).cpu() - F.conv1d(signal, weight)).abs().max()
    assert (error > 1e-4) == (card.flavour == "cuda")


def test_a_backward_pass_can_run_out_of_memory(card, device):
    weight = torch.ones(100, 100, device=device, requires_grad=True)
    loss = (weight @ weight).sum()
    with card.limited_to(card.used + 1000), pytest.raises(RuntimeError, match="out of memory"):
        loss.backward()


def test_it_counts_and_limits_memory(card, device):
    before = card.used
    values = torch.ones(1000, device=device)
    assert card.used == before + 4000
    with card.limited_to(card.used + 3999), pytest.raises(RuntimeError, match="out of memory"):
        values + 1
    del values
    assert card.used == before
