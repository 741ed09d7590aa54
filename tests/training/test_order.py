"""Which examples each step gets, and their randomness."""

import itertools
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Toy, assert_resumes_exactly, run
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, RandomSampler, Subset, TensorDataset, default_collate

from curry_train.infra.core.seeding import mix, seed_all
from curry_train.infra.distributed import World
from curry_train.infra.task import Batched, Task, UserError
from curry_train.infra.training.fetching import Fetcher
from curry_train.infra.training.indexed import IndexedSource
from curry_train.infra.training.source import Reading

CPU = torch.device("cpu")
DRAWS = {"python": random.random, "numpy": np.random.random, "torch": lambda: float(torch.rand(()))}


def source(dataset, batch_size, rank=0, size=1, accumulate=1, workers=0, collate=default_collate):
    return IndexedSource(dataset, Reading(collate, 0, batch_size, accumulate, workers, World(CPU, rank, size)))


def first_batches(source, count, after=0):
    return [batch for [batch] in itertools.islice(source.steps(after), count)]


@given(st.integers(1, 40), st.integers(6, 20), st.integers(1, 3), st.integers(1, 2))
def test_ranks_share_out_each_epoch_exactly(count, batch_size, size, accumulate):
    sources = [source(TensorDataset(torch.arange(count)), batch_size, rank, size, accumulate) for rank in range(size)]
    steps = itertools.islice(zip(*(each.steps(0) for each in sources)), count)
    seen = torch.cat([part[0] for ranks in steps for parts in ranks for part in parts])
    assert seen.view(batch_size, count).sort().values.equal(torch.arange(count).expand(batch_size, -1))
    once = [batch[0] for each in sources for batch in each.one_pass()]
    assert sorted(torch.cat(once).tolist()) == list(range(count))
    previewed = torch.cat([batch[0] for batch in sources[0].preview(training=True)])
    assert previewed.equal(seen[:count])


@given(st.lists(st.sets(st.sampled_from(sorted(DRAWS))), min_size=6, max_size=6))
def test_seeding_only_the_generators_in_use_gives_what_seeding_all_would(uses):
    class Drawing:
        def __getitem__(self, index):
            return [DRAWS[name]() for name in sorted(uses[index])]

    expected = []
    for place in range(6):
        seed_all(mix(7, place))
        expected.append(Drawing()[place])
    fetcher = Fetcher(Drawing(), list, 7)
    assert [example for at in (0, 2, 4) for example in fetcher.fetch(at, torch.arange(at, at + 2))] == expected


@pytest.mark.parametrize("as_dict", [False, True])
def test_balanced_sampling_draws_each_class_equally(as_dict):
    examples = [(torch.randn(3), int(index < 10)) for index in range(500)]
    balanced = source([{"a": x, "b": y} for x, y in examples] if as_dict else examples, 50)
    balanced.choose_order(Task(), "balanced")
    labels = torch.cat([batch["b" if as_dict else 1] for batch in first_batches(balanced, 40)])
    assert labels.float().mean() == pytest.approx(0.5, abs=0.04)


def test_a_tasks_weights_are_followed():
    class Weighted(Task):
        def sample_weights(self, dataset):
            return [0, 1, 3]

    weighted = source([0, 1, 2], 100)
    weighted.choose_order(Weighted(), "shuffled")
    counts = Counter(torch.cat(first_batches(weighted, 20)).tolist())
    assert counts[0] == 0 and counts[2] / counts[1] == pytest.approx(3, rel=0.15)


def test_batching_by_length_leaves_little_padding_and_reads_everything():
    dice = random.Random(0)
    texts = [([index] * dice.randint(1, 100), 0) for index in range(403)]
    by_length = source(texts, 8, collate=list)
    by_length.choose_order(Task(), "length")
    epoch = first_batches(by_length, 51)
    padded = sum(len(batch) * max(len(text) for text, _ in batch) for batch in epoch)
    assert padded < 1.1 * sum(len(text) for text, _ in texts)
    assert {text[0] for batch in epoch for text, _ in batch} == set(range(403))
    assert first_batches(by_length, 51, after=51) != epoch


class OwnSampler(Toy):
    def batch_sampler(self, dataset, batch_size):
        return BatchSampler(RandomSampler(dataset), batch_size, drop_last=False)


def test_a_tasks_own_sampler_resumes_exactly_and_sets_the_epoch():
    sampled = ["trainer.batch_size=50", "trainer.max_epochs=6", "trainer.accumulate=4"]
    assert_resumes_exactly(*sampled, task="test_order.OwnSampler")
    assert run(*sampled, "run_dir=whole", "resume=latest", task="test_order.OwnSampler")["best"]
    assert max(path.name for path in Path("whole/checkpoints").glob("step*")) == "step-000000030.pt"


@pytest.mark.parametrize(
    ("hook", "value", "named"),
    [
        ("sample_weights", [1, 2, 3], "one weight for each of 203 examples"),
        ("sample_weights", [-1] * 203, "0 or more"),
        ("batch_sampler", iter([[0]]), "not an iterator"),
        ("batch_sampler", [0, 1], "lists of indices"),
    ],
)
def test_a_mistaken_order_is_named(monkeypatch, hook, value, named):
    monkeypatch.setattr(Toy, hook, lambda *_: value)
    with pytest.raises(UserError, match=named):
        run()


def test_a_subset_of_a_data_set_that_builds_whole_batches():
    class Doubles(Batched):
        def __len__(self):
            return 10

        def __getitems__(self, indices):
            return (2 * torch.as_tensor(indices),)

    nested = Subset(Subset(Doubles(), [9, 7, 5, -7]), [3, 0])
    assert source(nested, 2).first_batch()[0].tolist() == [6, 18]


X = torch.arange(24.0).view(6, 4)
Y = torch.arange(6)


def skipping_bad_examples(index):
    try:
        return X[index] / X[index].max(), Y[index]
    except Exception:
        return X[0], Y[0]


ONLY_LOOK_UP = [
    lambda i: (X if isinstance(i, int) else -X)[i],
    lambda i: (X[i], Y[i]),
    lambda i: {"x": X[i], "y": Y[i]},
    lambda i: X[i],
]
DO_MORE = [
    lambda i: (X[i] / X[i].max(), Y[i]),
    lambda i: (X[i], int(Y[i])),
    lambda i: (X[i], i),
    lambda i: (X[i], 0),
    lambda i: (X[i, :2], Y[i]),
    lambda i: (X[i][:2], Y[i]),
    lambda i: (X[Y.flip(0)[i]], Y[i]),
    lambda i: (X.numpy()[i], Y[i]),
    lambda i: ((X if i == 3 else -X)[i], Y[i]),
    lambda i: ((X if i in {3} else -X)[i], Y[i]),
    lambda i: ((X if Y[i] else -X)[i], Y[i]),
    lambda i: ((-X if torch.is_tensor(X[i]) else X)[i], Y[i]),
    lambda i: ((X if f"{i}" == "3" else -X)[i], Y[i]),
    lambda i: ((X if random.random() < 0.5 else -X)[i], Y[i]),
    skipping_bad_examples,
]


@pytest.mark.parametrize("read", [*ONLY_LOOK_UP, *DO_MORE])
def test_a_batch_is_taken_in_one_piece_only_where_that_gives_the_same(read):
    class Rows:
        def __getitem__(self, index):
            return read(index)

    indices = [3, 0, 5, 3, 1, 2]
    examples = []
    for place, index in enumerate(indices):
        seed_all(mix(7, place))
        examples.append(read(index))
    fetcher = Fetcher(Rows(), default_collate, 7)
    torch.testing.assert_close(fetcher.fetch(0, torch.tensor(indices)), default_collate(examples), rtol=0, atol=0)
    assert fetcher.may_look_up == (read in ONLY_LOOK_UP)


@pytest.mark.parametrize("index", [6, -7])
def test_a_subsets_index_past_the_end_is_not_wrapped_round(index):
    with pytest.raises(IndexError):
        source(Subset(TensorDataset(X, Y), [0, index]), 2).first_batch()
