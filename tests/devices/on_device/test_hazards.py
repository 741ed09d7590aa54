"""What differs on an accelerator: its rounding, its fatal errors, and batches that cannot simply be moved."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from registry import case_named
from setups import CONTEXT, VOCAB, Net, cancer, digits, mlp, setup, stepped, text, token_loss
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from verdicts import verdict_on

from curry_train.infra.init import initialize
from curry_train.infra.probe.kernel_guard import KernelGuard
from curry_train.infra.probe.rounding import finest_precision

HOST = torch.device("cpu")


def fft_convolution_then_a_pointwise_one():
    def forward(m, ids):
        hidden = m.tokens(ids).mT
        spectrum = torch.fft.rfft(hidden, 2 * CONTEXT) * torch.fft.rfft(m.kernel, 2 * CONTEXT)
        mixed = torch.fft.irfft(spectrum)[..., :CONTEXT]
        return m.head(F.gelu(m.pointwise(hidden + mixed)).mT)

    parts = {"tokens": nn.Embedding(VOCAB, 32), "pointwise": nn.Conv1d(32, 32, 1), "head": nn.Linear(32, VOCAB)}
    return setup(Net(forward, kernel=nn.Parameter(0.1 * torch.randn(32, CONTEXT)), **parts), text(), token_loss)


def test_tf32_is_not_taken_for_a_leak(device):
    assert verdict_on(device, fft_convolution_then_a_pointwise_one) == []


@pytest.fixture
def tf32_in_products():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def linear_layers_alone():
    return setup(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)), digits())


@pytest.mark.parametrize(
    "make", [case_named("convolutions_and_average_pools_with_no_activation").make, linear_layers_alone]
)
def test_tf32_does_not_hide_a_linear_stack(make, device, tf32_in_products):
    assert verdict_on(device, make)[0][0] == "no_nonlinearity"
    assert torch.backends.cudnn.allow_tf32
    assert torch.get_float32_matmul_precision() == "high"


def test_the_newer_tf32_switches_are_put_back_too(card, device, request):
    switches = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul)
    chosen = ["ieee", "tf32", "tf32"]
    for switch, precision in zip(switches, chosen):
        request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
        switch.fp32_precision = precision
    with finest_precision(mlp().to(device)):
        assert {switch.fp32_precision for switch in switches} == {"ieee"}
    assert [switch.fp32_precision for switch in switches] == chosen


def test_unordered_sums_do_not_hide_twin_units(device):
    make = case_named("all_latent_factors_filled_with_one_value").make
    assert verdict_on(device, make) == [("symmetric_units", "error")]
    assert not torch.are_deterministic_algorithms_enabled()


def graph_with_its_edges_in_a_buffer():
    """A cut batch of nodes does not fit the edges."""
    x, y, *_ = digits()

    def forward(m, nodes):
        hidden = m.encode(nodes).relu()
        return m.head(hidden.index_add(0, m.edges[1], 0.1 * hidden[m.edges[0]]))

    model = Net(forward, encode=nn.Linear(64, 32), head=nn.Linear(32, 10))
    model.register_buffer("edges", torch.randint(200, (2, 300)))
    return stepped(model, [(x[:200], y[:200])], lambda m, batch: F.cross_entropy(m(batch[0]), batch[1]))


def logits_into_bce():
    return setup(mlp(30, 1), cancer(), nn.BCELoss())


def gather_with_labels_from_one():
    return setup(mlp(), digits(), lambda out, y: -out.log_softmax(1).gather(1, y[:, None] + 1).mean())


def bce_on_clamped_outputs():
    """Sound, but the experiments hand its loss made-up scores."""
    return setup(mlp(30, 1), cancer(), lambda out, y: F.binary_cross_entropy(0.5 + out.clamp(-9, 9) / 20, y))


@pytest.mark.parametrize(
    "make", [graph_with_its_edges_in_a_buffer, logits_into_bce, gather_with_labels_from_one, bce_on_clamped_outputs]
)
def test_no_bad_value_reaches_a_kernel(make, device):
    assert verdict_on(device, make) == verdict_on(HOST, make)
    s = make()
    initialize(s.model.to(device), data=s.train_data, loss_fn=s.loss_fn, step=s.step, verbose=False)
    assert torch.ones(2, device=device).sum() == 2


INDEXINGS = [
    lambda values, index: values[index],
    lambda values, index: values[:, None, index],
    lambda values, index: values[..., index],
    lambda values, index: values[values[:, :, 0] > 0, index],
    lambda values, index: values[index.tolist()],
    lambda values, index: values.index_put((index,), values[0]),
    lambda values, index: values.index_select(1, index),
    lambda values, index: values.index_fill(-1, index, 0),
    lambda values, index: torch.gather(values, dim=2, index=index.view(1, 1, 1)),
    lambda values, index: values.scatter(0, index.view(1, 1, 1), 0),
    lambda values, index: values.index_add(0, index, values[:1]),
    lambda values, index: F.one_hot(index, 3),
    lambda values, index: F.embedding(index, values[0]),
    lambda values, index: F.binary_cross_entropy(index / 2, index * 0.0),
    lambda values, index: torch.bernoulli(index / 2),
    lambda values, index: torch.multinomial(index.float(), 1),
]


@pytest.mark.parametrize("indexing", INDEXINGS)
def test_the_guard_refuses_just_what_the_cpu_does(indexing, device):
    def works(on, index):
        with contextlib.suppress(IndexError, RuntimeError), KernelGuard():
            indexing(torch.ones(2, 3, 4, device=on), torch.tensor([index], device=on)).cpu()
            return True
        return False

    indices = range(-5, 6)
    assert [works(device, index) for index in indices] == [works(HOST, index) for index in indices]


def packed_batches(in_order=False):
    x, y, *_ = digits()
    batches = []
    for images, labels in zip(x[:256].split(32), y[:256].split(32)):
        lengths = torch.randint(5, 9, (32,))
        if in_order:
            lengths = lengths.sort(descending=True).values
        sequences = [image.view(8, 8)[:length] for image, length in zip(images, lengths)]
        batches.append((pack_sequence(sequences, enforce_sorted=in_order), labels))
    model = Net(lambda m, packed: m.head(m.rnn(packed)[1][-1]), rnn=nn.GRU(8, 32), head=nn.Linear(32, 10))
    return setup(model, digits(), train_data=batches, val_data=None, lr=1e-2)


@pytest.mark.parametrize("in_order", [False, True])
def test_packed_sequences(in_order, device):
    assert verdict_on(HOST, lambda: packed_batches(in_order)) == []
    assert verdict_on(device, lambda: packed_batches(in_order)) == []
    s = packed_batches(in_order)
    plan = initialize(s.model.to(device), data=s.train_data, loss_fn=s.loss_fn, verbose=False)
    assert "prior bias" in str(plan)


def test_lengths_that_a_loop_leaves_on_the_host(device):
    def forward(m, rows, lengths):
        packed = pack_padded_sequence(rows, lengths, batch_first=True, enforce_sorted=False)
        return m.head(m.rnn(packed)[1][-1])

    def step(model, batch):
        rows, lengths, labels = batch
        return F.cross_entropy(model(rows.to(device), lengths), labels.to(device))

    def make():
        x, y, *_ = digits()
        batches = [(x[:64].view(-1, 8, 8), torch.randint(5, 9, (64,)), y[:64])]
        return stepped(Net(forward, rnn=nn.GRU(8, 32), head=nn.Linear(32, 10)), batches, step, lr=1e-2)

    assert verdict_on(device, make) == []


@pytest.mark.parametrize("leaks", [False, True])
def test_a_data_set_held_on_the_device(leaks, device):
    def held_on(place):
        x, y, vx, vy = (part.to(place) for part in digits())
        return setup(mlp(), (x, y, x[:200], y[:200]) if leaks else (x, y, vx, vy))

    expected = verdict_on(HOST, lambda: held_on(HOST))
    assert bool(expected) == leaks
    assert verdict_on(device, lambda: held_on(device)) == expected
