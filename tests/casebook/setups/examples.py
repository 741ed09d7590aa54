"""Small data sets of rows and images, each split for training and validation."""

from collections.abc import Callable
from typing import Any

import torch
from sklearn import datasets
from torch import Tensor
from torch.utils.data import IterableDataset

Split = tuple[Tensor, Tensor, Tensor, Tensor]  # train x, train y, val x, val y


def split(x: Any, y: Any, standardize: bool = True) -> Split:
    x = torch.as_tensor(x, dtype=torch.float32)
    y = torch.as_tensor(y)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    train = order[len(x) // 5 :]
    val = order[: len(x) // 5]
    if standardize:
        x = (x - x[train].mean(0)) / x[train].std(0).clamp_min(1e-8)
    return x[train], y[train], x[val], y[val]


def holdout(x, y):
    """The first four fifths for training and the rest for validation, values unchanged."""
    n = len(x) * 4 // 5
    return x[:n], y[:n], x[n:], y[n:]


def with_inputs(data, change):
    return change(data[0]), data[1], change(data[2]), data[3]


def with_targets(data, change):
    return data[0], change(data[1]), data[2], change(data[3])


def digits(scale: float | None = None, shape: tuple[int, ...] = (64,)) -> Split:
    """Handwritten digits: zero mean and unit variance overall, or pixels in 0..scale."""
    x, y = datasets.load_digits(return_X_y=True)
    x = (x - x.mean()) / x.std() if scale is None else x / 16 * scale
    return split(x.reshape(-1, *shape), y, standardize=False)


def images(scale: float | None = None) -> Split:
    return digits(scale, (1, 8, 8))


def rows() -> Split:
    """Each digit as a sequence of eight rows."""
    return digits(shape=(8, 8))


def pixel_tokens():
    """Each digit as 64 token ids, one for each pixel being on or off."""
    x, y, vx, vy = digits(1)
    return 2 * torch.arange(64) + (x > 0.4), y, 2 * torch.arange(64) + (vx > 0.4), vy


def rare_eights() -> Split:
    """A binary task with about 2% positives."""
    x, y, vx, vy = digits()
    keep = (y != 8) | (torch.arange(len(y)) % 5 == 0)
    keep_val = (vy != 8) | (torch.arange(len(vy)) % 5 == 0)
    return x[keep], (y[keep] == 8).float()[:, None], vx[keep_val], (vy[keep_val] == 8).float()[:, None]


def masks(label: Callable[[Tensor], Tensor]) -> Split:
    """Noisy digit images, each with a per-pixel target computed from the clean 0..1 image."""
    x, _, vx, _ = images(1)
    return x + 0.2 * torch.randn_like(x), label(x), vx + 0.2 * torch.randn_like(vx), label(vx)


def cancer() -> Split:
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return split(x, y[:, None].astype("float32"))


def diabetes(raw_targets: bool = False) -> Split:
    x, y = datasets.load_diabetes(return_X_y=True)
    y = y if raw_targets else (y - y.mean()) / y.std()
    return split(x, y[:, None].astype("float32"))


def wine(standardize=True):
    return split(*datasets.load_wine(return_X_y=True), standardize)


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


class Mapped(torch.utils.data.Dataset):
    """Applies `transform` to each input as it is read."""

    def __init__(self, x: Tensor, y: Tensor, transform: Callable[[Tensor], Tensor]) -> None:
        self.x = x
        self.y = y
        self.transform = transform

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.x[i]), self.y[i]


class Endless(IterableDataset):
    """A stream of whatever `draw()` returns."""

    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        while True:
            yield self.draw()


def jitter(x: Tensor) -> Tensor:
    return x + 0.3 * torch.randn_like(x)


def ink(x):
    """A regression target for digits: how dark each one is, standardized."""
    return (x.mean(1) - x.mean()) / x.mean(1).std()
