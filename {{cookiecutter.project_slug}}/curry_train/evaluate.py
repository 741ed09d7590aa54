"""Validate a trained run again: python -m curry_train.evaluate run_dir=DIR [checkpoint=best|latest] [path=MOVED_DATA]"""

import json
from pathlib import Path

from curry_train.build import read_data, restore
from curry_train.cli import call
from curry_train.infra.checkpoint import read
from curry_train.infra.core.world import join
from curry_train.infra.data import Reader
from curry_train.infra.task import validate


def evaluate(run_dir: str, checkpoint: str = "best", path: str | None = None) -> dict[str, float]:
    state = read(run_dir, checkpoint)
    config, options = state["config"], state["config"]["trainer"]
    if path:
        config["task"]["path"] = str(Path(path).expanduser())
    with join("auto") as world:
        task, model = restore(state, world.device)
        data = Reader(read_data(task, config["seed"])[1], task.collate, config["seed"], options["workers"])
        metrics = validate(task, model, data, -(-options["batch_size"] // options["accumulate"]), world)
        print(json.dumps({"step": state["step"], **metrics}))
    return metrics


if __name__ == "__main__":
    call(evaluate)
