"""The project is copied as plain code. This gives it the user's names, and drops the starters not chosen."""

import json
import re
import shutil
from pathlib import Path

ANSWERS = json.loads(r"""{{ cookiecutter | tojson }}""")
SLUG, PACKAGE = ANSWERS["project_slug"], Path("curry_train")
STARTERS = ["digits", "table", "images", "text"]
TEXT_FILES = (".py", ".yaml", ".yml", ".toml", ".md", ".sh")


def edit(path: Path, pattern: str, replacement: str) -> None:
    text = re.sub(pattern, lambda _: replacement, path.read_text("utf-8"), flags=re.MULTILINE)
    path.write_text(text, "utf-8", newline="\n")


def keep_only(starter: str) -> None:
    edit(PACKAGE / "configs/train.yaml", "task: digits", f"task: {starter}")
    for other in set(STARTERS) - {starter}:
        for path in [*PACKAGE.glob(f"tasks/{other}*"), PACKAGE / f"configs/task/{other}.yaml"]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        edit(Path("README.md"), rf"^\|.*task={other}.*\n", "")
    if starter != "table":
        for name in ("pyproject.toml", "constraints.txt"):
            edit(Path(name), r"^.*polars.*\n", "")
    if starter not in ("table", "images"):
        (PACKAGE / "tasks/spreadsheet.py").unlink()


def toml_text(text: str) -> str:
    return json.dumps(" ".join(text.split()), ensure_ascii=False)  # TOML rejects JSON's escapes for emoji


for cache in [*PACKAGE.rglob("__pycache__"), *Path().glob("tests/__pycache__"), *Path().glob(".*_cache")]:
    shutil.rmtree(cache)
if ANSWERS["starters"] != "all":
    keep_only(ANSWERS["starters"])
if PACKAGE.name != SLUG:
    folders = (PACKAGE, Path("tests"), Path("scripts"))
    for path in [
        Path("README.md"),
        Path("pyproject.toml"),
        *(path for folder in folders for path in folder.rglob("*")),
    ]:
        if path.suffix in TEXT_FILES:
            edit(path, r"\bcurry_train\b", SLUG)
    PACKAGE.rename(SLUG)
edit(Path("README.md"), r"\A# .*\n\n.*\n", f"# {ANSWERS['project_name']}\n\n{ANSWERS['description']}\n")
edit(Path("pyproject.toml"), r'^description = ""', f"description = {toml_text(ANSWERS['description'])}")
if ANSWERS["author"].strip():
    edit(Path("pyproject.toml"), r"^authors = \[\]", "authors = [{ name = " + toml_text(ANSWERS["author"]) + " }]")

print(f"""
Next:
    cd {SLUG}
    python -m venv .venv && . .venv/bin/activate
    pip install -c constraints.txt -e ".[dev]"
    python -m {SLUG}.train
""")
