"""Checkpoints: whole or absent, verified on reading, and loadable with weights_only=True."""

import io
import pickle
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch

from .core.errors import UserError, unknown
from .core.safe_files import replacing

FORMAT = 1


class Damaged(UserError):
    pass


def save(path: Path, state: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    try:
        with replacing(path) as file:
            torch.save({"format": FORMAT, **state}, file)
    except (OSError, RuntimeError) as failure:
        cause = failure.__context__ or failure
        raise UserError(f"could not write {path} ({cause}); earlier checkpoints are whole") from failure


def can_hold(value: Any) -> bool:
    """Whether it would load again, with weights_only=True."""
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums
                raise ValueError("a checksum is wrong")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as failure:
        raise Damaged(f"the checkpoint {path} is damaged: {str(failure).partition(chr(10))[0]}") from failure
    if state.get("format", 0) > FORMAT:
        raise UserError(f"{path} has format {state['format']}, and this code reads up to {FORMAT}")
    return state


def numbered(run_dir: Path) -> list[Path]:
    """Oldest first."""
    return sorted(run_dir.glob("checkpoints/step-*.pt"))


def step_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:09d}.pt"


def best_path(run_dir: Path) -> Path:
    return run_dir / "checkpoints" / "best.pt"


def find(run_dir: Path, which: str = "latest") -> dict[str, Any] | None:
    """A run's latest or best checkpoint. A damaged one is named, and the next in line used."""
    best = [path for path in [best_path(run_dir)] if path.exists()]
    paths = best + numbered(run_dir)[::-1] if which == "best" else numbered(run_dir)[::-1] + best
    for path in paths:
        try:
            return load(path)
        except Damaged as damage:
            if path == paths[-1]:
                raise
            print(f"warning: {damage}; using the one before", file=sys.stderr)
    return None


def read(source: str | Path, which: str = "best") -> dict[str, Any]:
    """From a checkpoint file or a run folder."""
    if which not in ("best", "latest"):
        raise unknown("checkpoint", which, ["best", "latest"])
    source = Path(source).expanduser()
    state = find(source, which) if source.is_dir() else load(source)
    if state is None:
        raise UserError(f"{source} holds no checkpoint")
    return state
