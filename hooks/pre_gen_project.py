"""Refuse a slug that could not be imported, or that would hide a module or a folder that the project needs."""

import json
import keyword
import re
import sys

ANSWERS = json.loads(r"""{{ cookiecutter | tojson }}""")

IMPORTABLE = re.compile(r"[A-Za-z]([A-Za-z0-9_]*[A-Za-z0-9])?")  # also a valid name for pip
STANDARD_MODULES = {name.lower() for name in sys.stdlib_module_names} | {"test"}
PROJECT_FOLDERS = {"dist", "docs", "runs", "scripts", "tests"}
# What the project imports, what those import in turn, and what the recipes add.
NEEDED_PACKAGES = """
    accelerate annotated_types antlr4 certifi charset_normalizer click datasets diffusers fastexcel filelock fsspec
    functorch google httpx hydra hydra_plugins idna iniconfig jinja2 markupsafe mpmath mypy networkx numpy omegaconf
    opentelemetry packaging pandas peft pil pillow pip platformdirs pluggy polars py pyarrow pydantic pydantic_core
    pygments pytest python requests ruff scipy setuptools sklearn submitit sympy timm torch torchdata torchgen
    torchmetrics torchrun torchvision tqdm transformers triton typing_extensions typing_inspection urllib3 wandb
    xlsxwriter yaml
"""


def objection(slug: str) -> str | None:
    if not IMPORTABLE.fullmatch(slug):
        return "it cannot be imported; use ASCII letters and digits, starting with a letter, with underscores between"
    if keyword.iskeyword(slug):
        return "it is a Python keyword, so it cannot be imported"
    name = slug.lower()  # Windows and macOS ignore case in file names
    if name in STANDARD_MODULES:
        return "it would shadow a module of the standard library"
    if name in NEEDED_PACKAGES.split():
        return "it would shadow a package that the project needs"
    if name in PROJECT_FOLDERS:
        return "the project has a folder of that name"
    return None


def main() -> None:
    slug = ANSWERS["project_slug"]
    reason = objection(slug)
    if reason:
        sys.exit(f"error: {slug!r} cannot be the project slug: {reason}")


if __name__ == "__main__":
    main()
