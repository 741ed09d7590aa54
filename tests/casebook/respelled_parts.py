"""Data and models that the respelled cases start from."""

import torch
import torch.nn.functional as F
from setups import (
    VOCAB, Net, digits, images, mlp, setup, split, train,
)  # fmt: skip
from sklearn import datasets
from torch import nn
from torch.utils.data import DataLoader


def pixel_tokens():
    """Each digit as 64 token ids, one for each pixel being on or off."""
    x, y, vx, vy = digits(1)
    return 2 * torch.arange(64) + (x > 0.4), y, 2 * torch.arange(64) + (vx > 0.4), vy


def friedman():
    x, y = datasets.make_friedman1(1500, noise=0.5, random_state=0)
    return split(x, ((y - y.mean()) / y.std())[:, None].astype("float32"))


def ratings():
    """(user, item) pairs with a standardized low-rank rating."""
    table = torch.randn(60, 2) @ torch.randn(2, 50) + torch.randn(60, 1) + torch.randn(50)
    pairs = torch.cartesian_prod(torch.arange(60), torch.arange(50))[torch.randperm(3000)]
    y = ((table - table.mean()) / table.std())[pairs[:, 0], pairs[:, 1]]
    return pairs[:2400], y[:2400], pairs[2400:], y[2400:]


def waves(length=17):
    """Noisy sine waves, shaped (example, time, 1)."""
    angle = (0.3 + 0.7 * torch.rand(1500, 1)) * torch.arange(length) + 6.28 * torch.rand(1500, 1)
    return (1.4 * angle.sin() + 0.1 * torch.randn_like(angle))[..., None]


def holdout(x, y):
    n = len(x) * 4 // 5
    return x[:n], y[:n], x[n:], y[n:]


def with_inputs(data, change):
    return change(data[0]), data[1], change(data[2]), data[3]


def with_targets(data, change):
    return data[0], change(data[1]), data[2], change(data[3])


def keyed(model, data, step, **fields):
    """A set-up whose batches are {"x": ..., "y": ...}."""
    for name, x, y in ("train_data", *data[:2]), ("val_data", *data[2:]):
        fields.setdefault(name, DataLoader([{"x": a, "y": b} for a, b in zip(x, y)], 48, name == "train_data"))
    return setup(model, data, step=step, **fields)


def classify(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def convnet(outputs=10, act=F.relu, channels=1):
    return Net(
        lambda m, x: m.fc(act(m.conv2(act(m.conv1(x)))).flatten(1)),
        conv1=nn.Conv2d(channels, 12, 3, padding=1),
        conv2=nn.Conv2d(12, 16, 3, stride=2, padding=1),
        fc=nn.Linear(256, outputs),
    )


def reader(inputs=8, outputs=10, cell=nn.GRU):
    """A recurrent model that answers after the last step."""
    return Net(lambda m, x: m.fc(m.rnn(x)[0][:, -1]), rnn=cell(inputs, 32, batch_first=True), fc=nn.Linear(32, outputs))


def char_rnn(outputs=VOCAB, finish=lambda scores: scores, cell=nn.GRU, **options):
    options.setdefault("batch_first", True)
    return Net(
        lambda m, x: finish(m.fc(m.rnn(m.embed(x))[0])),
        embed=nn.Embedding(VOCAB, 24),
        rnn=cell(24, 32, **options),
        fc=nn.Linear(64 if options.get("bidirectional") else 32, outputs),
    )


def bag(outputs=10, **options):
    return nn.Sequential(nn.EmbeddingBag(VOCAB, 32, **options), nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, outputs))


def encoder_layer():
    return nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True)


def row_transformer(body=None, outputs=10):
    return Net(
        lambda m, x: m.fc(m.body(m.embed(x) + m.places).mean(1)),
        embed=nn.Linear(8, 32),
        places=nn.Parameter(0.2 * torch.randn(8, 32)),
        body=encoder_layer() if body is None else body,
        fc=nn.Linear(32, outputs),
    )


def attention_lm(weigh):
    """One hand-written attention head; `weigh(scores, lower_triangle)` gives its weights."""

    def run(m, x):
        h = m.embed(x) + m.places.weight[: x.shape[1]]
        q, k, v = m.qkv(h).chunk(3, -1)
        lower = torch.ones(x.shape[1], x.shape[1]).tril()
        h = h + weigh(q @ k.mT / 32**0.5, lower) @ v
        return m.fc(m.norm(h + m.ffn(h)))

    return Net(run, embed=nn.Embedding(VOCAB, 32), places=nn.Embedding(32, 32), qkv=nn.Linear(32, 96),
               ffn=mlp(32, 32, depth=1), norm=nn.LayerNorm(32), fc=nn.Linear(32, VOCAB))  # fmt: skip


def factorizer(std=0.3):
    model = Net(
        lambda m, x: (m.users(x[:, 0]) * m.items(x[:, 1])).sum(1), users=nn.Embedding(60, 8), items=nn.Embedding(50, 8)
    )
    for p in model.parameters():
        nn.init.normal_(p, std=std)
    return model


def conv_autoencoder(*tail):
    return nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(8, 1, 4, 2, 1), *tail)


def fitted_convnet():
    s = setup(convnet(), images(), lr=5e-3)
    train(s, 100)
    return s.model


def sgd(model, lr=0.05, **options):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, **options)
