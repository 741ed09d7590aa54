"""Every built-in check has a page for its findings to point to, and the index lists them all."""

import re
import runpy

import pytest
from helpers import PROJECT, ROOT

from curry_train.infra.preflight import PAGES, STAGE_1, STAGE_2

SECTIONS = ["Why it matters", "Bad", "Good", "Silencing it"]


@pytest.mark.parametrize("check", STAGE_1 + STAGE_2, ids=lambda check: check.name)
def test_a_check_has_a_page_with_its_examples_and_thresholds(check):
    page = (PROJECT / PAGES[check.name]).read_text(encoding="utf-8")
    title, *parts = re.split(r"^## (.*)\n", page, flags=re.MULTILINE)
    assert title.startswith(f"# `{check.name}`\n") and parts[::2] == SECTIONS
    why, bad, good, silencing = parts[1::2]
    assert why.strip() and "```python" in bad and "```python" in good and bad != good
    assert f"preflight.ignore=[{check.name}]" in silencing
    for threshold in check.thresholds:
        assert re.search(rf"`{threshold}\b", silencing), threshold


def test_every_page_has_a_check():
    pages = {path.relative_to(PROJECT).as_posix() for path in (PROJECT / "docs/checks").iterdir()}
    assert pages <= set(PAGES.values())


def test_the_list_of_checks_is_current():
    generated = runpy.run_path(ROOT / "docs/list_checks.py")["page"]()
    assert generated == (PROJECT / "docs/checks.md").read_text(encoding="utf-8")
