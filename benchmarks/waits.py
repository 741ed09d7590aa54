"""Everything else that a user waits for, at its usual size and at ten times that: python benchmarks/waits.py"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from curry_train import train
from curry_train.build import make_task, parse
from curry_train.cli import compose
from curry_train.evaluate import evaluate
from curry_train.infra.init import initialize
from curry_train.infra.preflight import preflight
from curry_train.infra.runs import checkpoints
from curry_train.infra.runs.page import write_report
from curry_train.predict import predict
from speed import network, quiet, timed

ROOT, DICE = Path(__file__).absolute().parents[1], np.random.default_rng(0)


def table(rows):
    path = Path(f"table{rows}.csv")
    if not path.exists():
        columns = {f"x{i}": DICE.normal(size=rows).round(4) for i in range(15)}
        columns |= {f"c{i}": DICE.choice(["north", "south", "east", "west"], rows) for i in range(4)}
        columns["day"] = np.datetime64("2020-01-01") + DICE.integers(1500, size=rows)
        pl.DataFrame(columns | {"y": columns["x0"] + DICE.normal(size=rows) > 0}).write_csv(path)
    return ["task=table", f"task.path={path}", "task.target=y"]


def images(count):
    for index in range(count):
        (folder := Path(f"images{count}/{index % 10}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(DICE.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(folder / f"{index}.jpg")
    return ["task=images", f"task.path=images{count}"]


def text(megabytes):
    Path("text.txt").write_bytes(DICE.integers(97, 123, megabytes * 10**6, dtype=np.uint8).tobytes())
    return ["task=text", "task.path=text.txt"]


def reading(make, size):
    options = parse(compose(*make(size))).task
    return lambda: make_task(options, {}, 0).read()


def transformer(depth):
    blocks = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=True) for _ in range(depth)]
    x = torch.randn(512, 16, 64)
    model = nn.Sequential(*blocks, nn.LayerNorm(64), nn.Flatten(), nn.Linear(16 * 64, 10))
    return model, DataLoader(TensorDataset(x, x[:, 0, :10].argmax(1)), 32, shuffle=True)


def initializing(depth):
    fresh = [transformer(depth) for _ in range(3)]  # a model that has been started once is kept as it is

    def start_one():
        model, data = fresh.pop()
        initialize(model, "auto", data, F.cross_entropy)

    return start_one


def checking(model, data):
    return lambda: preflight(model, data, F.cross_entropy, optimizer=torch.optim.AdamW(model.parameters(), 3e-4))


def checking_rows(count):
    x = torch.randn(count, 256)
    return checking(network(), DataLoader(TensorDataset(x, x[:, :10].argmax(1)), 128, shuffle=True))


def checkpointing(millions):
    state = {"model": {str(index): torch.randn(10**6) for index in range(3 * millions)}}  # with Adam's two moments
    return lambda: (checkpoints.save(Path("saved.pt"), state), checkpoints.load(Path("saved.pt")))


def reporting(count):
    rows = [{"step": step, "train/loss": 1 / (step + 1), "lr": 1e-3} for step in range(count)]
    Path("metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.copy(Path(trained(100_000), "preflight.json"), ".")
    return lambda: write_report(Path(), [])


def trained(rows):
    if not Path(folder := f"run{rows}").exists():
        train.train(compose(*table(rows), f"run_dir={folder}", "trainer.max_steps=1", "wandb.mode=disabled"))
    return folder


WORK = {  # its usual size, and how to prepare it
    "reading a table of {:,} rows": (100_000, partial(reading, table)),
    "reading a folder of {:,} images": (2000, partial(reading, images)),
    "reading {} MB of text": (20, partial(reading, text)),
    "`initialize` on {} transformer blocks": (6, initializing),
    "preflight on {} transformer blocks": (6, lambda depth: checking(*transformer(depth))),
    "preflight on {:,} examples": (100_000, checking_rows),
    "saving and loading a checkpoint of {}M parameters": (10, checkpointing),
    "the report, with {:,} rows of metrics": (10_000, reporting),
    "`evaluate` on a table of {:,} rows": (100_000, lambda rows: partial(evaluate, trained(rows))),
    "`predict` on {:,} rows": (100_000, lambda rows: partial(predict, trained(rows), f"table{rows}.csv", "out.csv")),
}
COMMANDS = {
    "scaffolding": (".", "cookiecutter", "--no-input", "--output-dir=again{}", ROOT),
    "`--help`": ("again0/curry_train", "curry_train.train", "--help"),
    "the default run, from the command to its end": ("again0/curry_train", "curry_train.train"),
    "the generated tests": ("again0/curry_train", "pytest"),
}


def command(attempt, folder, *arguments):
    line = [sys.executable, "-m", *(str(argument).replace("again{}", f"again{attempt}") for argument in arguments)]
    subprocess.run(line, cwd=folder, env=os.environ | {"PYTHONPATH": "."}, check=True, capture_output=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| work | usual | ten times that |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, line in COMMANDS.items():
            print(f"| {name} | {statistics.median(timed(command, n, *line) for n in range(3)):.2g} s | |", flush=True)
        for name, (size, prepare) in WORK.items():
            with quiet():
                runs = map(prepare, (size, 10 * size))
                usual, large = (statistics.median(timed(run) for _ in range(3)) for run in runs)
            print(f"| {name.format(size)} | {usual:.2g} s | {large:.2g} s |", flush=True)
