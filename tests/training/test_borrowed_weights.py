"""Preflight must say of a model with borrowed weights just what it says of the model itself, and keep none of them."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from curry_train.infra.preflight import STAGE_1, preflight
from curry_train.infra.task import UserError
from curry_train.infra.training.borrowed import Borrowed, Loan, keep_only_the_gradients_norm
from curry_train.infra.training.skeleton import Skeleton

CHECKS = [*(check.name for check in STAGE_1), "init_loss"]


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Constrained(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        self.bias.data.clamp_(min=0)
        return super().forward(x)


class Halves(nn.Linear):
    def forward(self, x):
        return torch.cat([x @ half.T for half in self.weight.chunk(2)], -1) + self.bias


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, checkpoint(super().forward, x, use_reentrant=True), use_reentrant=False)


class Dropped(nn.Linear):
    def forward(self, x):
        super().forward(x)
        return x


BODIES = {
    "attention": lambda: nn.TransformerEncoderLayer(16, 2, 16, batch_first=True),
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 5, 3, padding=1), nn.BatchNorm1d(5)),
    "recurrent": lambda: Recurrent(16, 16, batch_first=True),
    "spectral": lambda: nn.utils.spectral_norm(nn.Linear(16, 16)),
    "constrained": lambda: Constrained(16, 16),
    "halves": lambda: Halves(16, 16),
    "recomputed": lambda: Recomputed(16, 16),
    "dropped": lambda: Dropped(16, 16),
}


def borrowing(model, fetched):
    def fetch(name):
        values = model.get_parameter(name).detach().clone()
        fetched.append(weakref.ref(values))
        return values

    stand_in = Skeleton(model).filled(lambda name, like: Borrowed(like, torch.device("cpu"), Loan(lambda: fetch(name))))
    for weight in stand_in.parameters():
        weight.register_post_accumulate_grad_hook(keep_only_the_gradients_norm)
    return stand_in


def make(body):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16, max_norm=3.0), BODIES[body](), nn.Flatten(), nn.Linear(80, 4))
    return model, [(torch.randint(20, (16, 5)), torch.randint(4, (16,))) for _ in range(3)]


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("body", BODIES)
def test_the_verdict_is_the_same(body, half):
    def step(model, batch):
        with torch.autocast("cpu", enabled=half and body != "recurrent"):
            return F.cross_entropy(model(batch[0]), batch[1])

    def verdict(model):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW(model.parameters())
        return preflight(model, data, step=step, optimizer=optimizer, only=CHECKS, raise_on_error=False, verbose=False)

    model, data = make(body)
    borrowed = verdict(borrowing(model, []))
    plain = verdict(model)
    assert borrowed.results == plain.results
    assert borrowed.findings == plain.findings
    assert borrowed.measurements["init_loss"] == plain.measurements["init_loss"]


def test_the_graph_holds_no_weight_and_the_gradients_keep_their_norms():
    model, [(x, y), *_] = make("halves")
    model[0].max_norm = None
    fetched = []
    stand_in = borrowing(model, fetched)
    with torch.autocast("cpu"):
        losses = [F.cross_entropy(each(x), y) for each in (model, stand_in)]
    assert fetched and not any(values() is not None for values in fetched)
    sum(losses).backward()
    for plain, borrowed in zip(model.parameters(), stand_in.parameters()):
        assert isinstance(borrowed.grad, Borrowed)
        assert float(borrowed.grad.norm()) == pytest.approx(float(plain.grad.norm()), rel=0.01)


def test_a_lazy_layer_is_refused_by_name():
    with pytest.raises(UserError, match=r"0\.weight"):
        Skeleton(nn.Sequential(nn.LazyLinear(3)))
