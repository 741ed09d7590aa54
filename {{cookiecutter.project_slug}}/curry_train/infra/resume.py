"""Which folder a run goes in, what it continues from, and whether it may."""

import hashlib
import os
from pathlib import Path
from typing import Any

from . import checkpoint
from .core.errors import UserError
from .core.safe_files import RUNS, new_folder

MAY_CHANGE = (  # on resuming; a change of anything else would make it another run
    *("run_dir", "resume", "wandb.", "preflight.", "task.path", "trainer.max_steps", "trainer.patience"),
    *("trainer.log_every", "trainer.validate_every", "trainer.watch_every", "trainer.checkpoint_every"),
    *("trainer.keep_checkpoints", "trainer.workers", "trainer.device", "trainer.compile", "trainer.strategy"),
    *("trainer.accumulate", "trainer.unused_parameters"),
)


def _launch_tag() -> str:
    """The same over the restarts of one torchrun or Slurm job, and otherwise empty."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launch = f"{os.environ['TORCHELASTIC_RUN_ID']} {os.environ.get('SLURM_JOB_ID') or os.getppid()}"
        return hashlib.sha256(launch.encode()).hexdigest()[:6]
    return f"job{os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""


def restarted() -> bool:
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def locate(run_dir: str | None, resume: str | None, label: str) -> tuple[Path, Path | None]:
    """The folder to train in, and the folder or checkpoint to continue from."""
    folder = Path(run_dir).expanduser() if run_dir else None
    if restarted() and (folder := folder or max(RUNS.glob(f"*-{_launch_tag()}"), default=None)):
        if (folder / "config.yaml").exists() or resume in (None, "latest"):
            return folder, folder
    if resume is None:
        return folder or new_folder(label, _launch_tag()), None
    if resume == "latest":
        saved = [path for run in RUNS.glob(f"*-{label}-*") for path in run.glob("checkpoints/*.pt")]
        if folder is None and not saved:
            raise UserError(f"resume=latest found no {label} checkpoint under {RUNS}/; pass run_dir")
        folder = folder or max(saved, key=lambda path: path.stat().st_mtime).parents[1]
        return folder, folder
    if not (source := Path(resume).expanduser()).exists():
        raise UserError(f"there is nothing to resume at {source}")
    home = source if source.is_dir() else source.parent.parent
    if source.is_dir() or checkpoint.numbered(home)[-1:] == [source]:
        return folder or home, home
    return folder or new_folder(label, _launch_tag()), source  # going back must not overwrite what came later


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def require_same(saved: dict[str, Any], config: dict[str, Any]) -> None:
    old, new = _flat(saved), _flat(config)
    keys = [key for key in old if not key.startswith(MAY_CHANGE) and old[key] != new.get(key)]
    keys += [key for key in new if key not in old and key.startswith(("model.", "optimizer."))]
    if keys:
        changes = "; ".join(f"{key} was {old.get(key)!r} and is {new.get(key)!r}" for key in keys)
        raise UserError(f"cannot resume with another config: {changes}. To start from its weights, use finetune=")
