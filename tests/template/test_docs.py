"""The README and the first recipes run as they are written, and the recipes need no starter."""

import shutil
from pathlib import Path

import pytest
from helpers import PROJECT

from manual import follow, sections, write_files

RECIPES = sections((PROJECT / "docs/recipes.md").read_text())
del RECIPES["More recipes"]
CLEAN = "errors 0, warnings 0"


def test_the_readme_runs_as_written():
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True)
    assert CLEAN in follow((PROJECT / "README.md").read_text().partition("## ")[2])


@pytest.mark.parametrize("heading", RECIPES)
def test_a_recipe_runs_as_written(heading):
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("tasks", "task"))
    Path("curry_train/tasks").mkdir()
    Path("curry_train/configs/task").mkdir()
    write_files(RECIPES["Your own dataset"])
    assert CLEAN in follow(RECIPES[heading])
