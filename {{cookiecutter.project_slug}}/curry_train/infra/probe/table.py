"""A scan as a table of features and labels, for the statistics that relate the two."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from . import Probe, measurement
from .scan import Scan
from .terms import Term

ROWS, COLUMNS, CLASSES = 2000, 4096, 100  # the most that a table takes


def labels_of(scan: Scan, term: Term) -> Tensor | None:
    """One label or value for each example."""
    labels = scan.column(term.origin) if term.origin and term.origin not in term.trace.inputs else None
    if labels is None or labels[0].numel() == 1:
        return labels if labels is None else labels.flatten()
    return labels.argmax(1) if term.kind == "classes" and labels.ndim == 2 and labels.is_floating_point() else None


def standard(values: Tensor) -> Tensor:
    """Columns centred and of length 1, so that their products are correlations."""
    values = values.float().nan_to_num(0, 0, 0)
    return F.normalize(values - values.mean(0), dim=0, eps=1e-9) * (values != values[0]).any(0)


@dataclass
class Table:
    x: Tensor  # the float inputs, as standard columns
    y: Tensor  # an indicator for each class, or one column of values
    names: list[str]

    @cached_property
    def correlations(self) -> Tensor:
        return self.x.T @ standard(self.y)

    @cached_property
    def has_signal(self) -> bool:
        """Whether the inputs tell anything about the labels: linearly, or through their nearest neighbours."""
        y = standard(self.y)
        shuffled = torch.stack([self.x.T @ y.index_select(0, torch.randperm(len(y))) for _ in range(6)])
        if self.correlations.abs().max() > 1.4 * shuffled.abs().max():
            return True
        if self.correlations.square().mean() > 4 * shuffled.square().mean():
            return True
        neighbours = torch.cdist(self.x, self.x).fill_diagonal_(torch.inf).topk(5, largest=False).indices
        agreement = (y * y[neighbours].mean(1)).sum(1)
        return bool(agreement.mean() > 4 * agreement.std() / len(y) ** 0.5)


@measurement
def table_of(probe: Probe, scan: Scan, term: Term) -> Table | None:
    labels, training = labels_of(scan, term), labels_of(probe.train, term)
    inputs = {name: x for name in probe.trace.inputs if (x := scan.column(name)) is not None and x.is_floating_point()}
    if labels is None or training is None or not inputs or len(labels) < 30:
        return None
    rows = slice(None, None, len(labels) // ROWS + 1)
    x = torch.cat([x[rows].reshape(len(labels[rows]), -1).float() for x in inputs.values()], 1)
    if x.shape[1] > COLUMNS:
        x, names = F.adaptive_avg_pool1d(x, COLUMNS), ["a region of the input"] * COLUMNS
    else:
        names = [scan.place(name, i) for name, values in inputs.items() for i in range(values[0].numel())]
    if term.kind != "values" and len(classes := training.unique()) <= CLASSES:
        return Table(standard(x), labels[rows, None] == classes, names)
    return None if term.kind == "classes" else Table(standard(x), labels[rows, None].float().nan_to_num(), names)
