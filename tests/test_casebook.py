"""Preflight names each planted fault by its check, and leaves each healthy case alone."""

import functools

import pytest
from registry import SMALL, TOPICS, load
from score import examine

from curry_train.infra.preflight import STAGE_1, STAGE_2

CASES = load(TOPICS)
BUILT_IN = [check.name for check in STAGE_1 + STAGE_2]


class NotNamed(AssertionError):
    """The one way in which a known miss may fail: a crash is still a failure."""


def as_test(case):
    marks = []
    if case.missed:
        marks.append(pytest.mark.xfail(reason=case.missed, raises=NotNamed, strict=True))
    return pytest.param(case, id=f"{case.topic}-{case.name}", marks=marks)


@functools.cache
def report_on(case):
    return examine(case.build())


def checks_with(status, report):
    return [result.check for result in report.results if result.status == status]


@pytest.mark.parametrize("case", [as_test(case) for case in CASES if not case.healthy])
def test_fault_is_named(case):
    assert case.check in BUILT_IN
    report = report_on(case)
    assert not checks_with("crashed", report), report
    if not report.findings or report.findings[0].check != case.check:
        raise NotNamed(f"the first finding should be {case.check}:\n{report}")


@pytest.mark.parametrize("case", [as_test(case) for case in CASES if case.healthy])
def test_healthy_case_is_left_alone(case):
    report = report_on(case)
    assert not checks_with("crashed", report), report
    assert not report.findings, report


@pytest.mark.parametrize("check", BUILT_IN)
def test_check_fires_on_a_fault_and_passes_on_a_twin(check):
    # That the check does fire on the faults that declare it is the first test's to show.
    topics = {case.topic for case in load(SMALL) if case.check == check and not case.missed}
    assert topics, f"no fault expects {check}"
    twins = [case for case in CASES if case.healthy and case.topic in topics]
    assert any(check in checks_with("passed", report_on(twin)) for twin in twins)
