"""Which folder a run goes in, and what it continues from."""

import hashlib
import json
import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..core.errors import UserError
from . import checkpoints
from .environment import concealed
from .sameness import differences

RUNS = Path("runs")
TAG_LENGTH = 6


@dataclass(frozen=True)
class Location:
    folder: Path  # to train in
    source: Path | None = None  # the run folder or checkpoint to continue from

    @property
    def home(self) -> Path:
        """Where the run's earlier steps were trained."""
        return self.folder if self.source is None else _home_of(self.source)

    @property
    def in_place(self) -> bool:
        return self.source is not None and self.source.resolve() == self.folder.resolve()


def _home_of(source: Path) -> Path:
    """The run folder that this is, or that holds this checkpoint."""
    return source.parent.parent if source.is_file() else source


def new_folder(label: str, tag: str = "") -> Path:
    tag = tag or secrets.token_hex(TAG_LENGTH // 2)
    return RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-{tag}"


def stored_config(folder: Path) -> dict[str, Any]:
    return yaml.safe_load((folder / "config.yaml").read_bytes())


def latest_sweep() -> Path:
    sweeps = [path.parents[1] for path in RUNS.glob("*-sweep-*/*/config.yaml")]
    if not sweeps:
        raise UserError(f"resume=latest found no sweep under {RUNS}/; pass run_dir")
    return max(sweeps)  # their names start with the time


def locate_run(config: dict[str, Any], restarted: bool) -> Location:
    """`config` holds the real values, with no stand-ins for those from the environment."""
    label = config["task"]["_target_"].rpartition(".")[2].lower()
    stored = concealed(config)
    tag = _launch_tag(stored)
    resume = config["resume"]
    folder = Path(config["run_dir"]).expanduser() if config["run_dir"] else None

    if restarted:
        earlier = folder or max(RUNS.glob(f"*-{tag}"), default=None)
        if earlier and ((earlier / "config.yaml").exists() or resume in (None, "latest")):
            return Location(earlier, earlier)
    if resume is None:
        return Location(folder or new_folder(label, tag))
    if resume == "latest":
        folder = folder or _latest_run(label, stored)
        return Location(folder, folder)

    source = Path(resume).expanduser()
    if not source.exists():
        raise UserError(f"there is nothing to resume at {source}")
    home = _home_of(source)
    if source.is_dir() and not (source / "config.yaml").exists() and not any(source.glob("checkpoints/*.pt")):
        raise UserError(f"{source} is no run folder; pass the folder that holds checkpoints/, or one checkpoint")
    if source.is_dir() or checkpoints.numbered(home)[-1:] == [source]:
        return Location(folder or home, home)
    return Location(folder or new_folder(label, tag), source)  # going back must not overwrite what came later


def _latest_run(label: str, config: dict[str, Any]) -> Path:
    """The newest run of this very command. Failing that the task's newest, so that the refusal can name what differs."""
    saved = [path for run in RUNS.glob(f"*-{label}-*") for path in run.glob("checkpoints/*.pt")]
    if not saved:
        raise UserError(f"resume=latest found no {label} checkpoint under {RUNS}/; pass run_dir")
    saved.sort(key=lambda path: path.stat().st_mtime, reverse=True)
    newest_first = list(dict.fromkeys(path.parents[1] for path in saved))
    for folder in newest_first:
        if (folder / "config.yaml").exists() and not differences(stored_config(folder), config):
            return folder
    return newest_first[0]


def was_restarted() -> bool:
    """As far as this process knows. torchrun counts a restart only on the machine whose worker failed."""
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def _launch_tag(config: dict[str, Any]) -> str:
    """The same for one command over the restarts of its Slurm job or torchrun. Outside those it is empty."""
    if "SLURM_JOB_ID" in os.environ:
        launch = os.environ["SLURM_JOB_ID"]
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        launch = f"{os.environ['TORCHELASTIC_RUN_ID']} {os.getppid()}"
    else:
        return ""
    command = json.dumps([launch, config], default=str)  # one job may run several commands
    return hashlib.sha256(command.encode()).hexdigest()[:TAG_LENGTH]
