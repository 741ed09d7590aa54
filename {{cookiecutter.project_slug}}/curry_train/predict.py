"""Predict with a trained run: python -m curry_train.predict run_dir=DIR input=FILE output=FILE [key=value ...]

checkpoint=latest  by default, the best
device=cpu         or cuda or mps; by default, the fastest here
overwrite=true     replace the output even if it holds something other than earlier predictions
"""

from collections.abc import Collection
from pathlib import Path

import torch

from curry_train.cli import call
from curry_train.infra.core.world import join
from curry_train.infra.runs.predictions import require_replaceable, write_predictions
from curry_train.infra.task import UserError
from curry_train.restore import restore


def predict(
    run_dir: str,
    input: str,
    output: str,
    checkpoint: str = "best",
    overwrite: bool = False,
    trusted: Collection[str] = (),
    device: str = "auto",
) -> None:
    source = Path(input).expanduser()
    destination = Path(output).expanduser()
    if not source.exists():
        raise UserError(f"there is no input at {source}")
    with join(device) as world, torch.no_grad():
        if not world.is_main:
            return
        print(f"device: {world}")
        run = restore(run_dir, checkpoint, world.device, trusted)
        for data in (source, Path(run.task_options.get("path") or source)):
            if destination.resolve() == data.resolve():
                raise UserError(f"the output would overwrite {data}")
        if not overwrite:
            require_replaceable(destination)
        write_predictions(destination, run.task.predict_file(run.model, source, destination.suffix.lower()))
        print(f"wrote {destination}")


if __name__ == "__main__":
    call(predict)
