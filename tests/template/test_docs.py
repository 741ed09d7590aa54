"""The README and the first recipes run as they are written."""

import shutil

import pytest
from helpers import PROJECT

from manual import follow, sections

RECIPES = sections((PROJECT / "docs/recipes.md").read_text())
RECIPES.pop("More recipes", None)
RECIPES["README"] = (PROJECT / "README.md").read_text().partition("## ")[2]


@pytest.mark.parametrize("heading", RECIPES)
def test_a_recipe_runs_as_written(heading):
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True)
    assert "errors 0, warnings 0" in follow(RECIPES[heading])
