import re
from pathlib import Path

import pytest

from lit_layerstats.health.checks import CHECKS

pytestmark = pytest.mark.filterwarnings("ignore:lit_layerstats. \\[")


@pytest.mark.slow
def test_the_demo_learns_finds_nothing_and_writes_its_report(command):
    printed = command("demo", "--out", "there").stdout
    before, after = map(float, re.search(r"Test loss: (\S+) before training, (\S+) after", printed).groups())
    assert after < before / 2
    assert "No findings." in Path("there/report.html").read_text()


@pytest.mark.parametrize("name", [n if n == "nonfinite" else pytest.param(n, marks=pytest.mark.slow) for n in CHECKS])
def test_each_planted_fault_is_the_one_finding(command, name):
    command("demo", "--fault", name)
    found = re.findall(r"<h3>(\w+) <span>(\w+)", Path("layerstats-demo/report.html").read_text())
    is_everywhere = name in ("update_too_large", "updates_lost")
    assert found == [(name, found[0][1] if is_everywhere else "layer_2")]


def test_an_unknown_fault_lists_the_known(command):
    assert "dead_units" in command("demo", "--fault", "nan", fails=True).stderr
