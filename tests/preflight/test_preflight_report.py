"""The report as text, as HTML and as JSON."""

import json
import pickle

import pytest
from helpers import python
from reports import names
from setups import digits, mlp, reinit, setup
from torch import nn

from curry_train.infra.findings import Finding, Report, Result
from curry_train.infra.preflight import preflight


def test_the_error_carries_the_report_even_under_optimization(tmp_path):
    script = """
import torch
from curry_train.infra.preflight import preflight
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(1))
preflight(model, [(torch.randn(8, 4), torch.arange(8) % 3)], torch.nn.CrossEntropyLoss())
"""
    assert "error[softmax_before_loss]" in python("-O", "-c", script, cwd=tmp_path, ok=False)
    with pytest.raises(AssertionError) as caught:
        preflight(**vars(setup(reinit(mlp(), nn.init.normal_), digits())))
    assert names(pickle.loads(pickle.dumps(caught.value)).report) == ["init_loss"]
    assert json.dumps(caught.value.report.as_dict(), allow_nan=False)


def test_a_notebook_shows_the_report_with_its_text_escaped():
    finding = Finding("error", "<script>", "<where>", "a & b", "<check>")
    report = Report([finding], [Result("other", 2, "skipped", "<reason>")], {"data": ["<data>"]})
    page = report._repr_html_()
    for text in ("script", "where", "check", "reason", "data"):
        assert f"&lt;{text}&gt;" in page and f"<{text}>" not in page
    assert repr(report) == "<Report: preflight failed in 0.00 s: checks passed 0, errors 1, warnings 0>"
    assert list(report.as_dict()) == ["passed", "findings", "results", "measurements", "seconds"]


def test_a_combined_report_gives_each_finding_once_with_its_phases():
    shared = Finding("warning", "in the data", check="a")
    own = Finding("error", "in the step", check="b")
    first = Report([shared], [Result("a", 2, "failed"), Result("b", 2, "skipped", "no")], {"x": 1}, 1.0)
    second = Report([own, shared], [Result("a", 2, "failed"), Result("b", 2, "failed")], {"x": 2, "y": 3}, 2.0)
    report = Report.combined({"critic": first, "generator": second})
    assert [(finding.check, finding.phase) for finding in report.findings] == [
        ("b", "generator"),
        ("a", "critic, generator"),
    ]
    assert [result.status for result in report.results] == ["failed", "failed"]
    assert report.measurements == {"x": 1, "y": 3, "phases": {"critic": {"x": 1}, "generator": {"x": 2, "y": 3}}}
    assert not report.passed and report.seconds == 3 and "  phase: generator" in str(report)
