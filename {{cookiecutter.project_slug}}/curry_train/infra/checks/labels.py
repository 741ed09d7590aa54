"""How the labels relate to the inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..findings import Findings, check, error, warning
from ..probe import Probe, measurement
from ..probe.scan import Scan
from ..probe.terms import Term
from . import some

ROWS, COLUMNS, CLASSES = 2000, 4096, 100  # the most that the statistics take


def _labels(scan: Scan, term: Term) -> Tensor | None:
    """One label or value for each example."""
    labels = scan.column(term.origin) if term.origin and term.origin not in term.trace.inputs else None
    if labels is None or labels[0].numel() == 1:
        return labels if labels is None else labels.flatten()
    return labels.argmax(1) if term.kind == "classes" and labels.ndim == 2 and labels.is_floating_point() else None


def _standard(values: Tensor) -> Tensor:
    """Columns centred and of length 1, so that their products are correlations."""
    values = values.float().nan_to_num(0, 0, 0)
    return F.normalize(values - values.mean(0), dim=0, eps=1e-9) * (values != values[0]).any(0)


@measurement
def _table(probe: Probe, scan: Scan, term: Term) -> tuple[Tensor, Tensor, list[str]] | None:
    """The float inputs as standard columns, the labels as class indicators or values, and each column's name."""
    labels, training = _labels(scan, term), _labels(probe.train, term)
    inputs = {name: x for name in probe.trace.inputs if (x := scan.column(name)) is not None and x.is_floating_point()}
    if labels is None or training is None or not inputs or len(labels) < 30:
        return None
    rows = slice(None, None, len(labels) // ROWS + 1)
    x = torch.cat([x[rows].reshape(len(labels[rows]), -1).float() for x in inputs.values()], 1)
    if x.shape[1] > COLUMNS:
        x, names = F.adaptive_avg_pool1d(x, COLUMNS), ["a region of the input"] * COLUMNS
    else:
        names = [scan.place(name, i) for name, values in inputs.items() for i in range(values[0].numel())]
    classes = training.unique()
    if term.kind != "values" and len(classes) <= CLASSES:
        return _standard(x), labels[rows, None] == classes, names
    return None if term.kind == "classes" else (_standard(x), labels[rows, None].float().nan_to_num(), names)


@check(explained_by=["every_label_ignored"])
def constant_target(probe: Probe) -> Findings:
    """Every training target has the same value."""
    for term in probe.terms:
        values = probe.train.values(term.field) if term.field else torch.empty(0)
        values = values[values != term.op.kwargs.get("ignore_index", -100)]
        if len(values) >= 32 and bool((values == values[0]).all()):
            message = f"the target is the same, {values[0].item():g}, in {probe.train}: there is one class only"
            help = "check how the labels are read and cast" + ("" if probe.train.complete else ", and shuffle the data")
            yield (error if probe.train.complete and len(probe.terms) == 1 else warning)(
                message, term.field or "", help
            )


@check(explained_by=["constant_target"])
def sorted_data(probe: Probe) -> Findings:
    """The training data comes sorted by its label."""
    for term in probe.terms:
        labels = _labels(probe.train, term)
        if labels is None or len(labels) < 32 or len(probe.train.batches) < 2:
            continue
        steps = labels.double().diff()
        changes = int(steps.count_nonzero())
        by_chance = len(labels) * (1 - float((labels.unique(return_counts=True)[1] / len(labels)).square().sum()))
        monotone = bool((steps >= 0).all() or (steps <= 0).all())
        if by_chance > 10 and (monotone or (changes < 0.1 * by_chance and changes <= len(probe.train.batches))):
            message = f"the data is sorted by its label, not shuffled: it changes {changes} times in {probe.train}"
            yield warning(message, term.origin or "", "pass shuffle=True, or shuffle the stream")
            return


@check(explained_by=["constant_target", "data_not_finite", "sampler_repeats"])
def target_leak(probe: Probe, suspicious: float = 0.98) -> Findings:
    """Input columns hold the target."""
    for term in probe.terms:
        if (table := _table(probe, probe.train, term)) is None or table[0].shape[1] < 2:
            continue
        x, y, names = table
        if y.dtype == torch.bool:
            y = y[:, y.any(0)].float()
            if len(y) < 4 * y.shape[1] or y.sum(0).topk(min(2, y.shape[1])).values[-1] < 5:
                continue
            means = y.T @ x / y.sum(0)[:, None]
            explained = (means.square() * y.sum(0)[:, None]).sum(0)  # each column's variance that the class explains
            found = (explained > suspicious).nonzero().flatten()
            if len(found) == 0 or torch.pdist(means[:, found]).min() < 1e-3 / len(y) ** 0.5:
                continue  # they must tell every class apart
        else:
            explained = (x.T @ _standard(y)).flatten().square()
            if explained.max() <= suspicious and x.shape[1] <= 256:  # a log or a power of the target keeps its order
                ordered = x[y.flatten().argsort()].diff(dim=0)
                monotone = ((ordered >= 0).all(0) | (ordered <= 0).all(0)) & (ordered.count_nonzero(0) > len(y) / 10)
                explained = torch.where(monotone, (1 + suspicious) / 2, explained)
            found = (explained > suspicious).nonzero().flatten()
        exact = bool(len(found)) and bool(explained[found].max() > 0.9999)
        others = explained[explained <= suspicious]
        if exact or (len(found) and len(others) > len(found) and (y.shape[1] > 1 or others.max() < 0.9)):
            message = (
                f"the target leaks into the features: {explained[found].max():.2%} of a column's variance is the label"
            )
            where = some(names[i] for i in found.tolist())
            yield (error if exact else warning)(message, where, "drop it, with anything else computed from the target")


@measurement
def _signal(probe: Probe, scan: Scan, term: Term) -> bool | None:
    """Whether the inputs tell anything about the labels: linearly, or through their nearest neighbours."""
    table = _table(probe, scan, term)
    if table is None or len(table[0]) < 200:
        return None
    x, y = table[0], _standard(table[1])
    chance = max((x.T @ y[torch.randperm(len(y))]).abs().max() for _ in range(6))
    if (x.T @ y).abs().max() > 1.4 * chance or (x.T @ y).square().sum() > 3 * (
        x.T @ y.roll(len(y) // 2, 0)
    ).square().sum():
        return True
    neighbours = torch.cdist(x, x).fill_diagonal_(torch.inf).topk(5, largest=False).indices
    agreement = (y * y[neighbours].mean(1)).sum(1)
    return bool(agreement.mean() > 4 * agreement.std() / len(y) ** 0.5)


@check(explained_by=["constant_target", "data_not_finite", "sampler_repeats"])
def labels_unrelated(probe: Probe) -> Findings:
    """Nothing in the inputs predicts the labels, as when the two were shuffled apart."""
    for term in probe.terms:
        table = _table(probe, probe.train, term)
        if table is None or not term.field or len(probe.terms) > 1 or _signal(probe, probe.train, term) is not False:
            continue
        if len(probe.trace.inputs) > 1 or len(probe.trace.tail[-1].sources) > 2:
            continue  # the signal may lie in ids or weights, which this does not read
        x = table[0][:, :256]
        structured = (x.T @ x).fill_diagonal_(0).square().sum() > 3 * x.shape[1] ** 2 / len(x)
        if (probe.val_data is not None and _signal(probe, probe.val, term)) or (structured and len(x) >= 400):
            message = (
                f"the labels look unrelated to the inputs: {len(x):,} examples show no more signal than shuffled ones"
            )
            yield warning(message, term.field, "shuffle, sort and filter the inputs and their labels together")


@check(explained_by=["labels_unrelated", "validation_differs", "constant_target", "sampler_repeats"])
def validation_labels(probe: Probe, unseen: float = 0.05) -> Findings:
    """Validation has classes that training lacks, or its labels mean something else."""
    help = "build one label mapping, and use it for both splits"
    for term in probe.terms:
        train, val = _labels(probe.train, term), _labels(probe.val, term)
        if train is None or val is None or not term.direct:
            continue
        new = ~torch.isin(val, train.to(val.dtype))
        if term.kind != "values" and probe.train.complete and new.float().mean() > unseen:
            if len(train) > 10 * len(train.unique()):
                message = f"{new.float().mean():.0%} of the validation labels never occur in training ({some(val[new].unique().tolist())})"
                yield warning(message, term.origin or "", f"{help}; shuffle before splitting")
                continue
        tables = [table for scan in probe.scans if (table := _table(probe, scan, term))]
        if len(tables) < 2 or tables[0][0].shape[1] != tables[1][0].shape[1] or len(val) < 60:
            continue
        # Each class's correlations with the columns, in each split, and whether they stand out from chance.
        ours, theirs = (x.T @ _standard(y) for x, y, _ in tables)
        clear = [(x.T @ _standard(y)).square().sum(0) > 5 * x.shape[1] / len(x) for x, y, _ in tables]
        opposed = (F.cosine_similarity(ours, theirs, dim=0) < 0.2) & clear[0] & clear[1]
        lost = clear[0].all() and ours.square().mean() > 20 / len(val) and _signal(probe, probe.val, term) is False
        if opposed.sum() >= min(2, len(opposed)) or lost:
            yield warning(
                "the validation labels do not match their inputs as the training labels do", term.origin or "", help
            )
