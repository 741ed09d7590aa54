"""A generated project holds the chosen starters, whole, and no trace of the others."""

import re
import shutil
from pathlib import Path

import pytest
from cookiecutter.exceptions import FailedHookException
from cookiecutter.main import cookiecutter
from helpers import PROJECT, ROOT

STARTERS = ["digits", "table", "images", "text"]
SETTINGS = {"cookiecutters_dir": "clones", "replay_dir": "replay"}


def generate(template=ROOT, **answers):
    output = Path("out").absolute()
    return Path(
        cookiecutter(str(template), no_input=True, extra_context=answers, output_dir=output, default_config=SETTINGS)
    )


@pytest.mark.parametrize("starter", STARTERS)
def test_one_starter_keeps_its_own_code_page_and_dependencies(starter):
    template = Path("template").absolute()
    for part in (PROJECT, ROOT / "hooks"):
        shutil.copytree(part, template / part.name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "cookiecutter.json", template)
    lines = [f"| `task={name}` |\n- [page](starters/{name}.md)\n" for name in STARTERS]
    (template / PROJECT.name / "docs/listing.md").write_text("".join(lines) + "python -m curry_train.train\n")

    project = generate(template, starters=starter, project_slug="lab")
    assert (project / "docs/listing.md").read_text() == lines[STARTERS.index(starter)] + "python -m lab.train\n"
    assert [page.stem for page in (project / "docs/starters").iterdir()] == [starter]
    for name in ("pyproject.toml", "constraints.txt"):
        found = set(re.findall("polars|fastexcel|xlsxwriter", (project / name).read_text()))
        assert len(found) == (3 if starter == "table" else 0)

    tasks = project / "lab/tasks"
    code = "".join(path.read_text("utf-8") for path in tasks.rglob("*.py"))
    imported = set(re.findall(r"from lab\.tasks\.(\w+)", code))
    assert {path.name.partition(".")[0] for path in tasks.iterdir()} == {"__init__", starter, *imported}


@pytest.mark.parametrize("slug", ["pydantic", "torchdata", "Docs"])
def test_a_slug_that_would_hide_something_is_refused(slug, capfd):
    with pytest.raises(FailedHookException):
        generate(project_slug=slug)
    assert "cannot be the project slug" in capfd.readouterr().err
