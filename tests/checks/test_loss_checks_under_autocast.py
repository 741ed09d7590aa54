"""The checks of the step and the loss give the same verdicts when the step runs in half precision."""

import pytest
import torch
import torch.nn.functional as F
from registry import load
from setups import digits
from torch import nn

from curry_train.infra.preflight import all_checks, preflight

MODULES = {"finite", "initial_loss", "starting_weights", "scores", "ranges", "pairing", "objective"}
CHECKS = [name for name, check in all_checks().items() if check.function.__module__.split(".")[-1] in MODULES]
TOPICS = sorted({case.topic for case in load() if case.check in ("init_loss", "output_range", "loss_degenerate")})


def verdict(setup, dtype):
    def step(model, batch):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            return setup.step(model, batch) if setup.step else setup.loss_fn(model(batch[0]), batch[1])

    report = preflight(
        setup.model,
        setup.train_data,
        step=step,
        optimizer=setup.optimizer,
        pretrained=setup.pretrained,
        only=CHECKS,
        raise_on_error=False,
        verbose=False,
    )
    assert "crashed" not in [result.status for result in report.results], report
    return [finding.check for finding in report.findings]


@pytest.mark.parametrize("case", load(TOPICS), ids=lambda case: case.name)
def test_bfloat16_changes_no_verdict(case):
    assert verdict(case.build(), torch.bfloat16) == verdict(case.build(), torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounded_log_probabilities_over_a_large_vocabulary_pass(dtype):
    def step(model, batch):
        with torch.autocast("cpu", dtype):
            return F.nll_loss(model(batch[0]).log_softmax(1), batch[1])

    torch.manual_seed(0)
    batch = (digits()[0][:16], torch.randint(50_000, (16,)))
    assert not preflight(nn.Linear(64, 50_000), [batch], step=step, only=CHECKS, verbose=False).findings
