"""A project made from the first release, with work of its own in it, takes today's template and goes on working."""

import io
import shutil
import tarfile
from pathlib import Path

import pytest
from helpers import PROJECT, ROOT, commit, git, python

from manual import follow, sections, write_files

RELEASE = "5c2ba36"


def released(path):
    return git("show", f"{RELEASE}:{path}", cwd=ROOT).decode()


@pytest.mark.parametrize("number", range(5))
def test_a_released_recipe_runs_as_written(number):
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True)
    recipes = list(sections(released("docs/recipes.md")).values())
    assert "errors 0, warnings 0" in follow(recipes[number])


def test_the_released_tests_of_a_project_pass():
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("tests"))
    Path("tests").mkdir()
    for name in ("conftest.py", "test_checks.py", "test_tasks.py"):
        Path("tests", name).write_text(released(f"{PROJECT.name}/tests/{name}"))
    assert "4 passed" in python("-m", "pytest", "-k", "digits or checks", cwd=".", PYTHONPATH="")


@pytest.fixture
def template(tmp_path):
    folder = tmp_path / "template"
    archive = git("archive", RELEASE, PROJECT.name, "hooks", "cookiecutter.json", cwd=ROOT)
    tarfile.open(fileobj=io.BytesIO(archive)).extractall(folder, filter="data")
    commit(folder)
    return folder


def bring_up_to_date(template):
    for part in (PROJECT, ROOT / "hooks"):
        shutil.rmtree(template / part.name)
        shutil.copytree(part, template / part.name, ignore=shutil.ignore_patterns("__pycache__", ".*_cache"))
    shutil.copy(ROOT / "cookiecutter.json", template)
    commit(template)


def test_cruft_carries_a_project_with_its_own_task_check_and_run(template, tmp_path):
    home = {"HOME": str(tmp_path), "PYTHONPATH": ""}
    python(
        "-m", "cruft", "create", template, "--no-input", "--extra-context", '{"project_slug": "lab"}', cwd=".", **home
    )
    project = Path("lab")
    recipes = sections(released("docs/recipes.md").replace("curry_train", "lab"))
    write_files(recipes["Your own dataset"] + recipes["Your own check"], project)
    own_check = (project / "lab/checks.py").read_text()
    train = ["-m", "lab.train", "task=waves", "run_dir=runs/waves", "wandb.mode=disabled"]
    python(*train, "trainer.max_steps=20", cwd=project, **home)
    commit(project)

    bring_up_to_date(template)
    python("-m", "cruft", "update", "--skip-apply-ask", cwd=project, **home)
    assert not list(project.rglob("*.rej"))
    assert (project / "lab/checks.py").read_text() == own_check
    commit(project)
    infra = {path.relative_to(PROJECT / "curry_train") for path in PROJECT.glob("curry_train/infra/**/*.py")}
    assert infra == set(map(Path, git("ls-files", "infra/*.py", cwd=project / "lab").decode().split()))

    output = python(*train, "trainer.max_steps=30", "resume=latest", cwd=project, **home)
    assert "resuming after step 20" in output and "trained to step 30" in output
    assert "failed" not in python("-m", "pytest", "-k", "waves or budget", cwd=project, **home)
