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

NOT_IN_A_PROJECT_NAME = re.compile(r"[/\\#?%:]")
START_TIMEOUT_SECONDS = 30


class Tracker:
    """Until `start` has succeeded, and after any failure, every method does nothing."""

    def __init__(self) -> None:
        self.run: Any = None

    def start(self, folder: Path, run_id: str, config: dict[str, Any], options: dict[str, Any]) -> None:
        """`config` is what W&B records, and `options` is its `wandb` section with the real values."""
        if options["mode"] == "disabled":
            return
        online = options["mode"] == "online"
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self._may_fail(), _no_keyboard():
            import wandb  # here, since it is slow to import

            settings = wandb.Settings(
                silent=not online,
                console="off",
                init_timeout=START_TIMEOUT_SECONDS,
                disable_git=True,  # the commit and the diff stay in the run folder
                save_code=False,
            )
            self.run = wandb.init(
                mode=options["mode"],
                project=NOT_IN_A_PROJECT_NAME.sub("-", options["project"]) or None,
                entity=options["entity"] or None,  # a variable may be set, and empty
                name=folder.name,
                id=run_id,
                resume="allow" if online else None,
                dir=folder.absolute(),  # its service may have been started in another working folder
                config=config,
                settings=settings,
            )
            self.run.define_metric("*", step_metric="step")  # W&B's own step cannot go back after a resume

    def summarize(self, values: dict[str, Any]) -> None:
        if self.run:
            with self._may_fail():
                self.run.summary.update(values)

    def log(self, row: dict[str, Any]) -> None:
        """Numbers, and tensors to draw as histograms."""
        if self.run:
            with self._may_fail():
                self.run.log({name: _histogram(v) if isinstance(v, Tensor) else v for name, v in row.items()})

    def log_media(self, folder: Path, entry: dict[str, Any]) -> None:
        """An entry of media.jsonl."""
        if self.run:
            with self._may_fail():
                self.run.log({"step": entry["step"], entry["name"]: _media(folder, entry)})

    def finish(self, failed: bool) -> None:
        if self.run:
            with self._may_fail():
                self.run.finish(exit_code=int(failed))

    @contextmanager
    def _may_fail(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self.run = None
            print(f"warning: W&B failed, and training goes on without it: {failure}", file=sys.stderr)


@contextmanager
def _no_keyboard() -> Iterator[None]:
    """With no key, W&B would wait on a prompt."""
    keyboard = sys.stdin
    sys.stdin = io.StringIO()
    try:
        yield
    finally:
        sys.stdin = keyboard


def _histogram(values: Tensor) -> Any:
    import wandb

    return wandb.Histogram(values.tolist())


def _media(folder: Path, entry: dict[str, Any]) -> Any:
    import wandb

    if "image" in entry:
        return wandb.Image(str(folder.absolute() / entry["image"]))
    columns, *rows = entry.get("table") or [["text"], [entry["text"]]]
    return wandb.Table(columns=columns, data=rows, allow_mixed_types=True)
