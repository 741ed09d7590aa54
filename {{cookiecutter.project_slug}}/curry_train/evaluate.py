"""Score a trained run: python -m curry_train.evaluate run_dir=DIR [key=value ...]

input=FILE         another labelled file or folder; by default, the run's own validation split
checkpoint=latest  by default, the best
device=cpu         or cuda or mps; by default, the fastest here
path=FILE          where the run's own data is now, if it has moved
"""

import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset

from curry_train.build import data_mark, make_reading, make_task
from curry_train.cli import call
from curry_train.infra.core.checksums import same_values
from curry_train.infra.core.world import join
from curry_train.infra.runs.environment import revealed
from curry_train.infra.runs.sameness import require_same_data
from curry_train.infra.task import UserError
from curry_train.infra.training.settings import TrainerSettings
from curry_train.infra.training.task_data import read_datasets, read_splits, source_of
from curry_train.infra.training.trainer import restore_hooks
from curry_train.infra.training.validation import prefixed
from curry_train.restore import StoredRun, read_run
from curry_train.scoring import score


def evaluate(
    run_dir: str,
    checkpoint: str = "best",
    path: str | None = None,
    input: str | None = None,
    trusted: Collection[str] = (),
    device: str = "auto",
) -> dict[str, float]:
    """The metrics are named val/..., or test/... for another file."""
    with join(device) as world:
        if world.is_main:
            print(f"device: {world}", file=sys.stderr)
        run = read_run(run_dir, checkpoint, trusted, Path(path).expanduser() if path else None)
        task = run.task
        config = revealed(run.state["config"], "trainer")
        settings = TrainerSettings.parse(config["trainer"], "trainer")
        reading = make_reading(task, settings, config["seed"], world)
        if input:
            source = source_of(labelled_data(run, Path(input).expanduser()), reading)
        else:
            splits = read_splits(task, reading)
            require_same_data(
                run.state, run.task_options.get("path"), task.facts, lambda: data_mark(task, splits.train)
            )
            source = splits.val

        metrics = prefixed("test" if input else "val", score(run.load_model, task, source, settings))
        print(json.dumps({"step": run.state["step"], **metrics}))
    return metrics


def labelled_data(run: StoredRun, input: Path) -> Any:
    """Every example in another file, prepared as the training data was."""
    if not input.exists():
        raise UserError(f"there is no input at {input}")
    dataset = run.task.read_labelled(input)
    if dataset is not None:
        return dataset

    # The default: have a second task read that file, and join the splits that it makes.
    needs = f"{type(run.task).__name__} needs a `read_labelled` method"
    if "path" not in run.task_options:
        raise UserError(f"to score another file, {needs}, or a `path` option")
    seed = run.state["config"]["seed"]
    reader = make_task(run.task_options | {"path": str(input)}, run.state["facts"], seed)
    datasets = read_datasets(reader, seed)
    for key, value in run.state["facts"].items():
        if key != "fingerprint" and not same_values(value, reader.facts.get(key)):
            raise UserError(f"`read` changed facts[{key!r}] for {input}, so the model would misread it; {needs}")
    vars(run.task).update(vars(reader))  # such as a tokenizer that `read` has loaded
    restore_hooks(run.state, run.task, {})
    return ChainDataset(datasets) if isinstance(datasets[0], IterableDataset) else ConcatDataset(datasets)


if __name__ == "__main__":
    call(evaluate)
