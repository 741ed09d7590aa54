"""The recipes run as they are written, and the list of checks is current."""

import csv
import re
import runpy
import shlex
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from helpers import PROJECT, ROOT, python

RECIPES = re.split(r"^## ", (PROJECT / "docs/recipes.md").read_text(), flags=re.MULTILINE)[1:]
README = (PROJECT / "README.md").read_text().partition("## ")[2]


def write_reviews():
    lines = {line.strip(): name for name in ("formatstrings", "import") for line in topics[name].splitlines()}
    with Path("reviews.csv").open("w", newline="") as file:
        rows = sorted((line, name) for line, name in lines.items() if len(line) > 50)
        csv.writer(file).writerows([("text", "label"), *rows])


@pytest.mark.parametrize("recipe", [*RECIPES, README], ids=lambda recipe: recipe.partition("\n")[0])
def test_a_recipe_runs_as_written(recipe):
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True)
    write_reviews()
    # transformers imports torchvision if it is installed, and PyPI's does not load beside a CPU-only torch.
    Path("sitecustomize.py").write_text("import sys; sys.modules['torchvision'] = None")
    output = ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", recipe, re.MULTILINE | re.DOTALL):
        if language == "sh":
            for program, *arguments in map(shlex.split, block.splitlines()):
                output += python(*["-m", program] * (program != "python"), *arguments, cwd=".", PYTHONPATH=".")
        else:
            Path(re.search(r"^# (\S+)$", block, re.MULTILINE)[1]).write_text(block)
    assert "errors 0, warnings 0" in output


def test_the_list_of_checks_is_current():
    assert runpy.run_path(ROOT / "docs/list_checks.py")["page"]() == (PROJECT / "docs/checks.md").read_text()
