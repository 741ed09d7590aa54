"""Checkpoint files: whole or absent, verified on reading, and loadable with weights_only=True."""

import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..core.errors import UserError, unknown
from ..core.safe_files import replacing
from . import shards
from .formats import FORMAT, migrate
from .storable import decode, encode, numpy_globals, require_storable

NUMBERED = re.compile(r"step-\d{9}\.pt")  # exactly what `step_path` gives, so that a user's copy is never taken for one


class Damaged(UserError):
    pass


def step_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:09d}.pt"


def best_path(run_dir: Path) -> Path:
    return run_dir / "checkpoints" / "best.pt"


def numbered(run_dir: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in run_dir.glob("checkpoints/step-*.pt") if NUMBERED.fullmatch(path.name))


def save(path: Path, state: dict[str, Any]) -> None:
    content = encode({**shards.placed_in(path.parent, state), "format": FORMAT})
    require_storable(content, "the checkpoint")
    path.parent.mkdir(exist_ok=True)
    try:
        with replacing(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as failure:
        cause = failure.__context__ or failure  # torch wraps a full disk in an error of its own
        raise UserError(f"could not write {path} ({cause}); earlier checkpoints are whole") from failure


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums
                raise ValueError("a checksum is wrong")
        with torch.serialization.safe_globals(numpy_globals()):
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = shards.found_in(path.parent, state)
    except (PermissionError, MemoryError):
        raise
    except Exception as failure:
        first_line = str(failure).partition("\n")[0]
        raise Damaged(f"the checkpoint {path} is damaged: {first_line}") from failure
    if state.get("format", 0) > FORMAT:
        raise UserError(f"{path} has format {state['format']}, and this code reads up to {FORMAT}")
    return migrate(decode(state))


def find(run_dir: Path, which: str = "latest") -> dict[str, Any] | None:
    """A run's latest or best checkpoint. A damaged one is named, and the next in line used."""
    best = [best_path(run_dir)] if best_path(run_dir).exists() else []
    newest_first = numbered(run_dir)[::-1]
    paths = best + newest_first if which == "best" else newest_first + best
    for path in paths:
        try:
            return load(path)
        except Damaged as damage:
            if path == paths[-1]:
                raise
            print(f"warning: {damage}; using the one before", file=sys.stderr)
    return None


def read_checkpoint(source: str | Path, which: str = "best") -> dict[str, Any]:
    """From a checkpoint file, or the "best" or "latest" of a run folder."""
    if which not in ("best", "latest"):
        raise unknown("checkpoint", which, ["best", "latest"])
    source = Path(source).expanduser()
    state = find(source, which) if source.is_dir() else load(source)
    if state is None:
        raise UserError(f"{source} holds no checkpoint")
    return state
