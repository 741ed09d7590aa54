"""The ranked summary of a sweep. Jobs that differ only in their fold or seed are one entry."""

import json
import statistics
from pathlib import Path
from typing import Any

from .core.safe_files import write_text

REPEATS = ("task.fold=", "seed=")


def record(folder: Path, overrides: list[str], summary: dict[str, Any] | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / "job.json", json.dumps({"overrides": [o.lstrip("+") for o in overrides], "summary": summary}))


def summarize(folder: Path) -> bool:
    """Print the ranking, write it to summary.txt, and say whether every job finished."""
    jobs = {path.parent.name: json.loads(path.read_bytes()) for path in sorted(folder.glob("*/job.json"))}
    common = set.intersection(*(set(job["overrides"]) for job in jobs.values())) if jobs else set()
    groups: dict[str, dict[str, dict[str, Any]]] = {}
    failed = []
    for name, job in jobs.items():
        own = [override for override in job["overrides"] if override not in common]
        if job["summary"] is None:
            failed.append(f"failed: job {name} ({' '.join(own)})")
        elif job["summary"]:
            groups.setdefault(" ".join(o for o in own if not o.startswith(REPEATS)) or "all", {})[name] = job["summary"]
    entries = []
    for label, runs in groups.items():
        first = next(iter(runs.values()))
        values = {key: [run["best"][key] for run in runs.values() if key in run["best"]] for key in first["best"]}
        shown = "  ".join(
            f"{key} {statistics.fmean(v):.4g}" + (f" ± {statistics.stdev(v):.2g}" if v[1:] else "")
            for key, v in values.items()
        )
        score = statistics.fmean(run["score"] for run in runs.values())
        entries.append((score, f"{label}: {shown}  (job {', '.join(runs)})"))
    ranking = [f"{rank}. {line}" for rank, (_, line) in enumerate(sorted(entries), 1)]
    text = "\n".join([f"sweep {folder}, best first (mean ± std over folds and seeds)", *ranking, *failed])
    if jobs:
        write_text(folder / "summary.txt", text + "\n")
        print(text)
    return not failed
