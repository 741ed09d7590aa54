"""The part of a stream that falls to one worker of one rank."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ..core.checksums import mark_of
from ..core.seeding import mix, seed_all
from .fetching import Collate

EXAMPLES_COMPARED = 32  # two shares of a stream would hardly agree on this many by chance


@dataclass(frozen=True)
class Seat:
    """A rank among the ranks, or a worker among the workers."""

    number: int
    count: int
    takes_turns: bool  # the stream gives all of them the same examples, so each skips the others'


@dataclass
class Share(IterableDataset[Any]):
    """One pass, in batches."""

    stream: Any
    collate: Collate
    batch_size: int
    seed: int
    rank: Seat
    workers_take_turns: bool
    epoch: int
    whole_batches: bool
    resumed_at: int = 0
    examples_read: int = 0
    has_ended: bool = False  # by then, a stream's own state may be that of its next epoch

    def __iter__(self) -> Iterator[Any]:
        if self.has_ended and self.resumed_at:
            return
        examples = self._own_examples()
        previous: list[Any] = []
        while batch := list(itertools.islice(examples, self.batch_size)):
            if self.whole_batches:  # BatchNorm cannot train on a last batch of one
                batch = (previous + batch)[-self.batch_size :]
            previous = batch
            yield self.collate(batch)

    def _seats(self) -> list[Seat]:
        worker = get_worker_info()
        if worker is None:
            return [self.rank]
        return [self.rank, Seat(worker.id, worker.num_workers, self.workers_take_turns)]

    def _own_examples(self) -> Iterator[Any]:
        own_turn = 0
        turns = 1
        seed = mix(self.seed, self.epoch)
        for seat in self._seats():
            if seat.takes_turns:  # they must all see one sequence, so they keep one seed
                own_turn = own_turn * seat.count + seat.number
                turns *= seat.count
            elif seat.count > 1:
                seed = mix(seed, seat.number)

        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(self.epoch)
        self.examples_read = self.resumed_at
        seed_all(mix(seed, self.examples_read))
        for example in self.stream:
            turn = self.examples_read % turns
            self.examples_read += 1
            if turn == own_turn:
                yield example
            seed_all(mix(seed, self.examples_read))  # a step may have run since the last example
        self.has_ended = True


class StatefulShare(Share):
    """For a stream that can say where it is. torchdata carries that to and from the workers."""

    def state_dict(self) -> dict[str, Any]:
        return {"examples_read": self.examples_read, "has_ended": self.has_ended, "stream": self.stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.resumed_at = state["examples_read"]
        self.examples_read = state["examples_read"]
        self.has_ended = state["has_ended"]
        self.stream.load_state_dict(state["stream"])


@dataclass
class Opening(IterableDataset[Any]):
    """Gives one mark of how the stream begins for each worker. Equal marks show that it does not shard itself."""

    stream: Any
    collate: Collate
    seed: int

    def __iter__(self) -> Iterator[int]:
        seed_all(self.seed)
        examples = list(itertools.islice(self.stream, EXAMPLES_COMPARED))
        yield mark_of(self.collate(examples)) if examples else 0
