"""How the data is read: samplers, workers and repeated reads."""

import itertools
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_convert

from ..core.batches import fields, size
from ..findings import Findings, check, error, warning
from ..probe import Probe
from ..probe.scan import fingerprints, length, read


def _dataset(data: Any) -> Any:
    """The indexable data set behind a loader, if reading it runs any code of the user's."""
    dataset = getattr(data, "dataset", None)
    return None if isinstance(dataset, IterableDataset | TensorDataset) or not length(dataset) else dataset


def _values(item: Any) -> Tensor:
    parts = [t for t in fields(default_convert(item)).values() if not t.is_sparse]
    return torch.cat([torch.empty(0), *(t.detach().flatten().float().nan_to_num().cpu() for t in parts)])


@check
def one_shot_data(probe: Probe) -> Findings:
    """The data wraps a running iterator, so it cannot be read twice."""
    for scan in probe.scans:
        where = type(scan.data).__name__
        if scan.one_shot:
            message = f"the {scan.name} data wraps a one-shot iterator: preflight consumed {len(scan.batches)} batches"
            yield warning(message, where, "create the iterator inside __iter__")
        elif not scan.batches:
            yield error(f"the {scan.name} data yields no batches", where, "check its size and drop_last")


@check
def sampler_repeats(probe: Probe, least_distinct: float = 0.1) -> Findings:
    """An epoch repeats a few examples, or every worker streams the same ones."""
    loader, scan = probe.train_data, probe.train
    if isinstance(loader, list | tuple) or scan.examples < 32 or not scan.fields[0]:
        return
    keys = scan.fingerprints(list(scan.fields[0]))
    if length(loader) is None and len(scan.batches) > 8 and 0 < len(set(keys)) <= scan.sizes[0]:
        message = f"the stream repeats the same {len(set(keys))} examples in all {len(scan.batches)} batches read"
        yield warning(message, type(loader).__name__, "seed its generator once, not for each batch")
        return
    if not isinstance(loader, DataLoader):
        return
    varied = any(len(t[0].unique()) > 4 for t in scan.fields[0].values() if t.ndim > 1)  # twins by chance are rare
    if isinstance(loader.dataset, IterableDataset):
        counts, workers = Counter(keys), loader.num_workers
        lockstep = len(scan.batches) > 1 and keys[: scan.sizes[0]] == keys[scan.sizes[0] : 2 * scan.sizes[0]]
        copied = scan.complete and varied and all(count % max(workers, 1) == 0 for count in counts.values())
        if workers > 1 and keys and (lockstep or copied):
            message = f"each of the {workers} workers streams the same examples, so every one is repeated"
            yield error(message, type(loader.dataset).__name__, "shard the stream by get_worker_info()")
        return
    drawn = list(itertools.islice(loader.sampler, scan.examples))
    available = min(len(drawn), length(loader.dataset) or 0)
    if set(map(type, drawn)) == {int} and len(set(drawn)) < least_distinct * available:
        message = f"the sampler repeats {len(set(drawn))} distinct examples in {len(drawn):,} draws"
        yield warning(message, type(loader.sampler).__name__, "give it one weight for each example, not for each class")
    elif varied and len(set(keys)) < least_distinct * min(available, len(keys)):
        message = f"the data set repeats {len(set(keys))} distinct examples in {len(keys):,} reads"
        yield warning(message, type(loader.dataset).__name__, "check that __getitem__ uses its index")


@check
def data_changes(probe: Probe) -> Findings:
    """Reading an example changes the stored data, or gives another label each time."""
    for scan in probe.scans:
        if (dataset := _dataset(scan.data)) is None or not isinstance(scan.data, DataLoader):
            continue
        where = f"{type(dataset).__name__}.__getitem__"
        held = dataset[0]
        reads = [_values(held), *(_values(dataset[0]) for _ in range(3))]
        intact = _values(held).equal(reads[0])
        dataset[len(dataset) - 1]  # does reading another example overwrite the one held?
        if intact and not _values(held).equal(reads[0]):
            message = f"the {scan.name} data set returns one reused buffer, so a batch repeats the same example"
            yield error(message, where, "return a copy")
            return
        if len({len(values) for values in reads}) > 1:
            continue
        steps = torch.stack(reads).diff(dim=0)
        drifts = len(steps[0].nonzero()) > 8 and F.cosine_similarity(steps[:-1], steps[1:]).min() > 0.999
        if not intact or (drifts and _keeps_drifting(dataset, reads[-1], steps[-1])):
            message = f"the {scan.name} data changes between reads: reading an example modifies it in place"
            yield error(message, where, "transform a copy: x = self.x[i].clone()")
            return
        if scan is probe.train and steps.any() and any(t.field and t.kind != "values" for t in probe.terms):
            pairs = [(dataset[i], dataset[i]) for i in range(min(8, len(dataset)))]
            pairs = [pair for pair in pairs if isinstance(pair[0], tuple) and len(_values(pair[0][-1])) == 1]
            if sum(_values(a[:-1]).equal(_values(b[:-1])) and bool(a[-1] != b[-1]) for a, b in pairs) > 1:
                yield warning("the same input gets a different, random label between reads", where, "fix it once")


def _keeps_drifting(dataset: Any, last: Tensor, direction: Tensor) -> bool:
    """A random brightness moves values one way a few times by chance, but not many times."""
    reads = torch.stack([last, *(_values(dataset[0]) for _ in range(8))])
    return bool((reads.diff(dim=0) @ direction > 0).all())


@check(explained_by=["data_changes", "one_shot_data"])
def validation_random(probe: Probe) -> Findings:
    """Validation examples differ from one read to the next."""
    scan = probe.val
    dataset = _dataset(scan.data)
    changed = any(not _values(dataset[i]).equal(_values(dataset[i])) for i in range(min(8, length(dataset) or 0)))
    cheap = scan.complete and scan.batches and not scan.one_shot and not getattr(scan.data, "num_workers", 0)
    if cheap and not changed:
        again, names = next(read(scan.data), None), list(scan.fields[0])
        if again is not None and all(scan.column(name) is not None for name in names):
            keys = set(fingerprints(fields(again), names, size(again)))
            changed = len(keys - set(scan.fingerprints(names))) > len(keys) / 2
    if changed:
        message = "the validation data changes between reads: it is randomly augmented"
        yield warning(message, type(dataset or scan.data).__name__, "augment only the training split")


@check(explained_by=["data_changes"])
def workers_share_randomness(probe: Probe) -> Findings:
    """Every worker, or every epoch, draws the same random augmentations."""
    loader = probe.train_data
    if not isinstance(loader, DataLoader) or not loader.num_workers or (dataset := _dataset(loader)) is None:
        return
    if len({tuple(_values(dataset[0])[:4096].tolist()) for _ in range(8)}) < 8:
        return  # too little randomness for a repeat to mean anything
    if loader.num_workers == 1 and loader.persistent_workers:
        return
    workers = min(2, loader.num_workers)
    options = {"worker_init_fn": loader.worker_init_fn, "multiprocessing_context": loader.multiprocessing_context}
    same = DataLoader(dataset, None, sampler=[0] * 4 * workers, num_workers=workers, **options)
    reads = [[_values(item) for item in same] for _ in range(3 - workers)]
    one, other = reads if workers == 1 else (reads[0][::2], reads[0][1::2])
    if all(map(Tensor.equal, one, other)):
        message = f"every {'epoch' if workers == 1 else 'worker'} repeats the same random augmentations: workers copy one generator"
        help = "draw from torch's global generator, or seed yours from torch.initial_seed() in worker_init_fn"
        yield warning(message, type(dataset).__name__, help)
