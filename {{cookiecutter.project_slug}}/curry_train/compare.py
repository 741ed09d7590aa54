"""Compare initializations on your task: python -m curry_train.compare strategies=[zeros,xavier,kaiming] seeds=3"""

import math
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from curry_train.build import build, parse
from curry_train.cli import launch
from curry_train.config import Config
from curry_train.infra.core.errors import UserError
from curry_train.infra.core.safe_files import new_folder
from curry_train.infra.core.world import World, pick_device
from curry_train.infra.html import chart, render
from curry_train.infra.task import validate


def curve(config: Config, marks: list[int]) -> list[float]:
    """The validation loss at each of these steps, the first being 0."""
    with redirect_stdout(None):
        setup = build(config, World(pick_device(config.trainer.device)))
        setup.initialize()
    engine, options, losses = setup.engine(), config.trainer, []
    stream = setup.train.steps(range(1, marks[-1] + 1), options.batch_size, options.accumulate, setup.world)
    for step in range(marks[-1] + 1):
        if step:
            engine.step(step, next(stream))
        if step in marks:
            losses.append(validate(setup.task, setup.model, setup.val, setup.part_size, setup.world)["val/loss"])
    return losses


def compare(raw: dict[str, Any]) -> None:
    strategies, seeds = raw.pop("strategies"), raw.pop("seeds")
    if not isinstance(strategies, list) or not isinstance(seeds, int) or not strategies or seeds < 1:
        raise UserError("pass strategies=[NAME,...] and seeds=COUNT")
    config = parse(raw)
    marks = sorted({round(config.trainer.max_steps * (k / 24) ** 2) for k in range(25)})  # close together early on
    jobs = [(name, seed) for seed in range(config.seed, config.seed + seeds) for name in strategies]
    runs = [
        curve(replace(config, seed=seed, init=config.init | {"strategy": name}), marks)
        for name, seed in tqdm(jobs, disable=None)
    ]
    losses = torch.tensor(runs).view(seeds, len(strategies), -1).nan_to_num(math.inf, math.inf)
    medians = losses.median(0).values
    target = float(torch.lerp(medians[:, 0].min(), medians.min(), 0.9))
    table = [("strategy", "initial loss", f"steps to {target:.3g}", "final validation loss")]
    for name, each, median in zip(strategies, losses.unbind(1), medians.tolist()):
        steps = next((str(step) for step, loss in zip(marks, median) if loss <= target), "never")
        spread, mean = torch.std_mean(each[:, -1], correction=min(1, seeds - 1))
        table.append((name, f"{median[0]:.4g}", steps, f"{mean:.4g} ± {spread:.2g}"))
    print("\n".join("".join(f"{cell:18}" for cell in row).rstrip() for row in table))
    finite = ([point for point in zip(marks, median) if math.isfinite(point[1])] for median in medians.tolist())
    title = f"validation loss, median of {seeds} seeds"
    plot = chart(title, "step", dict(zip(strategies, finite)), log=bool(medians.min() > 0))
    folder = Path(config.run_dir).expanduser() if config.run_dir else new_folder("compare")
    folder.mkdir(parents=True, exist_ok=True)
    render(folder / "compare.html", title="Initializations compared", table=table, sections={"Curves": [plot]})
    print(f"plot: {folder / 'compare.html'}")


if __name__ == "__main__":
    launch(compare, "compare")
