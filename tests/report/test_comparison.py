"""Reports of several runs and of sweeps, driven as a reader would."""

import json
import math
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch

from lit_layerstats import compare_runs, load_history, load_scalars, make_report
from lit_layerstats.history.format import STATISTICS, About
from lit_layerstats.history.parts import ScalarRows
from lit_layerstats.history.writer import HistoryWriter
from lit_layerstats.layout.types import Scope
from lit_layerstats.report import contents
from lit_layerstats.stats.snapshot import Snapshot
from tests.history.samples import finding, stats
from tests.history.test_comparing import CHANGED, run, scale_a_weight, scale_an_output, spoil_an_output
from tests.models import Task, loader, monitor, trainer
from tests.report.reading import contents_of, figure, labels, numbers, pixels, readout

slow = pytest.mark.slow
PHONE = {"width": 360, "height": 700}
SCOPES = (
    Scope("model", "global", ()),
    *(Scope(f"layer_{i}", "layer", (), "layer", i) for i in range(2)),
    *(Scope(f"layer_{i}/mlp/fc{n}", "tensor", (), "layer", i, "mlp") for i in range(2) for n in range(30)),
)


def write(path, steps=3, *, parts_at=math.inf, loss=2.0, findings=(), **about):
    """Noisy gradients, the same in each run. From `parts_at` on, the last tensor's `max` is 1% greater."""
    writer = HistoryWriter(path)
    writer.describe(About(**{"state": "finished"} | about))
    generator = np.random.default_rng(0)
    for step in range(steps):
        values = {name: generator.uniform(1, 2, len(SCOPES)) for name in STATISTICS if name not in ("size", "ratio")}
        values["max"][-1] *= 1.01 if step >= parts_at else 1
        writer.append(Snapshot(step, {"grad": stats(SCOPES, **values | {"nonfinite_frac": 0})}))
    every = np.arange(steps)
    writer.add_scalars([ScalarRows(["loss"], every * 0, every, loss + generator.uniform(0, 1, steps))])
    writer.add_findings(findings)
    writer.flush()
    return path


def write_cell(task, k, seed, **record):
    folder = Path(f"outputs/{task}/novel/run-0/{k}-shot/shuffle_seed-{seed}")
    folder.mkdir(parents=True)
    (folder / "results.json").write_text(json.dumps(record))
    return folder


def stored(folder, first):
    """By step, the run's values of the statistic in which the runs part."""
    rows = load_history(folder, sources=[first.source])
    return rows[rows.scope == first.scope].set_index("step")[first.statistic]


def drawn(page, title, series):
    rows = numbers(page, title)
    return pd.to_numeric(rows[rows.series == series].set_index("step").value, errors="coerce")


def show_it(page):
    page.get_by_role("button", name="Show it").click()


def is_in_view(page, title):
    box = figure(page, title).locator(".plot").bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] / 2 < page.viewport_size["height"]


@slow
def test_show_it_draws_the_nan_that_the_verdict_names_and_back_undoes_it(show):
    first = compare_runs(run("good"), run("bad", spoil_an_output)).first
    page = show("good", "bad")
    page.get_by_role("button", name="Ratio to good").click()
    before = page.url
    assert "nonfinite_frac" not in page.locator("#statistic option").all_inner_texts()
    assert "NaN or infinite" in figure(page, "inside the model").inner_text()

    show_it(page)
    title = f"act nonfinite_frac of {first.scope}"
    assert is_in_view(page, title)
    assert readout(page, title) == f"good {first.a:g} bad {first.b:g} at step {CHANGED}"
    for name in ("good", "bad"):
        shown = drawn(page, title, name)
        assert shown.index.min() < CHANGED < shown.index.max()
        assert list(shown) == list(stored(name, first)[shown.index])
    page.go_back()
    assert page.url == before


@slow
@pytest.mark.parametrize("change", [scale_a_weight, spoil_an_output])
def test_runs_that_part_between_samples_show_their_losses_and_how_to_learn_the_layer(show, change):
    page = show(run("a", every_n_train_steps=4), run("b", change, every_n_train_steps=4))
    assert "every_n_train_steps=1" in page.inner_text("#comparison")
    page.locator("#comparison summary").click()
    assert "layer_" not in page.inner_text("#comparison")

    show_it(page)
    a, b = (load_scalars(name).set_index("step").loss for name in "ab")
    if change is spoil_an_output:
        assert readout(page, "loss").startswith(f"a {a[CHANGED]:.4g} b NaN")
    else:
        ratios = drawn(page, "loss, as a ratio", "b / a")
        assert (ratios[CHANGED - 1], ratios[CHANGED]) == (1, b[CHANGED] / a[CHANGED])
    assert is_in_view(page, "loss")


@slow
@pytest.mark.parametrize("room", [600_000, 30_000], ids=["with tensors", "without tensors"])
def test_thinned_runs_keep_the_step_where_they_part_and_have_no_holes(show, monkeypatch, room):
    monkeypatch.setattr(contents, "_ROOM", room)
    first = compare_runs(write("a", 700), write("b", 700, parts_at=333)).first
    assert (first.step, first.statistic) == (333, "max")
    page = show("a", "b")
    heatmap = "grad rms inside the model of b"
    assert "share a column" in figure(page, heatmap).inner_text()
    is_painted = [opacity == 255 for *_, opacity in pixels(page, heatmap, 0.25)]
    assert all(is_painted[10:-10])

    show_it(page)
    a, b = stored("a", first), stored("b", first)
    ratios = drawn(page, f"of {first.scope} of b / a", first.scope)
    assert ratios.index.min() < first.step
    assert ratios[first.step] == pytest.approx(first.b / first.a)
    assert list(ratios) == pytest.approx(list((b / a)[ratios.index]))

    page.get_by_role("button", name="Overlay").click()
    for name, values in (("a", a), ("b", b)):
        shown = drawn(page, f"grad max of {first.scope}", name)
        assert first.step in shown
        assert list(shown) == pytest.approx(list(values[shown.index]))


@slow
@pytest.mark.exhaustive
def test_a_search_lists_whole_words_in_a_row_before_scattered_ones(show):
    page = show(write("run"))
    for query, first in [("layer 1", "layer_1"), ("fc2 1", "layer_1/mlp/fc2")]:
        page.fill("#search", query)
        assert page.locator("#matches button").first.inner_text() == first


class Tuned(Task):
    def __init__(self, lr):
        super().__init__(lambda parameters: torch.optim.AdamW(parameters, lr))
        self.save_hyperparameters("lr")


@slow
def test_six_runs_of_three_rates_and_two_seeds_have_six_labels_that_name_the_rate_once(show):
    grid = [(lr, seed) for lr in (0.001, 0.1, 3) for seed in (0, 1)]
    for number, (lr, seed) in enumerate(grid):
        task = Tuned(lr)
        L.seed_everything(seed)
        trainer(monitor(history=True, dirpath=f"logs/version_{number}", checks=False)).fit(task, loader())
    page = show("logs")
    shown = [" ".join(text.split()) for text in page.locator("#runs label").all_inner_texts()]
    assert shown == [f"version_{number} Tuned, lr={lr}, seed={seed}" for number, (lr, seed) in enumerate(grid)]
    assert page.locator("#comparison th").all_inner_texts() == ["run", "lr, optim.lr", "seed"]

    page.get_by_label("lr=3, seed=1").check()
    assert set(drawn(page, "lr", "version_5")) == set(load_scalars("logs/version_5").lr)
    assert {"0.01", "1"} <= set(labels(page, "lr")), "the axis is logarithmic"


def test_a_label_has_as_many_settings_as_it_takes_to_tell_the_runs_apart():
    common = [{"a": 1, "b": 2, "c": 3, "d": 4}, {"a": 5, "b": 6, "c": 7, "d": 8}]
    settings = [common[0] | {"seed": 0}, common[0] | {"seed": 1}, common[1] | {"seed": 0}]
    settings.append(common[1] | {"seed": 0, "dropout": 0.5})
    folders = [write(f"run{number}", 1, hyperparameters=each) for number, each in enumerate(settings)]
    shown = [each["description"] for each in contents_of(make_report(*folders).html)["runs"]]
    assert shown == ["a=1, seed=0", "a=1, seed=1", "a=5, seed=0", "a=5, seed=0, dropout=0.5"]


@slow
def test_of_fourteen_runs_the_failed_ones_are_listed_drawn_and_compared_first(show):
    troubles = {9: {"state": "failed"}, 12: {"loss": math.nan}, 13: {"findings": [finding(1, source="grad")]}}
    for number in range(14):
        write(f"logs/version_{number}", **troubles.get(number, {}))
    failed = [f"version_{number}" for number in troubles]
    page = show("logs")
    assert set(failed) <= set(page.locator("#verdict td:first-child").all_inner_texts()[:4])
    assert list(numbers(page, "grad rms of model").series.unique()) == ["version_0", *failed]
    verdicts = page.locator("#comparison b:visible")
    assert [text.split()[3] for text in verdicts.all_inner_texts()] == failed
    page.get_by_text("5 more comparisons").click()
    assert verdicts.count() == 8
    assert page.locator("#runs label:has(.bad)").count() == len(failed)
    assert "8 of the 13 other runs" in page.inner_text("#comparison")


@slow
def test_two_cells_of_a_sweep_are_compared_and_no_other_is_called_missing(show):
    cells = {(k, seed): write_cell("t", k, seed, loss=1.0) for k in (1, 5) for seed in (0, 1)}
    for (k, seed), cell in cells.items():
        run(cell / "logs/version_0", scale_an_output if seed else None, steps=CHANGED + k)
    page = show("outputs")
    assert "give the folders of two cells" in page.inner_text("#comparison")

    page = show(cells[1, 0], cells[5, 1])
    verdict = str(compare_runs(cells[1, 0], cells[5, 1])).splitlines()[0].replace("`", "")
    assert f"1-shot/shuffle_seed-0 (A) against 5-shot/shuffle_seed-1 (B). {verdict}" in page.inner_text("#comparison")
    assert "missing" not in page.inner_text("#verdict")
    show_it(page)
    assert is_in_view(page, "act rms, as a ratio, of layer_1/mlp")


@slow
def test_a_sweep_draws_the_paired_gain_that_summarize_gives_and_a_phone_can_read_it(show, command):
    layers = {f"{stack}_of_the_model_{i}": 0.1 for stack in ("encoder", "decoder") for i in range(2)}
    for k in (1, 5):
        for seed, (tuned, scratch) in enumerate([(0.5, 0.3), (0.7, 0.4), (0.6, 0.5)]):
            write_cell("t", k, seed, accuracy=tuned + k / 50, init="base", drift=layers)
            write_cell("t-scratch", k, seed, accuracy=scratch, init="scratch")
    command("summarize", "outputs", "--csv", "table.csv")
    expected = pd.read_csv("table.csv", float_precision="round_trip").query("task == 't' and metric == 'accuracy'")
    page = show("outputs")
    title = "accuracy minus scratch"
    gains = numbers(page, title)
    assert list(gains["mean"]) == pytest.approx([0.22, 0.3])
    paired = [f"paired_{name}" for name in ("n", "mean", "std", "ci95_low", "ci95_high")]
    assert gains[["pairs", "mean", "std", "from", "to"]].to_numpy().tolist() == expected[paired].to_numpy().tolist()

    page.set_viewport_size(PHONE)
    names = [text for text in labels(page, "drift by layer") if "_" in text]
    assert set() < set(names) <= set(layers)
    plot = figure(page, title).locator(".u-over")
    box = plot.bounding_box()
    plot.dispatch_event("pointerdown", {"pointerType": "touch", "clientX": box["x"] + 0.75 * box["width"]})
    assert readout(page, title).startswith("k=5: t 0.3,")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
