"""Which code a run was trained with. This goes in the run folder, and nowhere else."""

import shutil
import subprocess
from pathlib import Path

from ..core.safe_files import replacing
from .metrics import append_row

PROJECT = Path(__file__).parents[3]
CODE = ("*.py", "*.yaml", "*.yml", "*.toml", "*.sh", "*.c", "*.cpp", "*.cu", "*.h")  # not data, and not a tracked .env


def record_code(folder: Path, step: int) -> None:
    """Add the commit to code.jsonl, and write any uncommitted change of tracked code as a diff."""
    if not shutil.which("git") or not _git("ls-files", __file__):  # an installed copy may lie in some other repository
        return
    commit = _git("rev-parse", "--verify", "HEAD").decode().strip()
    if not commit:
        return
    entry = {"step": step, "commit": commit, "diff": None}
    diff = _git("diff", "--no-ext-diff", "--no-color", "HEAD", "--", *CODE)
    if diff:
        name = f"code-from-step-{step}.diff" if step else "code.diff"
        entry["diff"] = name
        with replacing(folder / name) as file:
            file.write(diff)
    append_row(folder / "code.jsonl", entry)


def _git(*arguments: str) -> bytes:
    """Nothing, if git fails: a project need not be a repository."""
    result = subprocess.run(["git", *arguments], cwd=PROJECT, capture_output=True, check=False)
    return result.stdout if result.returncode == 0 else b""
