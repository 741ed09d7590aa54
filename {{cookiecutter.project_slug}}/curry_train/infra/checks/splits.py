"""How the validation data relates to the training data."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import some
from ..findings import Findings, check, error, warning
from ..probe import Probe
from ..probe.table import labels_of, table_of


def _by_column(values: Tensor) -> Tensor:
    """As [values, columns]: a table's features, an image's channels."""
    values = values[:: values.numel() // 2**20 + 1].float().nan_to_num(0, 0, 0)
    return values.reshape(-1, 1) if values.ndim < 2 else values.movedim(1, -1).flatten(0, -2)


def _other_scale(train: Tensor, val: Tensor, limit: float) -> str:
    a, b = _by_column(train), _by_column(val)
    (std_a, mean_a), (std_b, mean_b) = torch.std_mean(a), torch.std_mean(b)
    # Outliers move a std, so the range of the middle 80% has to agree, unless the data is too sparse to have one.
    middles = [x.flatten()[:: x.numel() // 2000 | 1].quantile(torch.tensor([0.1, 0.9])).diff()[0] for x in (a, b)]
    ratios = torch.stack([std_b / std_a, middles[1] / middles[0] if any(middles) else std_b / std_a])
    if (ratios > 2).all() or (ratios < 0.5).all() or (mean_a - mean_b).abs() > 1.5 * limit * max(std_a, std_b):
        return f"mean {mean_b:.3g} and std {std_b:.3g}, against {mean_a:.3g} and {std_a:.3g} in training"
    if a.shape[1] == b.shape[1] > 1:
        spread = torch.maximum(a.std(0), b.std(0)).clamp_min(0.01 * std_a)
        moved = torch.where((a.mean(0) - b.mean(0)).abs() > limit * spread)[0].tolist()
        if len(moved) > max(1, a.shape[1] / 5):
            return f"other means than in training in {len(moved)} of {a.shape[1]} columns ({some(moved)})"
    return ""


def _other_tokens(train: Tensor, val: Tensor) -> str:
    if train.ndim != 2 or train.shape[1] < 16 or train.dtype != torch.long or min(train.min(), val.min()) < 0:
        return ""
    ids, places = torch.cat([train.flatten(), val.flatten()]).unique(return_inverse=True)
    a, b = (part.bincount(minlength=len(ids)) for part in places.split([train.numel(), val.numel()]))
    common = a.argsort(descending=True)[1:11]  # the commonest may be padding
    ours, theirs = (counts[common].sum() / (counts.sum() - counts[a.argmax()]).clamp_min(1) for counts in (a, b))
    if ours * val.numel() > 200 and theirs < 0.3 * ours:
        return f"another vocabulary: ten common ids make up {ours:.0%} of training, and {theirs:.0%} here"
    return ""


@check(explained_by=["data_not_finite", "sorted_data", "sampler_repeats"])
def validation_differs(probe: Probe, shift: float = 0.8) -> Findings:
    """Validation inputs or targets are scaled, ordered or tokenized otherwise than training ones."""
    kinds = {term.field: "targets" for term in probe.terms if term.field and term.kind == "values"}
    for name, kind in (kinds | dict.fromkeys(probe.trace.inputs, "inputs")).items():
        train, val = probe.train.column(name), probe.val.column(name)
        if train is None or val is None or min(len(train), len(val)) < 30:
            continue
        limit = shift if probe.val.complete else 2 * shift  # the start of a sorted split is no fair sample
        if found := _other_scale(train, val, limit) if train.is_floating_point() else _other_tokens(train, val):
            help = "preprocess both splits alike, with what was learned from the training split"
            yield warning(f"the validation {kind} have {found}", name, help)
            return


def _near_copies(train: Tensor, val: Tensor) -> float:
    """The share of validation examples that lie far closer to one training example than to its neighbours."""
    if train.shape[1:] != val.shape[1:] or len(train) < 100 or train[0].numel() < 16:
        return 0.0
    columns = slice(None, None, train[0].numel() // 512 | 1)
    a, b = (x.flatten(1)[:, columns].float().nan_to_num() for x in (train[:5000], val[:64]))
    distances = torch.cdist(b - a.mean(0), a - a.mean(0))
    nearest = distances.topk(12, largest=False).values
    return float(((nearest[:, 0] < 0.1 * nearest[:, -1]) & (nearest[:, -1] > 0.25 * distances.mean(1))).float().mean())


@check(explained_by=["data_changes"])
def validation_overlap(probe: Probe, warn_above: float = 0.02, error_above: float = 0.1) -> Findings:
    """Validation examples, or noisy copies, are in the training data more often than the inputs repeat by nature."""
    inputs, help = probe.trace.inputs, "split before any oversampling or augmentation, and keep duplicates on one side"
    val, train = probe.val.fingerprints(inputs), Counter(probe.train.fingerprints(inputs))
    if len(val) < 2 or not train:
        return
    shared = sum(key in train for key in val)
    if shared == len(val) == train.total() and len(probe.train.batches) == len(probe.val.batches) == 1:
        if any(not t.equal(probe.val.fields[0].get(name, t)) for name, t in probe.train.fields[0].items()):
            return  # one graph, split by masks
    by_nature = sum(count for count in train.values() if count > 1) / train.total()
    if len(set(val)) == len(val) >= 50 and by_nature > 0.3:
        by_nature = 0  # the repeats come from sampling, since validation has none
    excess = shared / len(val) - 2 * by_nature
    pairs = [(probe.train.column(name), probe.val.column(name)) for name in inputs]
    floats = [(a, b) for a, b in pairs if a is not None and b is not None and a.is_floating_point()]
    if shared > max(2, warn_above * len(val)):
        if excess > warn_above or any(len(b[:256].unique()) > 2 * len(b[:256]) for _, b in floats):  # none by chance
            message = f"{shared} of {len(val)} validation examples are also in the training data, so the splits overlap"
            yield (error if excess > error_above else warning)(message, some(inputs), help)
    elif len(floats) == len(inputs) == 1 and (share := _near_copies(*floats[0])) > 0.25:
        message = f"{share:.0%} of the validation examples tested nearly duplicate training ones, so the splits overlap"
        yield warning(message, some(inputs), help)


@check(explained_by=["labels_unrelated", "validation_differs", "constant_target", "sampler_repeats", "data_changes"])
def validation_labels(probe: Probe, unseen: float = 0.05) -> Findings:
    """Validation has classes that training lacks, or its labels mean something else."""
    help = "shuffle before splitting, and use one label mapping for both splits"
    for term in probe.terms:
        train, val = labels_of(probe.train, term), labels_of(probe.val, term)
        if train is None or val is None or not term.direct or not term.origin:
            continue
        new = val[~torch.isin(val.double(), train.double())]
        if term.kind != "values" and probe.train.complete and len(new) > unseen * len(val):
            if len(train) > 10 * len(train.unique()):
                message = f"{len(new) / len(val):.0%} of the validation labels never occur in training"
                yield warning(f"{message}: {some(new.unique().tolist())}", term.origin, help)
                continue
        ours, theirs = table_of(probe, probe.train, term), table_of(probe, probe.val, term)
        if not ours or not theirs or ours.names != theirs.names or len(val) < 60:
            continue
        # For each class: whether its correlations with the columns stand out from chance, and point the same way.
        clear = [table.correlations.square().mean(0) > 5 / len(table.x) for table in (ours, theirs)]
        opposed = (F.cosine_similarity(ours.correlations, theirs.correlations, dim=0) < 0.2) & clear[0] & clear[1]
        expected = clear[0].all() and ours.correlations.square().mean() > 12 / len(theirs.x)
        expected = expected and theirs.y.count_nonzero(0).min() >= 15
        if opposed.sum() >= min(2, len(opposed)) or (expected and not theirs.has_signal):
            yield warning("the validation labels do not match their inputs as training labels do", term.origin, help)
