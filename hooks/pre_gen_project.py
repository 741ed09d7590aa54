"""Refuse a slug that could not be imported, or that would hide a module that the project needs."""

import json
import keyword
import re
import sys

NEEDED = """
    antlr4 certifi charset_normalizer click filelock fsspec functorch google httpx hydra hydra_plugins idna iniconfig
    jinja2 markupsafe mpmath mypy networkx numpy omegaconf opentelemetry packaging pandas pil pillow pip platformdirs
    pluggy polars py pydantic pygments pytest python requests ruff scipy setuptools sklearn submitit sympy torch
    torchgen torchrun torchvision tqdm transformers triton typing_extensions urllib3 wandb yaml
"""


def objection(slug: str) -> str:
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_]*[A-Za-z0-9])?", slug):
        return "it cannot be imported; use ASCII letters and digits, starting with a letter, with underscores between"
    if keyword.iskeyword(slug):
        return "it is a Python keyword, so it cannot be imported"
    if slug.lower() in (*map(str.lower, sys.stdlib_module_names), "test"):
        return "it would shadow a module of the standard library"
    if slug.lower() in NEEDED.split():
        return "it would shadow a package that the project needs"
    return "the project has a folder of that name" if slug.lower() in ("tests", "runs", "scripts", "dist") else ""


slug = json.loads(r"""{{ cookiecutter | tojson }}""")["project_slug"]
if reason := objection(slug):
    sys.exit(f"error: {slug!r} cannot be the project slug: {reason}")
