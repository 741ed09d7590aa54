"""A run's folder: its config, report, metrics and checkpoints. Only rank 0 writes to it."""

import json
import math
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from . import checkpoint, resume
from .core.errors import UserError
from .core.safe_files import write_text
from .core.world import World
from .findings import Report
from .html import sample_inputs, write_report
from .tracking import Tracker


class Run:
    folder: Path
    home: Path  # where its earlier steps were trained

    def __init__(self, config: dict[str, Any], world: World) -> None:
        self.config, self.world = config, world
        self.tracked = config["wandb"]["mode"] != "disabled"
        self.resumed: dict[str, Any] | None = None  # the checkpoint to continue from
        self.tracker = Tracker()
        self.page: dict[str, Any] = {}  # what report.html shows besides the curves
        self.cleanup = ExitStack()

    def claim(self, label: str) -> tuple[Path, dict[str, Any] | None]:
        folder, source = resume.locate(self.config["run_dir"], self.config["resume"], label)
        if (folder / "config.yaml").exists() and not (folder / ".run").exists() and source != folder:
            raise UserError(f"{folder} already has a config.yaml; choose another run_dir")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self.cleanup.enter_context(FileLock(folder / ".lock").acquire(timeout=1))
        except Timeout:
            raise UserError(f"another process is training in {folder}") from None
        in_place = source is not None and source.resolve() == folder.resolve()
        if not in_place and (read_rows(folder) or any(folder.glob("checkpoints/*.pt"))):
            raise UserError(f"{folder} already holds a run; pass resume=latest to continue it, or another run_dir")
        state = None if source is None else checkpoint.find(folder) if in_place else checkpoint.read(source, "latest")
        if state or (in_place and read_rows(folder)):
            saved = state["config"] if state else yaml.safe_load((folder / "config.yaml").read_bytes())
            resume.require_same(saved, self.config)
        self.home = folder if source is None else source if source.is_dir() else source.parent.parent
        return folder, state

    def begin(self, report: Report | None, plan: list[tuple[str, str, str]], batch: Any) -> None:
        """Write what is known before training, and start W&B."""
        folder = self.folder
        if not (folder / ".run").exists():
            write_text(folder / ".run", secrets.token_hex(4))  # W&B's id for it
        write_text(folder / "config.yaml", yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True))
        self._rewind(self.resumed["step"] if self.resumed else 0)
        first = self.home / "preflight.json"
        if self.resumed and first.exists() and (report is None or report.passed):  # keep the fresh model's report
            self.page["report"] = json.loads(first.read_bytes())
        elif report:
            self.page["report"] = report.as_dict() | {"init": plan}
        self.page["inputs"] = sample_inputs(batch, report.measurements["inputs"] if report else [])
        if results := self.page.get("report"):
            write_text(folder / "preflight.json", json.dumps(results, indent=1))
        write_report(folder, self.page, read_rows(folder))
        self.tracker.start(folder, (folder / ".run").read_text(), self.config)
        if results:
            brief = {key: results[key] for key in ("passed", "findings")}
            brief["init_loss"] = results["measurements"].get("init_loss")
            self.tracker.summarize({f"preflight/{key}": value for key, value in brief.items()})

    def _rewind(self, step: int) -> None:
        """Bring the folder to the step that training starts from."""
        folder, best = self.folder, checkpoint.best_path(self.home)
        if (self.home / "metrics.jsonl").exists():
            rows = [row for row in read_rows(self.home) if row["step"] <= step]
            write_text(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        for path in checkpoint.numbered(folder):
            if path > checkpoint.step_path(folder, step):  # or it would outlive good ones in pruning
                path.replace(path.with_suffix(".damaged"))
        if self.resumed and self.home.resolve() != folder.resolve():
            checkpoint.save(checkpoint.step_path(folder, step), self.resumed)
            with suppress(UserError):
                if checkpoint.load(best)["step"] <= step:
                    shutil.copy(best, checkpoint.best_path(folder))

    def log(self, row: dict[str, float]) -> None:
        if self.world.rank == 0:
            strict = {key: value if math.isfinite(value) else None for key, value in row.items()}
            with (self.folder / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(strict) + "\n")
            self.tracker.log(row)

    def save(self, state: dict[str, Any], best: bool, latest: bool) -> None:
        def write() -> None:
            whole = state | {"config": self.config}
            if best:  # first, so that no checkpoint ever counts on a best one that was not written
                checkpoint.save(checkpoint.best_path(self.folder), whole)
            if latest:
                checkpoint.save(checkpoint.step_path(self.folder, state["step"]), whole)
                for old in checkpoint.numbered(self.folder)[: -self.config["trainer"]["keep_checkpoints"]]:
                    old.unlink()

        self.world.from_main(write)


def read_rows(folder: Path) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl, but for a last line that a crash cut short."""
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


@contextmanager
def open_run(config: dict[str, Any], label: str, world: World) -> Iterator[Run]:
    run, failed = Run(config, world), True
    with run.cleanup:
        run.folder, run.resumed = world.from_main(lambda: run.claim(label))
        try:
            yield run
            failed = False
        finally:
            run.tracker.finish(failed)
            if world.rank == 0 and (rows := read_rows(run.folder)) and run.page:
                write_report(run.folder, run.page, rows)
            if world.rank == 0 and not config["run_dir"] and [path.name for path in run.folder.iterdir()] == [".lock"]:
                shutil.rmtree(run.folder)  # bad input stopped it before anything was written
