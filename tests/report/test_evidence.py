"""What the page shows of a finding: its own picture, the path of its NaN, and its page of the manual."""

import importlib.util
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_layerstats import Chart, Check, Collector, Detection, load_scalars, make_report, trace_nonfinite
from lit_layerstats.checks.evidence import Readings, bars, grid, grouped_bars, lines
from lit_layerstats.report.explanations import render
from tests.checks.loops import trained, watching
from tests.history.samples import finding, write
from tests.report.reading import contents_of, figure, labels, numbers

pytestmark = pytest.mark.filterwarnings("ignore:lit_layerstats")
STORED = {"history": True, "dirpath": "run"}
MARKUP = "<img src=x onerror=alert(1)></script>"
MODEL = """
from torch import nn


class Root(nn.Module):
    def forward(self, x):
        return x.sub(len("<b>")).sqrt()
"""


def classifier(classes=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3)), nn.Linear(6, classes))


def with_a_chart(chart, **fields):
    writer = write("run", range(10))
    writer.add_findings([finding(5, chart=chart, **fields)])
    return "run"


def run_into_a_nan(**options):
    """Rows 1 and 3 of step 12 make a NaN in line 7 of a file in a folder of its own."""
    Path("alice").mkdir()
    Path("alice/model.py").write_text(MODEL)
    spec = importlib.util.spec_from_file_location("model", Path("alice/model.py").resolve())
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    net = nn.Sequential(module.Root(), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1))
    batches = [(torch.rand(5, 6) + 4, torch.rand(5, 1)) for _ in range(22)]
    batches[12][0][[1, 3], 0] = 0
    return trained(net, F.mse_loss, batches, "nonfinite", sources=["weight", "grad"], **STORED | options)


def facts(page):
    return dict(zip(*(page.locator(f".incident {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("skip_on", [[], ["nonfinite"]])
def test_an_incident_shows_its_operation_line_rows_and_path_to_the_loss(show, skip_on):
    run_into_a_nan(skip_on=skip_on, every_n_train_steps=5)
    page = show("run")
    shown = facts(page)
    assert (shown["Operation"], shown["Rows of the batch"]) == ("sqrt", "1, 3")
    assert shown["Line"].split() == ["model.py:7", 'x.sub(len("<b>")).sqrt()']
    assert page.locator(".path li").all_inner_texts() == ["0", "1", "2", "3", "loss"]
    assert "alice" not in Path("report.html").read_text()
    # A step that was skipped has left no NaN in the weights to draw.
    assert figure(page, "Evidence: weight nonfinite_frac").count() == (not skip_on)
    assert numbers(page, "Evidence: loss").query("value != value").step.min() == 12


class Sqrt(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_a_long_path_keeps_its_two_ends_and_says_what_it_reached():
    net = nn.Sequential(Sqrt(), *(nn.Tanh() for _ in range(30)))
    assert trace_nonfinite(net, -torch.ones(2, 2)).path == (*"012345678", "...", *map(str, range(23, 31)), "output")
    assert trace_nonfinite(lambda x: x.sqrt().sum(), torch.zeros(2, requires_grad=True)).path == ("gradient",)


@pytest.mark.slow
def test_sorted_labels_are_counted_by_batch(show):
    labels_in_order = torch.arange(4).repeat_interleave(20)
    trained(
        classifier(),
        F.cross_entropy,
        [(torch.randn(8, 6), y) for y in labels_in_order.split(8)],
        "unshuffled_data",
        **STORED,
    )
    page = show("run")
    table = numbers(page, "examples of each class").set_index("step")
    assert len(table) >= 8
    for step, counts in table.iterrows():
        expected = labels_in_order[8 * step : 8 * step + 8].bincount(minlength=4)
        assert counts.tolist() == expected.tolist()
    cell = page.get_by_label("class 1, step 2: 4")
    cell.hover()
    assert "class 1, step 2: 4" in figure(page, "examples of each class").locator(".readout").inner_text()


@pytest.mark.slow
def test_the_loss_of_a_double_softmax_lies_between_a_guess_and_the_least_that_it_can_reach(show):
    net = nn.Sequential(*classifier(10), nn.Softmax(-1))
    batches = [(torch.randn(8, 6), torch.randint(10, (8,))) for _ in range(4)]
    trained(net, F.cross_entropy, batches, "double_softmax", **STORED)
    page = show("run")
    best = F.cross_entropy(torch.eye(10), torch.arange(10)).item()
    levels = {f"a guess among 10 classes: {math.log(10):.4g}", f"the least that it can reach: {best:.4g}"}
    assert levels <= set(labels(page, "Evidence: loss"))
    assert numbers(page, "the greatest probability").value.tolist() == pytest.approx([math.exp(-best), 1])


@pytest.mark.slow
def test_a_batch_whose_targets_are_all_ignored_shows_their_count_and_no_chart_of_the_weights(show):
    batches = [(torch.randn(8, 6), torch.full((8,), -100 if step == 12 else step % 4)) for step in range(14)]
    trained(classifier(), F.cross_entropy, batches, "bad_targets", "nonfinite", **STORED)
    page = show("run")
    assert page.inner_text(".headline").startswith("✕ bad_targets")
    assert numbers(page, "the batch's targets").value.tolist() == [0, 8]
    assert figure(page, "Evidence: weight").count() == 0


@pytest.mark.parametrize(
    ("loss", "targets", "counts"),
    [
        (F.cross_entropy, [0, 3, 4, 7, -1, -100], (1, 2, 2)),
        (lambda x, y: F.binary_cross_entropy(x[:, 0].sigmoid(), y), [0.0, 1.0, 255.0, 255.0, 255.0, 0.5], (0, 3, 3, 0)),
    ],
)
def test_targets_that_a_loss_refuses_are_counted_under_in_and_over_its_range(loss, targets, counts):
    net = classifier()
    with pytest.raises((IndexError, RuntimeError)), watching(net, "bad_targets", "nonfinite") as (watcher, _):
        loss(net(torch.randn(6, 6)), torch.tensor(targets))
    assert watcher.findings[0].chart.evidence.rows == (("value", counts),)


class LargestInput(Collector):
    reduce = "max"

    def on_batch(self, batch):
        return batch["input"].abs()


class InputJump(Check):
    collectors = (LargestInput,)

    def examine(self, step):
        largest = step.read(LargestInput)
        return largest > 50 and Detection("The inputs have jumped.", value=largest, limit=50)


@pytest.mark.slow
def test_a_users_check_draws_what_its_collector_read_also_before_a_resume(show):
    sizes = [1.0, 2.0, 3.0, 4.0, 500.0]
    state = None
    for part in (sizes[:3], sizes[3:]):
        with watching(net := classifier(), extra_checks=[InputJump], **STORED) as (watcher, optimizer):
            if state:
                watcher.load_state_dict(state)
            for size in part:
                net(torch.full((2, 6), size)).sum().backward()
                optimizer.step()
                watcher.step()
            state = watcher.state_dict()
    page = show("run")
    assert numbers(page, "Evidence: LargestInput").value.tolist() == sizes
    assert "limit: 50" in labels(page, "Evidence: LargestInput")
    assert "resume" in figure(page, "Evidence: LargestInput").inner_text()
    assert page.locator(".explanation").count() == 0


@pytest.mark.slow
def test_bars_are_as_long_as_their_numbers_and_one_that_was_not_measured_is_empty(show):
    evidence = bars("sizes", {"low": -1.0, "unknown": math.nan, "high": 3.0}, levels=(("limit", 1.0),))
    page = show(with_a_chart(Chart(evidence=evidence)))
    track = page.locator(".track").first.bounding_box()

    def place(locator):
        box = locator.bounding_box()
        return [(x - track["x"]) / track["width"] for x in (box["x"], box["x"] + box["width"])]

    assert [place(bar) for bar in page.locator(".bar").all()] == [
        pytest.approx([0, 0.25], abs=0.01),
        pytest.approx([0.25, 1], abs=0.01),
    ]
    assert place(page.locator(".level").first)[0] == pytest.approx(0.5, abs=0.01)
    assert numbers(page, "sizes").value.isna().tolist() == [False, True, False]


PICTURES = {
    "bars": lambda text: grouped_bars(text, [text, "b"], {text: [1, 2], "b": [3, 4]}, levels=((text, 2),)),
    "grid": lambda text: grid(text, text, range(1000, 1100), {f"{text}{row}": range(100) for row in range(100)}),
    "lines": lambda text: lines(text, {text: Readings([1, 2], [1, 2])}, levels=((text, 2),)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PICTURES)
def test_names_and_source_stay_text_and_the_largest_picture_fits_a_phone(show, kind):
    text = MARKUP + "x" * 100
    traced = {"op": text, "line": f"/{text.replace('/', '')}:1", "code": text, "path": (text, "loss")}
    show(with_a_chart(Chart(evidence=PICTURES[kind](text)), rows=tuple(range(500)), **traced))
    (page := show()).set_viewport_size({"width": 360, "height": 700})
    page = show()
    assert page.locator("#verdict img").count() == 0
    assert text in page.inner_text(".carried figcaption")
    assert page.inner_text(".incident pre") == text
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_what_a_message_has_in_backticks_is_shown_as_code_and_stays_text(show):
    code = f'f("a`b", "{MARKUP}")'
    page = show(with_a_chart(Chart(), message=f"`{code}` (m.py:1) has a lone ` in it.", advice="Use `eps`, or `abs`."))
    assert page.locator(".finding > p code").all_inner_texts() == [code, "eps", "abs"]
    assert page.locator(".finding > p").first.inner_text() == f"{code} (m.py:1) has a lone ` in it."


@pytest.mark.parametrize(("scope", "place"), [("batch", ""), ("model", ""), ("head", " in head")])
def test_a_headline_names_a_place_only_if_it_is_a_part_of_the_model(scope, place):
    (run,) = contents_of(make_report(with_a_chart(Chart(), name="mine", scope=scope)).html)["runs"]
    assert run["verdict"]["headline"] == f"mine{place} at step 5"


def test_a_picture_is_bounded_whatever_it_is_given():
    with_a_chart(Chart(evidence=PICTURES["grid"]("x" * 1000)))
    (stored,) = load_scalars("run").attrs["findings"]
    evidence = stored["chart"]["evidence"]
    assert (len(evidence["rows"]), len(evidence["columns"]), len(evidence["title"])) == (24, 48, 160)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "is_drawn"), [(0.5, True), (2.0, False)])
def test_a_limit_that_no_charted_sample_crosses_is_not_drawn(show, limit, is_drawn):
    page = show(with_a_chart(Chart(source="weight", statistic="rms", limit=limit, bad="high")))
    assert (f"limit: {limit:g}" in labels(page, "Evidence: weight rms")) == is_drawn
    assert ("don't show the number that crossed" in page.inner_text("#verdict")) != is_drawn


@pytest.mark.slow
def test_a_finding_unfolds_its_page_of_the_manual_and_names_the_command_for_it(show):
    page = show(with_a_chart(Chart(), name="dead_units"))
    source = (Path(__file__).parents[2] / "docs/findings/dead_units.md").read_text()
    assert not page.locator(".explanation h4").first.is_visible()
    page.get_by_text("What dead_units means").click()
    assert page.locator(".explanation h4").all_inner_texts() == re.findall(r"^## (.*)", source, re.MULTILINE)
    assert "lit-layerstats explain dead_units" in page.inner_text(".explanation")


def test_a_report_has_the_pages_of_its_own_findings_and_no_others():
    writer = write("run", [0])
    writer.add_findings([finding(0, name="dead_units"), finding(0, name="mine"), finding(0, name="future_leak")])
    assert list(contents_of(make_report("run").html)["explanations"]) == ["dead_units"]


def test_a_pages_example_of_a_message_wraps_freely_and_its_code_keeps_its_lines():
    html = render("```text\n[a] One\nmessage.\n[b] Another.\n```\n\n```text\nx = 1\ny = 2\n```\n")
    assert re.findall(r'text">(.*?)\n</code>', html, re.DOTALL) == ["[a] One message.\n[b] Another.", "x = 1\ny = 2"]


def test_a_page_is_rendered_with_no_title_link_picture_or_html_of_its_own():
    html = render("# name\n\n## Part\n\nSee [the *keys*](../keys.md), ![a plot](a.png) and <b>this</b>.\n")
    assert html == "<h4>Part</h4>\n<p>See the <em>keys</em>, a plot and &lt;b&gt;this&lt;/b&gt;.</p>\n"
