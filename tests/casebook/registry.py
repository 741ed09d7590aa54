"""The casebook: planted faults, and healthy set-ups that resemble them. Every label is model-labelled.

A case is a function that returns a `Setup`, marked with `@fault("check_name")` or `@healthy`. Each file in
`cases/` is one topic, and keeps a fault beside its healthy twin.

    case_named("pixels_left_at_255").build()    # one set-up, seeded
    load(["scores", "labels"])                  # the cases of some topics
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from setups import Setup

FOLDER = Path(__file__).parent / "cases"
SMALL = sorted(path.stem for path in FOLDER.glob("*.py"))
# These take seconds to import, and some download weights.
LIBRARIES = sorted(f"libraries.{path.stem}" for path in FOLDER.glob("libraries/*.py"))
TOPICS = SMALL + LIBRARIES


@dataclass(frozen=True)
class Case:
    make: Callable[[], Setup]
    check: str | None = None  # the check that names the planted fault
    missed: str | None = None  # why preflight does not name it

    @property
    def name(self):
        return self.make.__name__

    @property
    def topic(self):
        return self.make.__module__.removeprefix("cases.")

    @property
    def healthy(self):
        return self.check is None

    def build(self, seed=0):
        torch.manual_seed(seed)
        return self.make()


_CASES = {}


def fault(check, missed=None):
    """Mark a case whose first finding must come from `check`. Give `missed` a reason if it is known not to."""

    def mark(make):
        _register(Case(make, check, missed))
        return make

    return mark


def healthy(make):
    """Mark a case that must have no finding."""
    _register(Case(make))
    return make


def _register(case):
    if case.name in _CASES:
        raise ValueError(f"{_CASES[case.name].topic} already has a case named {case.name!r}")
    _CASES[case.name] = case


def load(topics=SMALL):
    """The cases of these topics, in the order of their files."""
    cases = []
    for topic in topics:
        importlib.import_module(f"cases.{topic}")
        cases += [case for case in _CASES.values() if case.topic == topic]
    return cases


def case_named(name):
    """One case. The libraries are imported only if it is one of theirs."""
    for topic in TOPICS:
        load([topic])
        if name in _CASES:
            return _CASES[name]
    raise KeyError(f"the casebook has no case named {name!r}")
