"""The ranked summary of a sweep. Jobs that differ only in their fold or seed are one entry."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ..core.safe_files import write_text

REPEATS = ("task.fold=", "seed=")
Summaries = dict[str, dict[str, Any]]  # by job


def record_job(folder: Path, overrides: list[str], summary: dict[str, Any] | None) -> None:
    """`summary` is what training returned, or None if it failed."""
    folder.mkdir(parents=True, exist_ok=True)
    job = {"overrides": [override.lstrip("+") for override in overrides], "summary": summary}
    write_text(folder / "job.json", json.dumps(job))


def summarize(folder: Path) -> bool:
    """Print the ranking, write it to summary.txt, and say whether every job finished."""
    jobs = {path.parent.name: json.loads(path.read_bytes()) for path in sorted(folder.glob("*/job.json"))}
    if not jobs:
        return True
    common = set.intersection(*(set(job["overrides"]) for job in jobs.values()))
    entries: dict[str, Summaries] = defaultdict(dict)
    failures = []
    for name, job in jobs.items():
        own = [override for override in job["overrides"] if override not in common]
        if job["summary"] is None:
            failures.append(f"failed: job {name} ({' '.join(own)})")
        elif "score" in job["summary"]:
            label = " ".join(override for override in own if not override.startswith(REPEATS))
            entries[label or "all"][name] = job["summary"]

    ranked = sorted(entries, key=lambda label: statistics.fmean(job["score"] for job in entries[label].values()))
    lines = [f"sweep {folder}, best first (mean ± std over folds and seeds)"]
    for rank, label in enumerate(ranked, 1):
        lines.append(f"{rank}. {label}: {_figures(entries[label])}  (job {', '.join(entries[label])})")
    text = "\n".join(lines + failures)
    write_text(folder / "summary.txt", text + "\n")
    print(text)
    return not failures


def _figures(summaries: Summaries) -> str:
    by_metric = defaultdict(list)
    for summary in summaries.values():
        for metric, value in summary["best"].items():
            by_metric[metric].append(value)
    return "  ".join(f"{metric} {_mean_and_spread(values)}" for metric, values in by_metric.items())


def _mean_and_spread(values: list[float]) -> str:
    mean = f"{np.mean(values):.4g}"
    return f"{mean} ± {np.std(values, ddof=1):.2g}" if len(values) > 1 else mean
