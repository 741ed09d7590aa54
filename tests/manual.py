"""Following a page of the manual as a reader would."""

import csv
import re
import shlex
from pathlib import Path
from pydoc_data.topics import topics

from helpers import python

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PATH_COMMENT = re.compile(r"^# (\S+)$", re.MULTILINE)
# transformers and timm import torchvision, and PyPI's does not load beside a CPU-only torch.
HIDE_TORCHVISION = "import sys; sys.modules['torchvision'] = None"


def sections(page):
    """By heading."""
    return {part.partition("\n")[0]: part for part in re.split(r"^## ", page, flags=re.MULTILINE)[1:]}


def write_files(text, folder=Path()):
    """Each block that names a path in a comment is that file."""
    for language, block in BLOCK.findall(text):
        if language != "sh":
            (folder / PATH_COMMENT.search(block)[1]).write_text(block)


def follow(text, folder=Path()):
    """Write the files and run the commands, in order. Gives what they printed."""
    write_reviews(folder)
    (folder / "sitecustomize.py").write_text(HIDE_TORCHVISION)
    output = ""
    for block in BLOCK.finditer(text):
        if block[1] != "sh":
            write_files(block[0], folder)
            continue
        for program, *arguments in map(shlex.split, block[2].splitlines()):
            command = arguments if program == "python" else ["-m", program, *arguments]
            output += python(*command, cwd=folder, PYTHONPATH=".")
    return output


def write_reviews(folder):
    lines = {line.strip(): name for name in ("formatstrings", "import") for line in topics[name].splitlines()}
    rows = sorted((line, name) for line, name in lines.items() if len(line) > 50)
    with (folder / "reviews.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
