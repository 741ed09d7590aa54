"""Find a training set-up's silent bugs before its first optimizer step."""

import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .checks.order import STAGE_1, STAGE_2, all_checks
from .core.errors import UserError, unknown
from .findings import Check, Finding, Findings, PreflightError, Report, Result, Skip, check, error, warning
from .probe import Probe, Step, make_step
from .probe.sandbox import sandbox
from .probe.summary import describe

__all__ = [
    "STAGE_1",
    "STAGE_2",
    "Findings",
    "PreflightError",
    "Probe",
    "Skip",
    "all_checks",
    "assert_init_loss_is_reasonable",
    "check",
    "error",
    "preflight",
    "warning",
]


def preflight(
    model: nn.Module,
    train_data: Iterable[Any],
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    step: Step | None = None,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    val_data: Iterable[Any] | None = None,
    pretrained: bool | Iterable[str] = False,
    ignore: Iterable[str] = (),
    raise_on_error: bool = True,
    *,
    thresholds: Mapping[str, Mapping[str, Any]] | None = None,
    only: Iterable[str] | None = None,
    resumed: bool = False,
    verbose: bool = True,
    num_classes: int | None = None,
) -> Report:
    """Run the checks, and leave the model, optimizer, scheduler, data and random states as they were.

    Pass `loss_fn(output, target)` for (input, target) batches, or `step(model, batch)` for anything else.
    `pretrained` is True, or the names of the submodules that hold trained weights; `resumed` says that the model
    is part-way through this training. `thresholds` maps a check's name to new values for its keyword arguments.
    """
    start, step = time.perf_counter(), make_step(loss_fn, step)
    checks = all_checks()
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    _validate(checks, [*ignore, *(only or ())], thresholds or {})
    if only is not None:
        checks = {name: checks[name] for name in only}
    optimized = [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []
    with sandbox(model, step, (train_data, val_data), optimized) as rewind:
        probe = Probe(model, train_data, step, rewind, optimizer, scheduler, val_data, pretrained, resumed, num_classes)
        report = _run(checks, probe, ignore, thresholds or {})
        report.measurements = probe.measurements | describe(probe)
    report.seconds = time.perf_counter() - start
    if raise_on_error and not report.passed:
        raise PreflightError(report)
    if verbose:
        report.print()
    return report


def assert_init_loss_is_reasonable(
    model: nn.Module, batch: Any, loss_fn: Callable[[Any, Any], Tensor], num_classes: int | None = None, **bands: float
) -> Report:
    """The initial loss check alone, on one (input, target) batch. `bands` are its thresholds."""
    needed = ["step_raises", "label_out_of_range", "loss_not_scalar", "loss_not_finite", "init_loss"]
    report = preflight(
        model, [batch], loss_fn, only=needed, thresholds={"init_loss": bands}, verbose=False, num_classes=num_classes
    )
    for finding in report.findings:
        warnings.warn(finding.render(), stacklevel=2)
    return report


def _validate(checks: dict[str, Check], names: list[str], thresholds: Mapping[str, Mapping[str, Any]]) -> None:
    for name in (*names, *thresholds, *(cause for c in checks.values() for cause in c.explained_by)):
        if name not in checks:
            raise unknown("check", name, checks)
        for key, value in thresholds.get(name, {}).items():
            if key not in checks[name].thresholds:
                raise unknown(f"threshold of {name}", key, checks[name].thresholds)
            if isinstance(checks[name].thresholds[key], int | float) and not isinstance(value, int | float):
                raise UserError(f"the threshold {name}.{key} must be a number, not {value!r}")


def _run(checks: dict[str, Check], probe: Probe, ignore: list[str], thresholds: Mapping[str, Any]) -> Report:
    results: dict[str, Result] = {}
    found: dict[str, list[Finding]] = {name: [] for name in checks}

    def run(c: Check) -> list[str]:
        """Run one check after its possible causes, and return the checks whose findings stand for it."""
        if c.name in results:
            return results[c.name].reason.split(", ") if results[c.name].status == "explained" else failed(c)
        result = results[c.name] = Result(c.name, c.stage, "ignored")
        if c.name in ignore:
            return []
        causes = list(dict.fromkeys(root for name in c.explained_by if name in checks for root in run(checks[name])))
        certain = any(f.severity == "error" for cause in causes for f in found[cause])
        findings = [] if certain else _call(c, probe, thresholds.get(c.name, {}), result)
        probe.stopped |= any(f.severity == "error" for f in findings)
        if causes and (certain or result.status == "failed"):
            if any(f.severity == "error" for f in findings):  # a likely cause with a certain effect is certain
                found[causes[0]] = [replace(f, severity="error") for f in found[causes[0]]]
            result.status, result.reason = "explained", ", ".join(causes)
            return causes
        found[c.name] = findings
        return failed(c)

    def failed(c: Check) -> list[str]:
        return [c.name] if results[c.name].status == "failed" else []

    for c in checks.values():
        run(c)
    findings = sorted((f for name in checks for f in found[name]), key=lambda f: f.severity != "error")
    return Report(findings, [results[name] for name in checks])


def _call(c: Check, probe: Probe, thresholds: Mapping[str, Any], result: Result) -> list[Finding]:
    try:
        findings = [replace(f, check=c.name) for f in c.function(probe, **thresholds) or ()]
    except Skip as reason:
        result.status, result.reason = "skipped", str(reason)
        return []
    except UserError:  # unreadable data is no fault of the check
        raise
    except Exception as crash:
        frame = traceback.extract_tb(crash.__traceback__)[-1]
        where = f"{frame.filename}:{frame.lineno}"
        if isinstance(crash, AssertionError) and frame.name == c.name:  # a plain assert in the check itself
            findings = [Finding("error", str(crash) or frame.line or "an assert failed", where, check=c.name)]
        else:
            result.status, result.reason = "crashed", traceback.format_exc()
            message = f"the check crashed, so it checked nothing: {type(crash).__name__}: {crash}"
            return [Finding("warning", message, where, "fix the check, or ignore it by name", c.name)]
    result.status = "failed" if findings else "passed"
    return findings
