"""Small models, mostly at PyTorch's stock start."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Net(nn.Module):
    """Named parts, and a forward function that receives the module itself."""

    def __init__(self, run: Callable[..., Any], **parts: Any) -> None:
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self, *args, **kwargs)


def reinit(model: nn.Module, weight: Callable[[Tensor], Any], bias: float = 0.0) -> nn.Module:
    """Fill the weight of every linear and convolutional layer by calling `weight` on it."""
    for m in model.modules():
        if isinstance(m, nn.Linear | nn.Conv2d):
            weight(m.weight)
            if m.bias is not None:
                nn.init.constant_(m.bias, bias)
    return model


def mlp(inputs: int = 64, outputs: int = 10, *tail: nn.Module, depth: int = 2, act: Any = nn.ReLU) -> nn.Sequential:
    widths = [inputs] + [96] * depth
    hidden = [m for a, b in zip(widths, widths[1:]) for m in (nn.Linear(a, b), act())]
    return nn.Sequential(*hidden, nn.Linear(96, outputs), *tail)


def between(middle, **parts):
    """A digit classifier with `middle` between its encoder and its head."""
    return Net(
        lambda m, x: m.head(middle(m, m.encoder(x))), encoder=mlp(64, 96, depth=1), head=mlp(96, 10, depth=1), **parts
    )


def headed(run, **parts):
    """A digit classifier with a `body` of 96 features and a `head`."""
    return Net(run, body=mlp(64, 96, nn.ReLU(), depth=1), head=nn.Linear(96, 10), **parts)


def two_heads():
    def run(m, x):
        h = m.body(x)
        return m.digit(h), m.ink(h)

    return Net(
        run,
        body=mlp(64, 96, nn.ReLU(), depth=1),
        digit=nn.Linear(96, 10),
        ink=nn.Linear(96, 1),
    )


def lora(a_std: float) -> Net:
    """A frozen random layer with a rank-4 adapter whose second factor starts at zero."""
    return Net(
        lambda m, x: m.head(F.relu(m.base(x) + x @ m.a @ m.b)),
        base=nn.Linear(64, 96).requires_grad_(False),
        a=nn.Parameter(torch.randn(64, 4) * a_std),
        b=nn.Parameter(torch.zeros(4, 96)),
        head=nn.Linear(96, 10),
    )


def cnn(norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> nn.Sequential:
    """A classifier of 8x8 images, with a norm after each convolution."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        norm(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        norm(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


def convnet(outputs=10, act=F.relu, channels=1):
    """A classifier of 8x8 images with named layers, a functional activation and no norm."""
    return Net(
        lambda m, x: m.fc(act(m.conv2(act(m.conv1(x)))).flatten(1)),
        conv1=nn.Conv2d(channels, 12, 3, padding=1),
        conv2=nn.Conv2d(12, 16, 3, stride=2, padding=1),
        fc=nn.Linear(256, outputs),
    )


def segmenter(classes: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, classes, 3, padding=1))


def conv_autoencoder(*tail):
    return nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(8, 1, 4, 2, 1), *tail)


def resnet(blocks: int) -> nn.Sequential:
    def block() -> Net:
        branch = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
        )
        return Net(lambda m, x: F.relu(x + m.branch(x)), branch=branch)

    body = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), *(block() for _ in range(blocks)))
    reinit(body, nn.init.kaiming_normal_)
    return nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def reader(inputs=8, outputs=10, cell=nn.GRU):
    """A recurrent model that answers after the last step."""
    return Net(lambda m, x: m.fc(m.rnn(x)[0][:, -1]), rnn=cell(inputs, 32, batch_first=True), fc=nn.Linear(32, outputs))


def encoder_layer():
    return nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True)


def row_transformer(body=None, outputs=10):
    """A classifier of `rows`, with a bare parameter for its positions."""
    return Net(
        lambda m, x: m.fc(m.body(m.embed(x) + m.places).mean(1)),
        embed=nn.Linear(8, 32),
        places=nn.Parameter(0.2 * torch.randn(8, 32)),
        body=encoder_layer() if body is None else body,
        fc=nn.Linear(32, outputs),
    )


def factorizer(std=0.3):
    """Predicts `ratings` as the dot product of a user's and an item's vector."""
    model = Net(
        lambda m, x: (m.users(x[:, 0]) * m.items(x[:, 1])).sum(1), users=nn.Embedding(60, 8), items=nn.Embedding(50, 8)
    )
    for p in model.parameters():
        nn.init.normal_(p, std=std)
    return model
