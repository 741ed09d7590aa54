"""Handwritten digits, 8 by 8 pixels: the smallest starter.

The data is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the
UCI Machine Learning Repository, as scikit-learn ships it. Licence: CC BY 4.0. https://doi.org/10.24432/C50P49
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from curry_train.infra.task import Task, UserError, device_of, split


class MLP(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, width: int = 256, dropout: float = 0.2) -> None:
        hidden = [layer for n in (inputs, width) for layer in (nn.Linear(n, width), nn.ReLU(), nn.Dropout(dropout))]
        super().__init__(nn.Flatten(), *hidden)
        self.head = nn.Linear(width, outputs)


def as_images(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).float().view(-1, 1, 8, 8) / 8 - 1


@dataclass
class Digits(Task):
    fold: int = 0
    folds: int = 5

    def read(self) -> tuple[TensorDataset, TensorDataset]:
        table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.int64, delimiter=",")
        images, labels = as_images(table[:, :64]), torch.from_numpy(table[:, 64])
        val = torch.from_numpy(split(table[:, 64], np.arange(len(table)), self.fold, self.folds))
        self.facts["sizes"] = {"inputs": 64, "outputs": 10}
        return TensorDataset(images[~val], labels[~val]), TensorDataset(images[val], labels[val])

    def predict(self, model: nn.Module, input: Path) -> str:
        """Each line of the input holds one image: 64 numbers from 0 to 16, with commas between them."""
        try:
            pixels = np.loadtxt(input, delimiter=",", usecols=range(64), ndmin=2, encoding="utf-8-sig")
        except ValueError as failure:
            raise UserError(f"{input} must hold 64 comma-separated pixels a line, and no header: {failure}") from None
        confidence, digits = model(as_images(pixels).to(device_of(model))).softmax(1).max(1)
        rows = (f"{digit},{share:.4f}\n" for digit, share in zip(digits.tolist(), confidence.tolist()))
        return "prediction,confidence\n" + "".join(rows)
