import re
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_demo_learns_finds_nothing_and_writes_its_report(command):
    result = command("demo", "--out", "there")
    printed, bars = result.stdout, result.stderr.split("\r")
    assert (len(bars) < 12, "200/200" in bars[-1], "step" in bars[-1], "Epoch" in result.output) == (
        True,
        True,
        True,
        False,
    )
    before, after = map(float, re.search(r"Test loss: (\S+) before training, (\S+) after", printed).groups())
    assert after < before / 2
    assert "No findings from" in Path("there/report.html").read_text()


def test_an_unknown_fault_lists_the_known(command):
    assert "dead_units" in command("demo", "--fault", "nan", fails=True).stderr
