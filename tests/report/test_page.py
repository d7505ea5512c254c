"""The page, on histories that are made by hand."""

import json
from pathlib import Path

import numpy as np
import pytest

from lit_layerstats import LayerStatsWarning, make_report
from lit_layerstats.history.format import STATISTICS, About
from lit_layerstats.history.parts import ScalarRows
from lit_layerstats.history.writer import HistoryWriter
from lit_layerstats.layout.types import Scope
from lit_layerstats.report import contents
from lit_layerstats.stats.snapshot import Snapshot
from tests.history.samples import Training, finding, stats, write
from tests.report.reading import figure, labels, numbers, pixels, readout

pytestmark = pytest.mark.slow
HOSTILE = "</script><img src=x onerror=alert(1)><b>"
HEATMAP, BRIGHTEST = "grad rms inside the model", (253, 231, 37, 255)


def write_run(
    path, steps=range(5), *, layers=2, spike=None, nan=None, stack="layer", findings=(), scalar="loss", **about
):
    """`spike` is a step, at which the last layer's rms is 1000 and the first one's 0.001. From `nan` on all are NaN."""
    scopes = (Scope("model", "global", ()), *(Scope(f"{stack}_{i}", "layer", (), stack, i) for i in range(layers)))
    writer, generator = HistoryWriter(path), np.random.default_rng(0)
    writer.describe(About(state="finished", **about))
    for step in steps:
        values = {name: generator.uniform(1, 1.2, layers + 1) for name in STATISTICS if name != "ratio"} | {
            "nonfinite_frac": 0
        }
        if step == spike:
            values["rms"][[1, -1]] = 0.001, 1000
        if nan is not None and step >= nan:
            values = {"rms": np.nan, "nonfinite_frac": 1}
        writer.append(Snapshot(step, dict.fromkeys(["weight", "grad"], stats(scopes, **values))))
    every = np.arange(max(steps) + 1)
    writer.add_scalars([ScalarRows([scalar], every * 0, every, 2.0 + every % 2)])
    writer.add_findings(findings)
    writer.flush()


def steps_of(line, last):
    """The step at each pixel of a plot from step 0 to `last`."""
    margin = max(0.5, last / 200)
    return np.linspace(-margin, last + margin, len(line))


@pytest.mark.parametrize("room", [10_000_000, 100_000])
def test_a_spike_is_at_its_own_step_at_every_width(show, monkeypatch, room):
    monkeypatch.setattr(contents, "_ROOM", room)
    write_run("run", range(1900), spike=1201)
    page = show("run")
    for width in (360, 777, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        line = pixels(show(), HEATMAP, 0.75)
        bright = steps_of(line, 1899)[[colour == BRIGHTEST for colour in line]]
        assert bright.min() - 2000 / len(line) < 1201 < bright.max() + 2000 / len(line)
        assert np.ptp(bright) < 40
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    rows = numbers(page, HEATMAP)
    extremes = rows.loc[[rows.value.idxmin(), rows.value.idxmax()], ["series", "step", "value"]]
    assert extremes.to_numpy().tolist() == [["layer_0", 1201, 0.001], ["layer_1", 1201, 1000]]
    assert ("samples share a column" in figure(page, HEATMAP).inner_text()) == (room == 100_000)


def test_with_steps_a_report_has_every_sample_of_them(show, monkeypatch, command):
    monkeypatch.setattr(contents, "_ROOM", 20_000)
    write_run("run", range(600))
    losses = numbers(show("run"), "loss")
    assert (len(losses) < 100, set(losses.value)) == (True, {2, 3})
    command("report", "run", "--steps", "100:300")
    assert list(numbers(page := show(), HEATMAP).step.unique()) == list(range(100, 301))
    assert "share a column" not in page.inner_text("main")
    assert "such as 1100:1300" in command("report", "run", "--steps", "5", fails=True).stderr
    assert "nothing was stored for steps from 900" in command("report", "run", "--steps", "900:", fails=True).stderr


def test_only_measured_steps_make_claims(show):
    write_run("run", [49, 99, 149, 199], nan=137)
    line = pixels(page := show("run"), HEATMAP, 0.25)
    painted = steps_of(line, 199)[[colour[3] == 255 and max(colour[:3]) - min(colour[:3]) > 30 for colour in line]]
    assert {round(step / 5) * 5 for step in painted} == {50, 100, 150, 200}
    plot = figure(page, HEATMAP).locator(".u-over")
    plot.hover(position={"x": len(line) * 126 / 200, "y": 5})
    assert readout(page, HEATMAP).endswith("layer_0 100% non-finite at step 149")


@pytest.mark.parametrize(
    ("about", "headline"),
    [
        ({"checks": {}}, "? No verdict: checks were off"),
        ({}, "? No findings, but this history doesn't say whether checks were on"),
        ({"checks": {"dead_units": 1}}, "? No verdict: no check has had anything to read"),
        ({"checks": {"eval_mode": 1}, "checks_that_ran": ["eval_mode"]}, "? No findings from 1 check"),
    ],
)
def test_a_run_with_nan_and_no_finding_is_not_called_healthy(show, about, headline):
    write_run("run", range(40), nan=37, **about)
    assert (page := show("run")).inner_text(".headline") == headline
    assert "Some weights are NaN or infinite at step 37." in page.inner_text("#verdict")
    assert "The loss" not in page.inner_text("#verdict")


@pytest.mark.exhaustive
def test_a_heatmap_of_zeros_alone_has_dashes_and_no_shade(show):
    write("run", range(5), rms=0.0)
    page = show("run")
    title = "weight rms inside the model"
    assert "A thin dash is 0" in figure(page, title).inner_text()
    assert not any(opacity and max(colour) - min(colour) > 30 for *colour, opacity in pixels(page, title, 0.15))


@pytest.mark.exhaustive
def test_a_loss_that_explodes_gets_a_log_scale_though_it_was_once_zero(show):
    Training(dirpath="run").steps([2.0, 0.5, 0.0, 0.1, 30.0, 2000.0]).watcher.close()
    assert {"0", "1", "100"} <= set(labels(show("run"), "loss"))


@pytest.mark.exhaustive
def test_a_csv_file_is_named_after_its_chart_in_any_script(show):
    write_run("run", scalar="=größe 损失")
    page = show("run")
    with page.expect_download() as download:
        figure(page, "größe").get_by_role("button", name="CSV").click()
    assert download.value.suggested_filename == "größe-损失.csv"


def test_names_stay_text_in_the_page_and_in_a_spreadsheet(show):
    names = {"stack": "<img src=x onerror=alert(1)>", "scalar": "=1+1", "model": HOSTILE}
    write_run(
        "runs/<b>one", findings=[finding(3, message=HOSTILE, scope=HOSTILE)], hyperparameters={HOSTILE: 1}, **names
    )
    write_run("runs/two")
    page = show("runs")
    assert all(HOSTILE in page.inner_text(section) for section in ("#verdict", "#comparison", "#runs"))
    assert page.locator("img").count() == 0
    assert set(numbers(show("runs/<b>one"), "=1+1").series) == {"'=1+1"}


def test_of_many_runs_it_says_how_many_are_drawn_and_tells_them_apart(show):
    for fold in range(8):
        hyperparameters = {"fold": fold, "lr": 0.1}
        write_run(f"logs/version_{fold + 6}/layerstats/x{fold}", model="Net", hyperparameters=hyperparameters)
    page = show("logs")
    assert "4 of 8 runs are drawn" in page.inner_text("#runs")
    page.get_by_label("version_13 Net, fold=7").check()
    assert list(numbers(page, "loss").series.unique()) == [f"version_{number}" for number in (6, 7, 8, 9, 13)]


@pytest.mark.parametrize(
    "fragment", ["source=x&stat=y&scope=z&finding=9&run=q&mode=ratio&at=a", "from=9e9&to=-5", "from=77&to=77&at=1e99"]
)
def test_a_view_that_fits_no_chart_breaks_nothing(show, fragment):
    write_run("run", findings=[finding(3, source="grad")])
    assert figure(show("run", fragment=fragment), HEATMAP).is_visible()


def test_a_damaged_part_is_named_in_the_page(show):
    write_run("run")
    Path("run/part-0000-000000.parquet").write_bytes(b"PAR1")
    with pytest.warns(LayerStatsWarning, match="part-0000-000000"):
        page = show("run")
    assert "part-0000-000000.parquet" in page.inner_text("#verdict")
    assert len(numbers(page, "loss")) == 5


def test_a_wrong_folder_gets_one_line(command):
    Path("empty").mkdir()
    assert "there is no history in or below" in command("report", "empty", fails=True).stderr


def test_it_shows_inline_in_a_notebook(show):
    write_run("run")
    Path("notebook.html").write_text(make_report("run")._repr_html_())
    frame = show(file="notebook.html").frame_locator("iframe")
    frame.locator("#inside").get_by_text("layer_1").click()
    assert frame.get_by_text("grad rms of layer_1").is_visible()


def test_a_sweeps_folder_gives_the_shot_curve_and_the_drift(show):
    for k, seed in [(1, 0), (1, 1), (5, 0)]:
        (folder := Path(f"outputs/t/novel/run-0/{k}-shot/shuffle_seed-{seed}")).mkdir(parents=True)
        (folder / "results.json").write_text(json.dumps({"loss": k + seed, "drift": {"layer_0": k / 10}}))
    page = show("outputs")
    assert numbers(page, "loss by shots")[["shots", "n", "mean"]].to_numpy().tolist() == [
        ["k=1", 2, 1.5],
        ["k=5", 1, 5],
    ]
    assert list(numbers(page, "t: drift by layer")["mean"]) == [0.1, 0.5]
    assert "5-shot/shuffle_seed-1: missing" in page.inner_text("#verdict")


def test_a_long_run_of_a_deep_model_fits_in_15_megabytes_with_its_spike(show):
    write_run("run", range(10_000), layers=100, spike=7321)
    rows = numbers(show("run"), HEATMAP)
    assert Path("report.html").stat().st_size < 15e6
    assert rows.loc[rows.value.idxmax(), ["series", "step", "value"]].tolist() == ["layer_99", 7321, 1000]


def test_a_finding_outside_the_charted_steps_gets_no_chart(show):
    write_run("run", range(40), nan=37, findings=[finding(37, source="weight")])
    page = show("run", steps=(0, 20))
    assert (page.locator("#verdict figure").count(), "outside" in page.inner_text("#verdict")) == (0, True)
