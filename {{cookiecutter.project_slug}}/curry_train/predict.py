"""Predict with a trained run: python -m curry_train.predict run_dir=DIR input=FILE output=FILE [checkpoint=latest]"""

from pathlib import Path

import torch

from curry_train.build import restore
from curry_train.cli import call
from curry_train.infra.checkpoint import read
from curry_train.infra.core.errors import UserError
from curry_train.infra.core.safe_files import replacing
from curry_train.infra.core.world import join


def predict(run_dir: str, input: str, output: str, checkpoint: str = "best") -> None:
    source, destination, state = Path(input).expanduser(), Path(output).expanduser(), read(run_dir, checkpoint)
    if not source.exists():
        raise UserError(f"there is no input at {source}")
    for data in (source, Path(state["config"]["task"].get("path") or source)):
        if destination.resolve() == data.resolve():
            raise UserError(f"the output would overwrite {data}")
    with join("auto") as world, torch.no_grad():
        if world.rank == 0:
            task, model = restore(state, world.device)
            content = task.predict_file(model, source, destination.suffix.lower())
            destination.parent.mkdir(parents=True, exist_ok=True)
            with replacing(destination) as file:
                file.write(content)
            print(f"wrote {destination}")


if __name__ == "__main__":
    call(predict)
