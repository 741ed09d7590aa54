"""Handwritten digits, 8 by 8 pixels: the smallest starter.

The data is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the
UCI Machine Learning Repository, as scikit-learn ships it. Licence: CC BY 4.0. https://doi.org/10.24432/C50P49
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from curry_train.infra.task import Task, UserError, device_of
from curry_train.tasks.holdout import stratified_parts
from curry_train.tasks.spreadsheet import separator_for, to_csv
from curry_train.tasks.text_files import open_text

DATA = Path(__file__).with_name("digits.csv.gz")  # each line holds an image's pixels, then its digit
SIDE = 8
PIXELS = SIDE * SIDE
DARKEST = 16  # a pixel counts the inked dots in a 4 by 4 block
CLASSES = 10


class MLP(nn.Sequential):
    """`inputs` and `outputs` come from facts["sizes"], and the other arguments from the config's `model` section."""

    def __init__(self, inputs: int, outputs: int, width: int = 256, dropout: float = 0.2) -> None:
        super().__init__(
            nn.Flatten(),
            nn.Linear(inputs, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Dropout(dropout),
        )
        self.head = nn.Linear(width, outputs)  # the last layer, named so that fresh=[head] finds it


@dataclass
class Digits(Task):
    """The fields are the options in configs/task/digits.yaml. The loss and metrics are Task's, for classes."""

    fold: int = 0
    folds: int = 5
    test: float = 0.0

    def read(self) -> tuple[TensorDataset, ...]:
        """The training and validation examples, and the test examples if `test` is above 0."""
        images, labels = self.read_labelled(DATA).tensors
        self.facts["sizes"] = {"inputs": PIXELS, "outputs": CLASSES}
        groups = np.arange(len(labels))  # no two images have to stay together
        parts = stratified_parts(labels.numpy(), groups, self.fold, self.folds, self.test)
        return tuple(TensorDataset(images[part], labels[part]) for part in parts)

    def read_labelled(self, input: Path) -> TensorDataset:
        lines = read_lines(input)
        if lines.shape[1] == PIXELS:
            raise UserError(f"{input} has no labels; put each image's digit after its {PIXELS} pixels")
        labels = lines[:, PIXELS]
        unknown = labels[~np.isin(labels, range(CLASSES))]
        if len(unknown):
            raise UserError(f"{input} has the label {unknown[0]:g}, which is not a digit")
        return TensorDataset(as_images(lines), torch.from_numpy(labels).long())

    def predict(self, model: nn.Module, input: Path) -> str:
        return self.predict_file(model, input, ".csv").decode()

    def predict_file(self, model: nn.Module, input: Path, suffix: str) -> bytes:
        separator = separator_for(suffix)
        images = as_images(read_lines(input))
        confidences, digits = model(images.to(device_of(model))).softmax(1).max(1)
        rows: list[list[Any]] = [["prediction", "confidence"]]
        for digit, confidence in zip(digits.tolist(), confidences.tolist()):
            rows.append([digit, f"{confidence:.4f}"])
        return to_csv(rows, separator, line_end="\n").encode()


def read_lines(path: Path) -> np.ndarray:
    """[images, 64], or [images, 65] where each line ends in its digit."""
    expected = f"{path} must hold {PIXELS} comma-separated pixels a line, from 0 to {DARKEST}, and no header"
    with open_text(path) as file:
        with_commas = (line.replace(";", ",").replace("\t", ",") for line in file)
        lines = [line.rstrip(", \n") for line in with_commas if line.strip(", \n")]
    if not lines:
        raise UserError(f"{expected}, but it is empty")
    try:
        numbers = np.loadtxt(lines, np.float32, delimiter=",", quotechar='"', ndmin=2)
    except ValueError as failure:
        raise UserError(f"{expected}: {failure}") from None
    if numbers.shape[1] not in (PIXELS, PIXELS + 1):
        raise UserError(f"{expected}, but its lines hold {numbers.shape[1]} numbers")
    pixels = numbers[:, :PIXELS]
    in_range = (pixels >= 0) & (pixels <= DARKEST)
    if not in_range.all():
        raise UserError(f"{expected}, but one is {pixels[~in_range][0]:g}")
    return numbers


def as_images(lines: np.ndarray) -> Tensor:
    """[images, 1, 8, 8], from -1 to 1."""
    pixels = torch.from_numpy(lines[:, :PIXELS])
    return pixels.reshape(-1, 1, SIDE, SIDE) / (DARKEST / 2) - 1
