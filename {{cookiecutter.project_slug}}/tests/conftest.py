from pathlib import Path

import pytest

import curry_train
from curry_train.build import build, parse
from curry_train.cli import compose
from curry_train.infra.distributed import World, pick_device

TASKS = sorted(path.stem for path in Path(curry_train.__file__).parent.glob("configs/task/*.yaml"))


@pytest.fixture(params=TASKS)
def task(request):
    """The override for each task in configs/task/, yours included."""
    return f"task={request.param}"


@pytest.fixture
def make_setup():
    """Builds and initializes a set-up from command-line overrides, as train.py does."""

    def make(*overrides):
        config = parse(compose(*overrides))
        setup = build(config, World(pick_device(config.trainer.device)))
        setup.initialize(verbose=False)
        return setup

    return make
