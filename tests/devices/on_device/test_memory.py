"""Whatever trains also passes init and preflight, in the memory that training takes."""

import functools
import gc

import pytest
import torch
from hungry import HUNGRY, activations_of_a_cheap_model, weights_under_sgd
from score import examine
from verdicts import moved, verdict

from curry_train.infra.core.batches import copy_to
from curry_train.infra.findings import REGISTERED, check
from curry_train.infra.init import initialize

ALLOWANCE = 1.1


def fresh(make, device):
    gc.collect()
    torch.manual_seed(0)
    return moved(make(), device)


def peak_of(card, work):
    card.peak = card.used
    work()
    return card.peak


def train(setup, device):
    """Two steps, since an optimizer has no state during the first."""
    for _, batch in zip(range(2), setup.train_data):
        setup.optimizer.zero_grad()
        setup.loss(copy_to(device, batch)).backward()
        setup.optimizer.step()


def start(setup):
    return str(initialize(setup.model, data=setup.train_data, loss_fn=setup.loss_fn, verbose=False))


@pytest.mark.parametrize("flavour", ["cuda"])  # the flavours count alike
@pytest.mark.parametrize("make", HUNGRY)
def test_the_peak_is_that_of_training(make, card, device):
    gc.collect()
    others = card.used
    training = peak_of(card, lambda: train(fresh(make, device), device)) - others
    setup = fresh(make, device)

    def start_and_check():
        assert "prior bias" in start(setup)
        assert verdict(examine(setup)) == []

    assert peak_of(card, start_and_check) - others < ALLOWANCE * training


def test_experiments_shrink_to_fit(card, device):
    make = functools.partial(activations_of_a_cheap_model, batch_size=32)
    setup = fresh(make, device)
    with card.limited_to(card.used + 2**21):  # a third of what training takes
        assert "prior bias" in start(setup)
        report = examine(setup)
    assert verdict(report) == []
    assert not [result for result in report.results if "memory" in result.reason]
    assert "to fit the device's memory" in str(report)


@pytest.mark.parametrize("room", [0, 2**16, 2**20])
def test_what_cannot_fit_is_skipped_and_the_step_is_not_blamed(room, card, device):
    setup = fresh(weights_under_sgd, device)
    before = copy_to("cpu", setup.model.state_dict())
    with card.limited_to(card.used + room):
        assert "not enough device memory" in start(setup)
        report = examine(setup)
    assert verdict(report) == []
    assert [result for result in report.results if result.status == "skipped" and "memory" in result.reason]
    torch.testing.assert_close(copy_to("cpu", setup.model.state_dict()), before, rtol=0, atol=0)


def test_one_experiment_that_never_fits_leaves_the_others_their_whole_batch(card, device, request):
    request.addfinalizer(lambda: REGISTERED.pop("greedy"))

    @check(stage=1)
    def greedy(probe):
        """Asks for more than there is."""
        torch.empty(2**24, device=device)

    setup = fresh(weights_under_sgd, device)
    with card.limited_to(card.used + 2**25):
        report = examine(setup)
    assert [result.check for result in report.results if "memory" in result.reason] == ["greedy"]
    assert "to fit the device's memory" not in str(report)
