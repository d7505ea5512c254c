"""Each number in a table or CSV is what `load_history` or `load_scalars` gives, and is empty where they have none."""

import csv
import io
import math
import re
from collections import defaultdict
from urllib.parse import urlencode

import pandas as pd
import pytest

from lit_layerstats import load_history, load_scalars
from lit_layerstats.experiment.faults import FAULTS
from lit_layerstats.history.writer import HistoryWriter
from lit_layerstats.report import contents
from lit_layerstats.stats.snapshot import Snapshot
from tests.history.samples import stats
from tests.report import eventful
from tests.report.reading import every_table, figure, labels, numbers, pixels, place_of, readout

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:lit_layerstats. \\[")]
IN_CI = ("no_gradient", "nonfinite")
# The numbers that a finding carries with it are in neither table. test_evidence.py holds those.
CHARTS = "figure:not(.carried figure)"
HEATMAP = "grad rms inside the model"


class Stored:
    """A run as the two functions give it. It checks charts against that, and counts the numbers in them."""

    def __init__(self, folder, *, is_thinned=False):
        self.history = load_history(folder)
        self.checked = 0
        self._is_thinned = is_thinned
        self._rows = defaultdict(dict)
        for row in self.history.to_dict("records"):
            self._rows[row["source"], row["scope"]][row["step"]] = row
        self._scalars = {row["step"]: row for row in load_scalars(folder).to_dict("records")}

    def check(self, figures):
        for title, cells, text in every_table(figures):
            written = list(csv.reader(io.StringIO(text)))
            assert cells == written[:401], title
            rows = [dict(zip(written[0], row, strict=True)) for row in written[1:]]
            steps = defaultdict(set)
            for row in rows:
                steps[self._check_row(title, row)].add(int(row["step"]))
            if "scope" not in written[0] and not self._is_thinned:
                for (source, scope, name), shown in steps.items():
                    stored = self._stored(source, scope)
                    assert {step for step, row in stored.items() if pd.notna(row[name])} <= shown, title

    def _stored(self, source, scope):
        return self._rows[source, scope] if source else self._scalars

    def _check_row(self, title, row):
        """Returns the source, the scope and the column that the row is of. A scalar has only the column."""
        if "scope" in row:
            source, name = row["series"].split()
            scope = row["scope"]
        elif match := re.match(r"(?:Evidence: )?(\w+) (\w+)", title):
            source, name = match.groups()
            scope = row["series"]
        else:
            source, scope, name = None, None, row["series"]
        stored = self._stored(source, scope).get(int(row["step"]), {})
        assert (row.get("note") in ("no gradient", "no update")) == (not stored), (title, row)
        for cell, column in (("value", name), ("nonfinite_frac", "nonfinite_frac")):
            expected = stored.get(column, math.nan)
            if cell not in row or (self._is_thinned and not row[cell]):
                continue
            if pd.isna(expected):
                assert row[cell] in (("", "NaN") if stored else ("",)), (title, row)
            else:
                assert float(row[cell]) == pytest.approx(expected, rel=2e-7 * self._is_thinned, abs=0), (title, row)
                self.checked += 1
        return source, scope, name


def check_every_chart(page, stored, most_statistics=None):
    """Those that the page opens on, each scalar, and of each source the model's statistics, a layer and a tensor."""
    for chip in page.locator("#loss [aria-pressed=false], #scalars [aria-pressed=false]").all_inner_texts():
        page.get_by_role("button", name=chip, exact=True).click()
    stored.check(page.locator(CHARTS))
    for source in page.locator("#source option").all_inner_texts():
        page.select_option("#source", source)
        scopes = list(stored.history.query("source == @source").scope.unique())
        statistics = page.locator("#statistic option").all_inner_texts()
        views = [{"stat": statistic} for statistic in statistics[:most_statistics]]
        views += [{"scope": scope} for scope in ("layer_2", scopes[-1])]
        for view in views:
            go_to(page, source=source, **view)
            stored.check(page.locator("#layers figure"))


def go_to(page, **view):
    page.evaluate(
        """(view) => new Promise((done) => {
          addEventListener("hashchange", () => done(), {once: true});
          if (location.hash === view) done();
          location.hash = view;
        })""",
        f"#{urlencode(view)}",
    )


@pytest.mark.parametrize(
    ("fault", "most_statistics"),
    [
        *((fault, 1) for fault in IN_CI),
        *(pytest.param(fault, None, marks=pytest.mark.exhaustive) for fault in (None, *FAULTS)),
    ],
)
def test_every_chart_of_a_demo_has_the_numbers_of_its_history_and_no_others(demo, show, fault, most_statistics):
    folder = demo(fault)
    stored = Stored(folder)
    check_every_chart(show(file=folder / "report.html"), stored, most_statistics)
    assert stored.checked > 1000


@pytest.mark.parametrize("is_thinned", [False, True])
def test_so_has_every_chart_of_a_run_with_nan_and_missing_samples(show, monkeypatch, is_thinned):
    if is_thinned:
        monkeypatch.setattr(contents, "_ROOM", 10_000)
    page = show(eventful.write_eventful("run"))
    assert ("share a column" in figure(page, HEATMAP).inner_text()) == is_thinned
    stored = Stored("run", is_thinned=is_thinned)
    check_every_chart(page, stored, most_statistics=2)
    assert stored.checked > 1000


def test_a_sample_that_is_partly_nan_has_its_number_and_that_fraction_everywhere(show):
    step = eventful.PARTLY_NAN
    page = show(eventful.write_eventful("run"), fragment=f"source=grad&scope=layer_2&at={step}")
    for title in ("grad rms of layer_2", "grad rms beside layer_2", f"grad rms at step {step}"):
        rows = numbers(page, title).query("nonfinite_frac > 0")
        assert rows[["step", "value", "nonfinite_frac"]].to_numpy().tolist() == [[step, eventful.TINY * 21, 0.64]]
    page.mouse.move(*place_of(page, "grad rms beside layer_2", step, down=0.9))
    for title in ("grad rms of layer_2", "grad rms beside layer_2", f"grad rms at step {step}"):
        assert "1.133e-7 (64% non-finite)" in readout(page, title)


def test_a_loss_is_nan_or_infinite_as_it_was_stored(show):
    losses = numbers(show(eventful.write_eventful("run")), "loss").query("series == 'loss'").set_index("step").value
    assert math.isnan(losses[eventful.NAN_LOSS])
    assert losses[eventful.INFINITE_LOSS] == math.inf


def test_a_layer_without_a_gradient_has_a_row_that_says_so(show):
    page = show(eventful.write_eventful("run"))
    assert labels(page, HEATMAP).count("no gradient") == 2
    absent = numbers(page, HEATMAP).query("note == 'no gradient'")
    assert absent.groupby("series").step.min().to_dict() == {"embedding": 0, "layer_0": eventful.CUT}
    assert absent.value.isna().all()
    page.mouse.move(*place_of(page, HEATMAP, 45, down=0.4))
    assert readout(page, HEATMAP).endswith("layer_0 no gradient at step 45")


def test_on_a_log_scale_negative_values_are_not_zeros(show):
    page = show(eventful.write_eventful("run"), fragment="source=weight&stat=mean")
    page.get_by_role("button", name="Log scale").click()
    title = "weight mean inside the model"
    assert "Pink cells are negative" in figure(page, title).inner_text()
    # Off the middle of a row, where the dash of a zero isn't.
    negative, zero = (pixels(page, title, down) for down in (0.55, 0.8))
    assert set(negative[5:-5]) == {(245, 140, 210, 255)}
    assert (245, 140, 210, 255) not in zero
    page.locator("#inside").get_by_text("layer_1").click()
    assert "< 0" in labels(page, "weight mean of layer_1")
    assert "0" not in labels(page, "weight mean of layer_1")[-3:]
    assert "layer_1 -0.25" in readout(page, "weight mean of layer_1")
    assert {"0", "< 0"} <= set(labels(page, "weight mean at step"))


def test_a_tensor_that_the_page_has_no_room_for_is_not_said_to_lack_a_gradient(show, monkeypatch):
    monkeypatch.setattr(contents, "_ROOM", 1000)
    # The page keeps the weights of the one tensor in which the runs part.
    for name, rms in (("a", 1.0), ("b", 2.0)):
        writer = HistoryWriter(name)
        for step in range(20):
            weights = stats(rms=[1, 1, 1, 1, rms])
            writer.append(Snapshot(step, {"weight": weights, "grad": stats(rms=1.0)}))
        writer.flush()
    page = show("a", "b", fragment="source=weight&scope=layer_1/mlp/fc")
    assert "single tensors are left out" in page.inner_text("#verdict")
    assert figure(page, "weight rms of layer_1/mlp/fc").is_visible()
    page.select_option("#source", "grad")
    assert "no gradient" not in page.inner_text("#layers")
