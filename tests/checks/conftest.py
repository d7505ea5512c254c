"""Holds one rule for every finding that a test in this folder brings about, and so for each variant of each check."""

import json

import pytest

from lit_layerstats import Finding
from lit_layerstats.checks.runner import CheckRunner

ABOUT_THE_LOSS_OR_THE_DATA = {
    "accumulation_mismatch",
    "bad_initialization",
    "bad_inputs",
    "bad_targets",
    "double_softmax",
    "loss_mismatch",
    "not_learning",
    "recomputation_mismatch",
    "repeated_data",
    "resume_mismatch",
    "same_data_on_ranks",
    "unshuffled_data",
    "validation_mismatch",
}


@pytest.fixture(autouse=True)
def _each_finding_about_the_loss_or_the_data_has_a_picture_that_can_be_stored(monkeypatch):
    findings = []
    report = CheckRunner._report

    def keep(*arguments):
        findings.append(report(*arguments))
        return findings[-1]

    monkeypatch.setattr(CheckRunner, "_report", keep)
    yield
    for finding in findings:
        chart = finding.chart
        stored = json.dumps(finding.to_fields()["chart"], allow_nan=False)
        assert Finding.from_fields(finding.to_fields() | {"chart": json.loads(stored)}) == finding
        # That DeepSpeed drops micro-batches is known from the Trainer's settings, with no number.
        if finding.name in ABOUT_THE_LOSS_OR_THE_DATA and not finding.message.startswith("DeepSpeed"):
            assert chart.evidence or chart.marks or chart.limit is not None, finding.message
        for _, values in chart.evidence.rows if chart.evidence else ():
            assert len(values) == len(chart.evidence.columns) > values.count(None), finding.message
