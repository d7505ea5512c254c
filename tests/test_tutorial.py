"""What a newcomer does first: the tutorial, and the README's sweep. tests/test_install.py runs the install."""

import re
import shlex

import pytest

from tests.manual import ROOT, blocks, shell_of
from tests.tutorial import TUTORIAL, follow_tutorial

README = ROOT / "README.md"


def comparable(text):
    """Without line breaks, and without what differs between machines and releases."""
    text = re.sub(r"Report: \S*/runs/", "Report: runs/", text)
    text = re.sub(r"from \d+ checks", "from N checks", text)
    text = re.sub(r"accuracy: (9\d|100)%", "accuracy: high", text)
    text = re.sub(r"accuracy: [1-4]\d%", "accuracy: low", text)
    return " ".join(text.split())


@pytest.mark.slow
def test_the_tutorial_finds_and_mends_two_faults_and_prints_what_it_shows(tmp_path):
    commands = follow_tutorial(tmp_path)
    for command in commands:
        missing = [line for line in command.quoted if comparable(line) not in comparable(command.printed)]
        assert missing == [], command.printed

    runs = [command for command in commands if command.line.startswith("lit-layerstats run")]
    findings = [set(re.findall(r"lit_layerstats: \[(\w+)\]", run.printed)) for run in runs]
    assert findings == [{"unshuffled_data"}, {"nonfinite"}, set()]
    (explained,) = (command.printed for command in commands if "explain" in command.line)
    assert "shuffle=True" in explained
    reports = re.findall(r"`(runs/\w+/report\.html)`", TUTORIAL.read_text())
    assert [(tmp_path / report).is_file() for report in reports] == [True] * 3


def test_the_tutorial_installs_as_the_readme_does():
    installs = [
        shlex.split(line, comments=True)
        for page in (TUTORIAL, README)
        for line in shell_of(page).splitlines()
        if line.startswith("pip install")
    ]
    assert len(installs) == 2
    assert installs[0] == installs[1]


def test_the_readmes_finding_quotes_the_line_that_it_names():
    code, number = re.search(r"`(.*)` \(faults\.py:(\d+)", README.read_text()).groups()
    lines = (ROOT / "lit_layerstats/experiment/faults.py").read_text().splitlines()
    assert [index for index, line in enumerate(lines, 1) if code in line] == [int(number)]


@pytest.mark.slow
def test_the_readmes_sweep_gives_three_seeds_for_each_k_and_the_drift(train, command):
    """Its cells train for fewer steps here."""
    (sweep,) = (code for language, code in blocks(README) if language == "bash" and "lit-layerstats-train" in code)
    *trainings, summary = (shlex.split(line, comments=True)[1:] for line in sweep.splitlines())
    for overrides in trainings:
        train(*overrides, "training.base.max_steps=5 training.base.warmup_steps=0 training.novel.max_steps=2")
    printed = command(*summary).stdout
    assert re.findall(r"digits +accuracy +(\d+) +(\d+) ", printed) == [("1", "3"), ("5", "3")]
    assert re.search(r"layer_1 +[\d.]+% +[\d.]+%", printed)
