"""The page on each finding, `lit-layerstats explain`, and the messages that lead there."""

import ast
import re
import warnings

import pytest
import torch

from lit_layerstats import _pages, watch
from lit_layerstats.checks.table import CHECKS, known_checks, thresholds_of
from lit_layerstats.checks.unsaved import UnsavedAttributes
from lit_layerstats.experiment.faults import FAULTS
from lit_layerstats.launch.verdict import RunRecord, Verdict, add_to_ledger
from tests.launch.commands import python
from tests.manual import ROOT
from tests.sinks.test_console import stack

PAGES = {path.stem: path.read_text() for path in sorted(ROOT.glob("docs/findings/*.md"))}
SECTIONS = ["What it means", "Example", "Causes and fixes", "When it fires", "Limits"]
IMPORTS = """
import sys
from lit_layerstats.cli.main import main
try:
    main(["explain", "dead_units"])
finally:
    print("imported:", *sorted({"numpy", "torch"} & set(sys.modules)))
"""


def unwrapped(text):
    return " ".join(text.split())


def wiring_names():
    sources = "".join(path.read_text() for path in ROOT.glob("lit_layerstats/sandbox/*.py"))
    return set(re.findall(r'wiring_finding\(\s*"(\w+)"', sources))


def test_every_name_has_a_page_and_every_page_a_name():
    assert set(PAGES) == {*CHECKS, *wiring_names(), UnsavedAttributes.name} == set(_pages.page_names())
    assert set(_pages.WIRING_NAMES) == wiring_names()


@pytest.mark.parametrize("name", PAGES)
def test_a_page_has_its_sections_and_an_example_of_its_own_finding(name):
    page = PAGES[name]
    assert page.startswith(f"# {name}\n\n")
    assert re.findall(r"^## (.*)", page, re.MULTILINE) == SECTIONS
    assert re.search(rf"```text\n(\[{name}\]|Note \({name}\):) ", page)
    assert (f"`lit-layerstats demo --fault {name}`" in page) == (name in FAULTS)


@pytest.mark.parametrize("name", CHECKS)
def test_a_page_states_its_checks_default_threshold_and_arguments_that_work(name):
    page = unwrapped(PAGES[name])
    stated = re.search(r"The threshold is `(.+?)`|The check has no threshold", page)
    assert float(stated[1] or 0) == CHECKS[name].threshold
    *changed, off = (ast.literal_eval(each) for each in re.findall(r"`checks=(.+?)`", page))
    known = known_checks({})
    assert name not in thresholds_of(off, known)
    assert [thresholds_of(each, known)[name] != CHECKS[name].threshold for each in changed] == [True] * bool(stated[1])


def test_the_overview_links_each_page_once_with_its_summary():
    overview = (ROOT / "docs/findings.md").read_text()
    rows = re.findall(r"^\| \[`(\w+)`\]\(findings/\1\.md\) \| (.*) \|$", overview, re.MULTILINE)
    assert sorted(name for name, _ in rows) == list(PAGES)
    assert [name for name, text in rows if not text.startswith(unwrapped(PAGES[name].split("\n\n")[1]))] == []
    assert f"runs {len(CHECKS)} *checks*" in overview


def test_explain_imports_no_torch():
    done = python("-c", IMPORTS)
    title, *_, imported = done.stdout.splitlines()
    assert (done.returncode, title, imported) == (0, "dead_units", "imported:")


def test_a_terminal_gets_all_words_of_each_page_in_80_columns_and_without_markup(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    printed = command("explain", *PAGES).stdout
    without_targets = re.sub(r"\]\([./\w-]+\.md[#\w-]*\)|```text", "", "".join(PAGES.values()))
    assert re.findall(r"\w+", printed) == re.findall(r"\w+", without_targets)
    assert [line for line in printed.splitlines() if len(line) > 80 or re.search(r"```|\.md|^#|^- \*", line)] == []


def test_without_a_name_every_finding_is_listed(command):
    listed = re.findall(r"^(\w+)  +[A-Z]", command("explain").stdout, re.MULTILINE)
    assert sorted(listed) == list(PAGES)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dead-unit", "Did you mean dead_units?"),
        ("[nonfinite]", "Did you mean nonfinite?"),
        ("NaN", "Did you mean nonfinite?"),
        ("spike", "Did you mean gradient_spike, or loss_spike?"),
        ("hot_layer", "'hot_layer'. `lit-layerstats explain` lists them all. A check of your own"),
        ("../findings", "no built-in finding is called '../findings'"),
    ],
)
def test_a_name_without_a_page_is_an_error_of_one_line(command, name, words):
    result = command("explain", "dead_units", name, fails=True)
    assert (words in result.stderr, result.stdout) == (True, "")


def train_with_a_forgotten_layer(**options):
    model = stack()
    optimizer = torch.optim.SGD(model[:2].parameters(), lr=1e-3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with watch(model, optimizer, history=False, layers=["{}"], **options) as watcher:
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
            watcher.step()
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("own_name", ["hot_layer", "future_leak"])
def test_only_a_built_in_finding_leads_to_a_page_in_its_warning_and_once_at_the_end(own_name, capsys):
    pointer = "See `lit-layerstats explain not_in_optimizer`."
    for _ in ("the closing table", "the one line of a further fit"):
        built_in, own = train_with_a_forgotten_layer(extra_checks={own_name: lambda step: "Look at step 0."})
        assert built_in.endswith(f". {pointer}")
        assert own == f"lit_layerstats: [{own_name}] Look at step 0."
        printed = capsys.readouterr().out
        assert (printed.count(pointer), printed.count("explain")) == (1, 1)


@pytest.mark.parametrize(("is_printed", "count"), [(False, 1), (True, 0)])
def test_the_verdict_of_run_leads_to_the_pages_unless_the_monitor_has(is_printed, count, capsys):
    names = ["nonfinite", "hot_layer", "nonfinite"]
    verdict = Verdict(None)
    record = RunRecord(
        id="0",
        is_global_zero=True,
        history=None,
        findings=[f"{name} at step {step}" for step, name in enumerate(names)],
        messages=[] if is_printed else [(name, f"[{name}] Look here.") for name in names],
        checks=names,
        stopped_by=None,
    )
    add_to_ledger(verdict.ledger, record)
    assert verdict.give()
    assert capsys.readouterr().err.count("See `lit-layerstats explain nonfinite`.") == count


@pytest.fixture
def without_pages(monkeypatch):
    monkeypatch.setattr(_pages, "_PACKAGE", "lit_layerstats.absent")
    _pages.page_names.cache_clear()
    yield
    _pages.page_names.cache_clear()


@pytest.mark.usefixtures("without_pages")
def test_a_clone_that_is_not_installed_still_warns_of_a_finding(command):
    (warning,) = train_with_a_forgotten_layer()
    assert ("[not_in_optimizer]" in warning, "explain" in warning) == (True, False)
    assert "pip install" in command("explain", fails=True).stderr
