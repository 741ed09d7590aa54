"""Every planted fault but a listed few is named, and every healthy look-alike left alone."""

import pytest
from score import SMALL, judge, load

from curry_train.infra.preflight import STAGE_1, STAGE_2

MISSED = {  # see "What it cannot see" in docs/preflight.md
    "tagger_ignores_tag_zero_which_is_a_real_tag",
    "functional_batch_norm_updates_copies_of_its_statistics",
    "item_tower_looks_up_the_user_column",
    "noam_schedule_on_top_of_a_small_base_rate",
    "adadelta_given_the_usual_adam_rate",
}


@pytest.mark.parametrize("case", load(["libraries"]), ids=lambda case: case.name)
def test_models_from_libraries(case):
    outcome, report = judge(case, 0)
    assert outcome in ("named", "clean"), report


def test_small_cases_and_that_every_check_both_fires_and_passes():
    outcomes = {case.name: judge(case, 0) for case in load(SMALL)}
    wrong = {name: str(report) for name, (outcome, report) in outcomes.items() if outcome not in ("named", "clean")}
    assert wrong.keys() == MISSED, wrong
    fired = {report.findings[0].check for _, report in outcomes.values() if report.findings}
    passed = {
        r.check
        for outcome, report in outcomes.values()
        if outcome == "clean"
        for r in report.results
        if r.status == "passed"
    }
    assert not {check.name for check in STAGE_1 + STAGE_2} - (fired & passed)
