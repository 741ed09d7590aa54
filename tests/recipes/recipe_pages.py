"""The recipes in docs/recipes/, taken from their pages, for the tests and the benchmark."""

import itertools
import random
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from helpers import PROJECT

from manual import BLOCK, write_files

PAGES = PROJECT / "docs/recipes"
NAMES = sorted(page.stem for page in PAGES.glob("*.md"))
PROGRAM = ["python", "-m", "curry_train.train"]


@dataclass
class Recipe:
    name: str
    code: str
    config: str
    options: list[str]  # of its command

    @property
    def steps(self):
        return int(dict(option.split("=") for option in self.options)["trainer.max_steps"])


def read_recipe(name):
    [code, config, command] = [block for _, block in BLOCK.findall((PAGES / f"{name}.md").read_text())]
    words = shlex.split(command)
    assert words[: len(PROGRAM)] == PROGRAM
    return Recipe(name, code, config, words[len(PROGRAM) :])


def make_project(folder):
    """A project with every recipe and no starter."""
    shutil.copytree(PROJECT / "curry_train", folder / "curry_train", ignore=shutil.ignore_patterns("tasks", "task"))
    (folder / "curry_train/configs/task").mkdir()
    (folder / "curry_train/tasks").mkdir()
    (folder / "curry_train/tasks/__init__.py").touch()
    for name in NAMES:
        write_files((PAGES / f"{name}.md").read_text(), folder)
    write_texts(folder)


def write_texts(folder):
    """Short lines of several lengths, in a pattern that a few steps can teach."""
    goods = ["lamps", "chairs", "maps", "cups"]
    endings = ["", " today", " to Oslo", " to Lima by sea"]
    lines = [f"Send {count} {good}{ending}." for count, good, ending in itertools.product(range(2, 22), goods, endings)]
    random.Random(0).shuffle(lines)
    Path(folder, "texts.txt").write_text("\n".join(lines))


def config_search(folder):
    """The option with which the template's own package finds the configs of that project."""
    return f"hydra.searchpath=['file://{folder}/curry_train/configs']"
