"""Every planted fault is named, and every healthy look-alike left alone."""

import pytest
from score import SMALL, judge, load

from curry_train.infra.preflight import STAGE_1, STAGE_2


@pytest.mark.parametrize("case", load(["libraries"]), ids=lambda case: case.name)
def test_models_from_libraries(case):
    outcome, report = judge(case, 0)
    assert outcome in ("named", "clean"), report


def test_small_cases_and_that_every_check_both_fires_and_passes():
    outcomes = {case.name: judge(case, 0) for case in load(SMALL)}
    wrong = {name: str(report) for name, (outcome, report) in outcomes.items() if outcome not in ("named", "clean")}
    assert not wrong
    fired = {report.findings[0].check for _, report in outcomes.values() if report.findings}
    passed = {
        r.check
        for outcome, report in outcomes.values()
        if outcome == "clean"
        for r in report.results
        if r.status == "passed"
    }
    assert not {check.name for check in STAGE_1 + STAGE_2} - (fired & passed)
