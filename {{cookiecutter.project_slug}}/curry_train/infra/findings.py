"""What a check is, what it finds, and the report that collects it all."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    message: str
    where: str = ""
    help: str = ""
    check: str = ""

    def render(self, colour: bool = False) -> str:
        title = f"{self.severity}[{self.check}]"
        if colour:
            title = f"\033[1;{31 if self.severity == 'error' else 33}m{title}\033[0m"
        notes = [f"  {label} {text}" for label, text in (("-->", self.where), ("help:", self.help)) if text]
        return "\n".join([f"{title}: {self.message}", *notes])


Findings = Iterable[Finding]


def error(message: str, where: str = "", help: str = "") -> Finding:
    """A certain defect. It stops training."""
    return Finding("error", message, where, help)


def warning(message: str, where: str = "", help: str = "") -> Finding:
    """A likely defect. Training goes on."""
    return Finding("warning", message, where, help)


class Skip(Exception):
    """Raised, with the reason, by a check or a measurement that cannot apply."""


@dataclass(frozen=True)
class Check:
    function: Callable[..., Iterable[Finding] | None]
    stage: int
    explained_by: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def thresholds(self) -> dict[str, Any]:
        return {p.name: p.default for p in list(inspect.signature(self.function).parameters.values())[1:]}


REGISTERED: dict[str, Check] = {}


def check(function: Any = None, *, stage: int = 2, explained_by: Iterable[str] = ()) -> Any:
    """Add a function to preflight. It takes the probe and yields findings; its keyword defaults are its thresholds.

    `explained_by` names the checks whose findings would make this one a mere consequence.
    """
    if stage not in (1, 2):
        raise ValueError(f"stage must be 1 or 2, not {stage!r}")
    if function is None:
        return lambda function: check(function, stage=stage, explained_by=explained_by)
    taken = REGISTERED.get(function.__name__)
    if taken and taken.function.__module__ != function.__module__:
        raise ValueError(f"{taken.function.__module__} already has a check named {taken.name!r}")
    REGISTERED[function.__name__] = Check(function, stage, tuple(explained_by))
    return function


@dataclass
class Result:
    check: str
    stage: int
    status: Literal["passed", "failed", "explained", "skipped", "ignored", "crashed"]
    reason: str = ""


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    measurements: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def render(self, colour: bool = False) -> str:
        lines = [finding.render(colour) + "\n" for finding in self.findings]
        if loss := self.measurements.get("init_loss"):
            lines.append("  initial {name} {measured:.4g}, expected {expected:.4g} ({basis})".format(**loss))
        if seen := self.measurements.get("data"):
            lines.append(f"  read {' and '.join(seen)}")
        skipped: dict[str, list[str]] = {}
        for result in self.results:
            if result.status == "skipped":
                skipped.setdefault(result.reason, []).append(result.check)
        for reason, names in skipped.items():
            lines.append(f"  skipped {', '.join(names) if len(names) < 4 else f'{len(names)} checks'}: {reason}")
        errors = sum(finding.severity == "error" for finding in self.findings)
        passed = sum(result.status == "passed" for result in self.results)
        verdict = "preflight passed" if self.passed else "preflight failed"
        if colour:
            verdict = f"\033[1;{32 if self.passed else 31}m{verdict}\033[0m"
        counts = f"checks passed {passed}, errors {errors}, warnings {len(self.findings) - errors}"
        return "\n".join([*lines, f"{verdict} in {self.seconds:.2f} s: {counts}"])

    def __str__(self) -> str:
        return self.render()

    def print(self) -> None:
        print(self.render(colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")), flush=True)

    def as_dict(self) -> dict[str, Any]:
        """Everything, as strict JSON values: NaN and infinity become null."""
        return json.loads(json.dumps({"passed": self.passed, **asdict(self)}), parse_constant=lambda _: None)


class PreflightError(AssertionError):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
