"""metrics.jsonl and its kin: one JSON object a line, each with its `step`."""

import json
import math
from pathlib import Path
from typing import Any

from ..core.safe_files import write_text

METRICS = "metrics.jsonl"


def read_rows(folder: str | Path, name: str = METRICS) -> list[dict[str, Any]]:
    """A run's logged rows, but for a last line that a crash cut short."""
    path = Path(folder, name)
    if not path.exists():
        return []
    *whole_lines, _ = path.read_bytes().split(b"\n")
    return [json.loads(line) for line in whole_lines]


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(strict(row)) + "\n")


def copy_rows(source: Path, destination: Path, name: str, last_step: int) -> None:
    """From one run folder to another, or to itself, without the rows after a step."""
    if (source / name).exists():
        rows = [row for row in read_rows(source, name) if row["step"] <= last_step]
        write_text(destination / name, "".join(json.dumps(row) + "\n" for row in rows))


def strict(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN and no infinity, so they become null."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
