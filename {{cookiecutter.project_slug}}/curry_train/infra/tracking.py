"""Weights & Biases: offline unless asked, never prompting, and never a reason for training to stop."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor


class Tracker:
    def __init__(self) -> None:
        self.run: Any = None

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self.run = None
            print(f"warning: W&B failed, and training goes on without it: {failure}", file=sys.stderr)

    def start(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        options = config["wandb"]
        if options["mode"] == "disabled":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        keyboard, sys.stdin = sys.stdin, io.StringIO()  # with no key, it would wait on a prompt
        with self._optional():
            import wandb  # here, since it is slow to import

            online = options["mode"] == "online"
            self.run = wandb.init(
                mode=options["mode"],
                project=re.sub(r"[/\\#?%:]", "-", options["project"]),
                entity=options["entity"],
                name=folder.name,
                id=run_id,
                resume="allow" if online else None,
                dir=folder,
                config=config,
                settings=wandb.Settings(silent=not online, console="off", init_timeout=30),
            )
            self.run.define_metric("*", step_metric="step")  # W&B's own step cannot go back after a resume
        sys.stdin = keyboard

    def summarize(self, values: dict[str, Any]) -> None:
        if self.run:
            with self._optional():
                self.run.summary.update(values)

    def log(self, row: dict[str, Any]) -> None:
        if self.run:
            with self._optional():
                import wandb

                self.run.log({k: wandb.Histogram(v.tolist()) if isinstance(v, Tensor) else v for k, v in row.items()})

    def finish(self, failed: bool) -> None:
        if self.run:
            with self._optional():
                self.run.finish(exit_code=int(failed))
