"""Preflight's interface, and its promise to leave no trace."""

import copy
import itertools
import json
import math
import pickle
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import python
from hypothesis import given
from hypothesis import strategies as st
from setups import Mapped, Net, cnn, digits, images, jitter, mlp, reinit, setup, train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from curry_train.infra import findings
from curry_train.infra.preflight import PreflightError, Skip, assert_init_loss_is_reasonable, check, error, preflight


def run(s, **options):
    return preflight(**vars(s), raise_on_error=False, verbose=False, **options)


def names(report):
    return [finding.check for finding in report.findings]


@pytest.fixture
def registry():
    before = dict(findings.REGISTERED)
    yield
    findings.REGISTERED.clear()
    findings.REGISTERED.update(before)


def stateful(workers):
    """Everything that preflight could disturb: every kind of generator, buffers, a schedule and a part-trained state."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    x, y, *_ = data = images()
    own = np.random.default_rng(0)
    noisy = Mapped(x[:256], y[:256], lambda v: jitter(v) + 0.1 * (own.random() + random.random() + np.random.rand()))
    options = {"generator": torch.Generator().manual_seed(0), "num_workers": workers, "persistent_workers": workers > 0}
    s = setup(nn.Sequential(nn.Dropout(0.1), cnn()), data, train_data=DataLoader(noisy, 32, shuffle=True, **options))
    s.scheduler = torch.optim.lr_scheduler.OneCycleLR(s.optimizer, 1e-2, 100)
    train(s, 2)
    return s


@pytest.mark.parametrize(("workers", "interrupted"), [(0, False), (0, True), (1, False)])
def test_training_is_bit_identical_with_and_without_it(workers, interrupted):
    plain = stateful(workers)
    train(plain, 12)
    s, calls = stateful(workers), itertools.count()

    def interrupting(out, y):
        if interrupted and next(calls) == 6:
            raise KeyboardInterrupt
        return F.cross_entropy(out, y)

    try:
        preflight(**vars(s) | {"loss_fn": interrupting}, verbose=False)
        assert not interrupted
    except KeyboardInterrupt:
        assert interrupted
    train(s, 12)
    torch.testing.assert_close(s.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_gradients_modes_hooks_and_the_batch_are_restored():
    x, y, *_ = images()
    model = Net(lambda m, x: m.net(x.mul_(0.9)), net=cnn()).eval()
    F.cross_entropy(model(x[:8].clone()), y[:8]).backward()
    model.net[1].train()
    gradients, batch = [p.grad.clone() for p in model.parameters()], x[:64].clone()
    optimizer, steps = torch.optim.Adam(model.parameters()), []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    assert not preflight(model, [(batch, y[:64])], F.cross_entropy, optimizer=optimizer).findings
    assert all(p.grad.equal(g) for p, g in zip(model.parameters(), gradients)) and batch.equal(x[:64])
    assert [m for m in model.modules() if m.training] == [model.net[1]]
    assert not steps and not optimizer.state and not nn.modules.module._has_any_global_hook()


def test_lazy_layers_stay_lazy():
    def outputs(checked):
        torch.manual_seed(0)
        s = setup(nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(10)), digits())
        assert not (checked and run(s).findings) and s.model[0].has_uninitialized_params()
        train(s, 3)
        return s.model.state_dict()

    torch.testing.assert_close(outputs(True), outputs(False), rtol=0, atol=0)


def test_a_one_shot_iterator_is_refused_whole_or_reported():
    s = setup(mlp(), digits())
    batches = iter(list(s.train_data))
    with pytest.raises(TypeError, match="one-shot"):
        preflight(s.model, batches, s.loss_fn)
    assert len(list(batches)) == len(s.train_data)

    class Wrapper:
        stream = None

        def __iter__(self):
            return self.stream

    (wrapper := Wrapper()).stream = iter(list(s.train_data))
    assert names(preflight(s.model, wrapper, s.loss_fn)) == ["one_shot_data"]


def test_wrapped_models_and_odd_contexts_get_the_same_findings(tmp_path):
    s = setup(mlp(64, 10, nn.Softmax(1)), digits())
    expected = run(s).findings
    assert expected[0].where == "5 (Softmax)"
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for wrap in (torch.compile, nn.parallel.DistributedDataParallel):
            wrapped = copy.copy(s)
            wrapped.model = wrap(s.model)
            assert run(wrapped).findings == expected
        train(wrapped, 2)
    finally:
        torch.distributed.destroy_process_group()
    for context in (torch.no_grad(), torch.autocast("cpu")):
        with context:
            assert not run(setup(mlp(), digits())).findings


def test_a_dataclass_batch_works():
    @dataclass
    class Batch:
        x: torch.Tensor
        y: torch.Tensor

    x, y, *_ = digits()
    x[70, 3] = torch.inf
    batches = [Batch(*pair) for pair in zip(x.split(64), y.split(64))]
    with pytest.raises(PreflightError, match=r"batch\['x'\], example 70 as read, column \[3\]"):
        preflight(mlp(), batches, step=lambda m, b: F.cross_entropy(m(b.x), b.y))


def test_large_data_is_read_within_a_budget_and_the_report_says_so():
    x = torch.randn(200_000, 4)
    report = preflight(mlp(4, 2), DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), 500), F.cross_entropy)
    assert "the first 50,000 training examples" in str(report) and not report.findings


def test_the_error_carries_the_report_even_under_optimization(tmp_path):
    script = """
import torch
from curry_train.infra.preflight import preflight
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(1))
preflight(model, [(torch.randn(8, 4), torch.arange(8) % 3)], torch.nn.CrossEntropyLoss())
"""
    assert "error[softmax_before_loss]" in python("-O", "-c", script, cwd=tmp_path, ok=False)
    with pytest.raises(AssertionError) as caught:
        preflight(**vars(setup(reinit(mlp(), nn.init.normal_), digits())))
    assert names(pickle.loads(pickle.dumps(caught.value)).report) == ["init_loss"]
    assert json.dumps(caught.value.report.as_dict(), allow_nan=False)


def test_a_raising_forward_names_the_module_and_the_shapes():
    [finding] = run(setup(nn.Sequential(nn.Linear(64, 32), nn.Linear(48, 10)), digits())).findings
    assert finding.where == "1 (Linear)" and "[64, 32]" in finding.message and "[10, 48]" in finding.message


def test_independent_faults_are_each_reported():
    x, y, *_ = digits()
    assert names(run(setup(mlp(64, 10, nn.Softmax(1)), (x, y, x[:200], y[:200])))) == [
        "softmax_before_loss",
        "validation_overlap",
    ]


def test_ignoring_thresholds_and_unknown_names():
    s = setup(reinit(mlp(), lambda w: nn.init.normal_(w, std=0.3)), digits())
    assert not run(s).passed
    assert run(s, ignore=["init_loss"]).passed
    assert run(s, thresholds={"init_loss": {"error_above": 100}}).findings[0].severity == "warning"
    with pytest.raises(ValueError, match="did you mean 'init_loss'"):
        run(s, ignore=["initloss"])
    with pytest.raises(ValueError, match="did you mean 'error_above'"):
        run(s, thresholds={"init_loss": {"error_abov": 3}})


def test_users_checks_can_find_assert_skip_and_crash(registry):
    @check(stage=1)
    def finds(probe):
        yield error(f"{probe.train.examples} examples")

    @check
    def asserts(probe):
        assert probe.loss < 0, "positive"

    @check
    def skips(probe):
        raise Skip("not today")

    @check
    def crashes(probe):
        return 1 / 0

    report = run(setup(mlp(), digits()))
    statuses = {result.check: result.status for result in report.results}
    assert [statuses[name] for name in ("finds", "asserts", "skips", "crashes")] == [
        "failed",
        "failed",
        "skipped",
        "crashed",
    ]
    assert all(text in str(report) for text in ("1438 examples", "skipped skips: not today", "ZeroDivisionError"))


def initial(model, x, y, loss_fn):
    return assert_init_loss_is_reasonable(model, (x, y), loss_fn).measurements["init_loss"]


def quiet_head(outputs, bias=0.0):
    head = nn.Linear(8, outputs)
    head.weight.data *= 0.01
    head.bias.data[:] = torch.as_tensor(bias)
    return head


@given(st.integers(2, 300), st.sampled_from(["mean", "sum"]), st.floats(0, 0.3), st.booleans())
def test_cross_entropy_expects_ln_c_however_it_is_set(classes, reduction, smoothing, ignoring):
    torch.manual_seed(0)
    y = torch.randint(classes, (64,)).masked_fill(ignoring & (torch.arange(64) < 20), -100)
    loss_fn = nn.CrossEntropyLoss(reduction=reduction, label_smoothing=smoothing)
    count = int((y >= 0).sum()) if reduction == "sum" else 1
    assert initial(quiet_head(classes), torch.randn(64, 8), y, loss_fn)["expected"] == pytest.approx(
        count * math.log(classes), rel=1e-4
    )


def test_each_loss_has_its_uninformed_level():
    torch.manual_seed(0)
    x, y, rare = torch.randn(200, 8), 3 + torch.randn(200, 1), (torch.arange(200) < 20).long()
    entropy = -0.1 * math.log(0.1) - 0.9 * math.log(0.9)
    for model, target, loss_fn, level in [
        (quiet_head(2, [math.log(0.9), math.log(0.1)]), rare, F.cross_entropy, entropy),
        (nn.Sequential(quiet_head(2), nn.LogSoftmax(1)), rare, F.nll_loss, math.log(2)),
        (quiet_head(1), rare[:, None].float(), F.binary_cross_entropy_with_logits, math.log(2)),
        (quiet_head(1, math.log(1 / 9)), rare[:, None].float(), F.binary_cross_entropy_with_logits, entropy),
        (quiet_head(1), y, F.mse_loss, y.square().mean()),
        (quiet_head(1, y.mean()), y, F.mse_loss, y.var(correction=0)),
        (quiet_head(1), y, F.l1_loss, y.abs().mean()),
        (quiet_head(1), y, lambda out, y: ((out - y) ** 2).mean(), y.square().mean()),
        (quiet_head(8), x.roll(1, 0), lambda a, b: F.cross_entropy(a @ b.T, torch.arange(200)), math.log(200)),
    ]:
        assert initial(model, x, target, loss_fn)["expected"] == pytest.approx(float(level), rel=0.01)


def test_the_bands_and_the_causes():
    torch.manual_seed(0)
    x, y = torch.randn(256, 8), torch.randint(8, (256,))

    def scaled(gain):
        return Net(lambda m, x: m.head(x) * gain, head=reinit(nn.Linear(8, 8), nn.init.eye_))

    with pytest.warns(match="scores are too large"):
        initial(scaled(2.2), x, y, F.cross_entropy)
    with pytest.raises(PreflightError, match="scores are too large"):
        initial(scaled(5), x, y, F.cross_entropy)
    with pytest.warns(match="leak"):
        initial(scaled(3), F.one_hot(y).float(), y, F.cross_entropy)
    with pytest.raises(PreflightError, match="given away"):
        initial(scaled(50), F.one_hot(y).float(), y, F.cross_entropy)
    with pytest.raises(PreflightError, match="not finite"):
        initial(scaled(math.inf), x, y, F.cross_entropy)
    with pytest.raises(PreflightError, match="1000 outputs for 8 classes"):
        assert_init_loss_is_reasonable(quiet_head(1000), (x, y), F.cross_entropy, num_classes=8)
