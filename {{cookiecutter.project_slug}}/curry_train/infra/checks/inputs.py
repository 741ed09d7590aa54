"""The inputs' scale, and how training and validation data relate."""

from collections import Counter

import torch
from torch import Tensor

from ..findings import Findings, check, error, warning
from ..probe import Probe
from ..probe.summary import rms
from ..probe.trace import NORMS
from . import some


@check(explained_by=["data_not_finite"])
def input_scale(probe: Probe, largest: float = 20.0, smallest: float = 0.02) -> Findings:
    """The inputs are huge or tiny, and no norm makes up for it."""
    for op in probe.trace.layers:
        given = [parent for parent in op.parents if parent.sources]
        if op.incoming is None or op.sample is None or len(given) != 1 or given[0].learned or probe.resumed:
            continue
        if any(parent.name in NORMS for parent in given[0].ancestors()):
            continue
        where, peak = some(sorted(op.sources)), float(op.incoming.abs().max())
        columns = op.incoming.square().mean(0).sqrt()
        help = "standardize the inputs once, with the training split's mean and std"
        normed = any(child.name == "batch_norm" for child in op.children)
        if (
            not normed
            and (rms(columns) > largest or columns.max() > 10 * largest)
            and (probe.is_fresh(op) or rms(op.sample) > largest)
        ):
            if len(given[0].shape) == 2 and columns.max() > 10 * columns.median() and given[0].shape[1] == len(columns):
                where += f", column {int(columns.argmax())}"
            yield warning(
                f"the input scale is too large: rms {rms(columns):.3g}, with values up to {peak:.4g}", where, help
            )
            return
        if not normed and 0 < peak < smallest and rms(op.sample - op.sample.mean(0)) < smallest:
            yield warning(f"the input scale is tiny: no value is above {peak:.2g}; was it divided twice?", where, help)
            return


def _by_column(values: Tensor) -> Tensor:
    """As [values, columns]: a table's features, an image's channels."""
    values = values[:: len(values) // 2000 + 1].float().nan_to_num(0, 0, 0)
    return values.reshape(-1, 1) if values.ndim < 2 else values.movedim(1, -1).flatten(0, -2)


def _disagreement(train: Tensor, val: Tensor, limit: float) -> str:
    a, b = _by_column(train), _by_column(val)
    (std_a, mean_a), (std_b, mean_b) = torch.std_mean(a), torch.std_mean(b)
    # Outliers move a std, so the mean absolute deviation has to agree.
    ratios = torch.stack([std_b / std_a, (b - mean_b).abs().mean() / (a - mean_a).abs().mean()])
    if (ratios > 2).all() or (ratios < 0.5).all() or (mean_a - mean_b).abs() > 1.5 * limit * max(std_a, std_b):
        return f"mean {mean_b:.3g} and std {std_b:.3g}, against {mean_a:.3g} and {std_a:.3g} in training"
    if a.shape[1] == b.shape[1] > 1:
        spread = torch.maximum(a.std(0), b.std(0)).clamp_min(0.01 * std_a)
        moved = ((a.mean(0) - b.mean(0)).abs() > limit * spread).nonzero().flatten().tolist()
        if len(moved) > max(1, a.shape[1] / 5):
            return f"other means than in training in {len(moved)} of {a.shape[1]} columns ({some(moved)})"
    return ""


@check(explained_by=["data_not_finite", "sorted_data", "sampler_repeats"])
def validation_differs(probe: Probe, shift: float = 0.8) -> Findings:
    """Validation inputs or targets are scaled or ordered otherwise than training ones."""
    targets = [term.field for term in probe.terms if term.field and term.kind == "values"]
    for name in dict.fromkeys(probe.trace.inputs + targets):
        train, val = probe.train.column(name), probe.val.column(name)
        if train is None or val is None or not train.is_floating_point() or min(len(train), len(val)) < 30:
            continue
        if found := _disagreement(train, val, shift if probe.val.complete else 2 * shift):
            help = "preprocess both splits alike, with the training split's statistics"
            yield warning(
                f"the validation {'inputs' if name in probe.trace.inputs else 'targets'} have {found}", name, help
            )
            return


@check
def validation_overlap(probe: Probe, warn_above: float = 0.02, error_above: float = 0.1) -> Findings:
    """Validation examples are also in the training data, more often than the inputs repeat by nature."""
    val, train = probe.val.fingerprints(probe.trace.inputs), Counter(probe.train.fingerprints(probe.trace.inputs))
    if len(val) < 2 or not train:
        return
    shared = sum(key in train for key in val)
    by_nature = sum(count for count in train.values() if count > 1) / train.total()
    if len(set(val)) == len(val) >= 50 and by_nature > 0.3:
        by_nature = 0  # the repeats come from sampling, since validation has none
    beyond_nature = shared / len(val) - 2 * by_nature
    measured = [x for name in probe.trace.inputs if (x := probe.val.column(name)) is not None and x.is_floating_point()]
    unlikely = shared > warn_above * len(val) and any(len(x[:256].unique()) > 2 * len(x[:256]) for x in measured)
    if shared < 3 or not (beyond_nature > warn_above or unlikely):
        return
    if len(probe.train.batches) == len(probe.val.batches) == 1 and probe.train.examples == probe.val.examples:
        if any(
            not t.equal(probe.val.fields[0].get(name, t)) for name, t in probe.train.fields[0].items()
        ) and shared == len(val):
            return  # one graph, split by masks
    message = f"{shared} of {len(val)} validation examples are also in the training data, so the splits overlap"
    help = "split before any oversampling or augmentation, and keep duplicates on one side"
    yield (error if beyond_nature > error_above else warning)(message, some(probe.trace.inputs), help)
