"""The training data: its scale, its order, and how its labels relate to its inputs."""

import torch
from torch import Tensor

from ..core.batches import size
from ..core.errors import some
from ..findings import Findings, check, error, warning
from ..probe import Probe
from ..probe.summary import rms
from ..probe.table import Table, labels_of, table_of
from ..probe.terms import find_terms
from ..probe.trace import NORMS, Op

UNUSABLE = ("constant_target", "data_not_finite", "sampler_repeats", "data_changes")


def _gain(layer: Op) -> float:
    """How much its weights scale the spread of its input."""
    return max((rms(w.detach()) * w[0].numel() ** 0.5 for w in layer.weights if w.ndim > 1), default=1.0)


@check(explained_by=["data_not_finite"])
def input_scale(probe: Probe, largest: float = 20.0, smallest: float = 0.02) -> Findings:
    """The inputs are huge or hardly vary, and no norm makes up for it."""
    help = "standardize the inputs once, with the training split's mean and std"
    for op in probe.trace.layers:
        given = [parent for parent in op.parents if parent.sources]
        if op.incoming is None or op.sample is None or len(given) != 1 or given[0].learned or probe.resumed:
            continue
        if any(o.name in NORMS for o in given[0].ancestors()) or any(o.name == "batch_norm" for o in op.children):
            continue
        where, (low, high) = some(sorted(op.sources)), op.incoming.aminmax()
        columns = op.incoming.square().mean(0).sqrt()
        if rms(columns) > largest or columns.max() > 10 * largest:
            if given[0].shape[1:] == columns.shape and columns.max() > 10 * columns.median():
                where += f", column {int(columns.argmax())}"
            if probe.is_fresh(op) or rms(op.sample) > largest:  # a trained layer may expect it
                yield warning(f"the input scale is too large: values run from {low:.4g} to {high:.4g}", where, help)
                return
        elif 0 < high - low < smallest and op.incoming.std() * _gain(op) < smallest:
            message = f"the input scale is tiny: values run from {low:.4g} to {high:.4g}; was it normalized twice?"
            yield warning(message, where, help)
            return


@check(explained_by=["every_label_ignored", "sampler_repeats"])
def constant_target(probe: Probe) -> Findings:
    """Every training target has the same value."""
    for index, term in enumerate(probe.terms):
        values = probe.train.values(term.field) if term.field else torch.empty(0)
        values = values[values != term.ignored]
        if len(values) >= 32 and bool((values == values[0]).all()):
            message = f"the target is the same, {values[0].item():g}, in {probe.train}: there is one class only"
            help = "check how the labels are read and cast" + ("" if probe.train.complete else ", and shuffle the data")
            report = error if probe.train.complete and len(probe.terms) == 1 else warning
            yield report(message, term.field or "", help)
        elif term.labelled and term.origin and size(term.target) >= 16 and term.target.min() == term.target.max():
            if (given := probe.trace.fields[term.origin]).eq(given[0] if given.ndim else given).all():
                continue  # the first batch is just like that
            runs = probe.other_runs(3 if probe.costly else 30)
            if all((t.target == term.target.max()).all() for run in runs for t in find_terms(run)[index:][:1]):
                message = f"every label that {term.name} gets is the same, {term.target.max()}: there is one class only"
                yield warning(message, term.op.where, f"check how the step makes them from {term.origin}")


@check(explained_by=["constant_target", "sampler_repeats"])
def sorted_data(probe: Probe) -> Findings:
    """The training data comes sorted by its label, or nearly so."""
    for term in probe.terms:
        labels = labels_of(probe.train, term)
        if labels is None or len(labels) < 32 or len(probe.train.batches) < 2:
            continue
        _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
        differ = 1 - float((counts / len(labels)).square().sum())  # how often two labels would, by chance
        lag = max(probe.train.sizes[0], 8)  # past the runs that a class-balanced sampler makes within a batch
        changing = [(classes[k:] != classes[:-k]).float().mean() for k in (lag, lag + 1)]
        clumped = len(labels) > 8 * lag and max(changing) < 0.6 * differ
        monotone = bool((classes.diff() >= 0).all() or (classes.diff() <= 0).all())
        if differ * len(labels) > 10 and (monotone or (clumped and differ * len(labels) > 50)):
            changes = int(classes.diff().count_nonzero())
            message = f"the data is sorted by its label, not shuffled: it changes {changes} times in {probe.train}"
            yield warning(message, term.origin or "", "pass shuffle=True, or shuffle the whole stream")
            return


def _explained_by_class(table: Table, least: float) -> Tensor:
    """The share of each column's variance that the class explains; zeros unless such columns tell all classes apart."""
    y = table.y[:, table.y.any(0)].float()
    counts = y.sum(0)[:, None]
    means = y.T @ table.x / counts
    explained = (means.square() * counts).sum(0)
    if len(y) < 4 * len(counts) or (counts >= 5).sum() < 2 or explained.max() <= least:
        return torch.zeros_like(explained)
    return explained * (torch.pdist(means[:, explained > least]).min() > 1e-3 / len(y) ** 0.5)


@check(explained_by=UNUSABLE)
def target_leak(probe: Probe, suspicious: float = 0.98) -> Findings:
    """Input columns hold the target."""
    help = "drop it, with anything else computed from the target"
    for term in probe.terms:
        if (table := table_of(probe, probe.train, term)) is None or len(table.names) < 2:
            continue
        classes = table.y.dtype == torch.bool
        explained = _explained_by_class(table, suspicious) if classes else table.correlations.flatten().square()
        found, others = torch.where(explained > suspicious)[0].tolist(), explained[explained <= suspicious]
        exact = explained.max() > 0.9999
        if exact or (0 < len(found) < len(others) and (classes or others.max() < 0.9)):  # a smooth series is no leak
            message = f"the target leaks into the features: it explains {explained.max():.2%} of a column's variance"
            yield (error if exact else warning)(message, some(table.names[i] for i in found), help)
        elif not classes and not found and len(table.names) <= 256:
            steps = table.x[table.y.flatten().argsort()].diff(dim=0)
            monotone = ((steps >= 0).all(0) | (steps <= 0).all(0)) & (steps.count_nonzero(0) > len(steps) / 10)
            if found := torch.where(monotone)[0].tolist():
                message = "the target leaks into the features: a column puts the examples in exactly its order"
                yield warning(message, some(table.names[i] for i in found), help)


@check(explained_by=UNUSABLE)
def labels_unrelated(probe: Probe) -> Findings:
    """Nothing in the inputs predicts the labels, as when the two were shuffled apart."""
    if len(probe.terms) != 1 or len(probe.trace.tail[-1].sources) > 2:
        return  # the signal may lie in ids or weights, which this does not read
    [term] = probe.terms
    table = table_of(probe, probe.train, term)
    if table is None or not term.field or len(table.x) < 200 or table.has_signal:
        return
    x, val = table.x[:, :256], table_of(probe, probe.val, term) if probe.val_data is not None else None
    structured = (x.T @ x).fill_diagonal_(0).square().sum() > 3 * x.shape[1] ** 2 / len(x)  # not made-up noise
    if (structured and (len(x) >= 300 or (val and val.has_signal))) or (val and len(val.x) >= 200 and val.has_signal):
        message = f"the labels look unrelated to the inputs: {len(x):,} examples show no more signal than shuffled ones"
        yield warning(message, term.field, "shuffle, sort and filter the inputs and their labels together")
