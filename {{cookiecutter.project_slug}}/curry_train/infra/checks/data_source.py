"""How the data is read: samplers, workers and repeated reads."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..findings import Finding, Findings, check, error, warning
from ..probe import Probe
from ..probe.repeats import examples_are_varied, repeated_examples, repeated_indices, streamed_by_every_worker
from ..probe.rereads import (
    differs_when_reread,
    indexed_dataset,
    relabelled_examples,
    side_effects,
    workers_repeat_draws,
)
from ..probe.scan import length

FEWEST_EXAMPLES = 32  # fewer say nothing about how often they repeat
FEWEST_STREAMED_BATCHES = 9  # a shorter stream may just be a small data set
FEWEST_RELABELLED = 2  # one may be an unreadable example, for which the data set draws a stand-in


def _reader(data: Any) -> str:
    """For a finding's place: the class whose code reads the examples."""
    dataset = indexed_dataset(data)
    return type(data if dataset is None else dataset).__name__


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
    data = probe.train_data
    if probe.train.examples < FEWEST_EXAMPLES or not probe.train.fields[0]:
        return
    finding = _stream_stands_still(probe) if length(data) is None else None
    if finding is None and isinstance(data, DataLoader):
        if isinstance(data.dataset, IterableDataset):
            finding = _stream_not_sharded(probe, data)
        else:
            finding = _epoch_too_narrow(probe, data, least_distinct)
    if finding:
        yield finding


def _stream_stands_still(probe: Probe) -> Finding | None:
    batches = len(probe.train.batches)
    distinct = repeated_examples(probe).distinct
    if batches < FEWEST_STREAMED_BATCHES or not 0 < distinct <= probe.train.sizes[0]:
        return None
    message = f"the stream repeats the same {distinct} examples in all {batches} batches read"
    return warning(message, type(probe.train_data).__name__, "seed its generator once, not for each batch")


def _stream_not_sharded(probe: Probe, loader: DataLoader[Any]) -> Finding | None:
    if loader.num_workers < 2 or not streamed_by_every_worker(probe, loader.num_workers):
        return None
    message = f"each of the {loader.num_workers} workers streams the same examples, so every one is repeated"
    return error(message, type(loader.dataset).__name__, "shard the stream by get_worker_info()")


def _epoch_too_narrow(probe: Probe, loader: DataLoader[Any], least_distinct: float) -> Finding | None:
    available = length(loader.dataset) or 0
    indices = repeated_indices(probe)
    if indices and indices.reachable < least_distinct * min(available, indices.draws):
        message = f"the sampler repeats {indices.distinct} distinct examples in {indices.draws:,} draws"
        help = "have it draw from every index: one weight for each example, not for each class"
        certain = indices.distinct < probe.train.sizes[0]  # the whole epoch has too few to fill one batch
        report = error if certain else warning
        return report(message, type(loader.sampler).__name__, help)
    examples = repeated_examples(probe)
    if examples.reachable < least_distinct * min(available, examples.draws) and examples_are_varied(probe):
        message = f"the data set repeats {examples.distinct} distinct examples in {examples.draws:,} reads"
        return warning(message, type(loader.dataset).__name__, "check that __getitem__ uses its index")
    return None


@check
def data_changes(probe: Probe) -> Findings:
    """Reading an example changes the stored data, or gives another label each time."""
    for scan in probe.scans:
        effects = side_effects(probe, scan)
        where = f"{_reader(scan.data)}.__getitem__"
        if effects.reuses_buffer:
            message = f"the {scan.name} data set returns one reused buffer, so a batch repeats the same example"
            yield error(message, where, "return a copy")
            return
        if effects.modifies_stored:
            message = f"the {scan.name} data changes between reads: reading an example modifies it in place"
            yield error(message, where, "transform a copy: x = self.x[i].clone()")
            return
    label_fields = {term.field for term in probe.terms if term.field and term.kind != "values"}
    if any(relabelled_examples(probe, field) >= FEWEST_RELABELLED for field in label_fields):
        message = "the same input gets a different, random label between reads"
        yield warning(message, f"{_reader(probe.train_data)}.__getitem__", "work out each label once, and store it")


@check(explained_by=["data_changes", "one_shot_data"])
def validation_random(probe: Probe) -> Findings:
    """Validation examples differ from one read to the next."""
    if differs_when_reread(probe, probe.val):
        message = "the validation data changes between reads: it is randomly augmented"
        yield warning(message, _reader(probe.val.data), "augment only the training split")


@check(explained_by=["data_changes"])
def workers_share_randomness(probe: Probe) -> Findings:
    """Every worker, or every epoch, draws the same random augmentations."""
    loader = probe.train_data
    if isinstance(loader, DataLoader) and workers_repeat_draws(probe):
        reader = "epoch" if loader.num_workers == 1 else "worker"
        yield warning(
            f"every {reader} repeats the same random augmentations: workers copy one generator",
            _reader(loader),
            "draw from a global generator, with no fixed seed in worker_init_fn, or seed yours from torch.initial_seed()",
        )
