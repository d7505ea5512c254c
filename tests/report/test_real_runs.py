"""The page, driven as a reader would, on runs that were trained."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from lit_layerstats import load_history, load_scalars, watch
from lit_layerstats.checks.table import CHECKS
from tests.experiment.cells import DIGITS, NOVEL
from tests.history.test_comparing import CHANGED, run, scale_a_gradient
from tests.models import Net, adamw, loader, loss_of
from tests.release import runs as released
from tests.report.reading import figure, labels, numbers, readout

pytestmark = pytest.mark.filterwarnings("ignore:lit_layerstats. \\[")
RELEASE = Path(released.__file__).with_name("d6235d3")


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return run(str(tmp_path_factory.mktemp("good")), steps=30, checks=True, histograms=True)


def stored(folder, source, scope, statistic):
    rows = load_history(folder, sources=[source]).query(f"scope == '{scope}'")
    return dict(zip(rows.step, rows[statistic], strict=True))


def drawn(page, title, series):
    rows = numbers(page, title).query(f"series == '{series}'")
    return dict(zip(rows.step, pd.to_numeric(rows.value, errors="coerce"), strict=True))


@pytest.mark.slow
def test_a_healthy_run_opens_on_its_verdict_and_leads_down_to_a_tensors_exact_numbers(show, healthy):
    page = show(healthy)
    assert page.inner_text(".headline").startswith("✓ No findings from")
    assert list(drawn(page, "loss", "loss").values()) == list(load_scalars(healthy).loss)
    assert "global_global is all hidden layers together" in figure(page, "grad rms of the model").inner_text()
    page.select_option("#source", "update")
    assert "minus the weights before" in page.inner_text("#layers")
    for name in ("layer_1", "mlp", "mlp.up"):
        page.locator("#inside").get_by_text(name, exact=True).click()
    scope, title = "layer_1/mlp/mlp.up", "update ratio of layer_1/mlp/mlp.up"
    assert drawn(page, title, scope) == stored(healthy, "update", scope, "ratio")
    page.reload()
    figure(page, title).get_by_role("button", name="Table").click()
    assert float(figure(page, title).locator("td").nth(2).inner_text()) == stored(healthy, "update", scope, "ratio")[0]
    page.go_back()
    assert figure(page, "update ratio inside layer_1/mlp").is_visible()


@pytest.mark.slow
def test_all_charts_share_the_cursor_and_the_zoom(show, healthy):
    page = show(healthy)
    (plot := figure(page, "loss").locator(".u-over")).hover()
    box, y = plot.bounding_box(), plot.bounding_box()["y"] + 20
    page.mouse.move(box["x"] + box["width"] * 10.5 / 30, y)
    assert all(readout(page, title).endswith("at step 10") for title in ("lr", "grad rms inside", "grad rms of"))
    page.mouse.down(), page.mouse.move(box["x"] + box["width"] * 20 / 30, y), page.mouse.up()
    assert "to=20" in page.url
    assert max(drawn(page, "grad rms inside", "layer_0")) == 20


@pytest.mark.slow
def test_it_works_without_a_mouse(show, healthy):
    page = show(healthy)
    page.focus("#search"), page.keyboard.type("layers.2 down.weight"), page.keyboard.press("Enter")
    assert page.locator("#trail").get_by_text("layers.2.mlp.down.weight").is_visible()
    page.keyboard.press("Tab")
    figure(page, "grad rms beside").locator(".plot").focus()
    for key in ("ArrowDown", "Home", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    value = stored(healthy, "grad", "layer_1/mlp/mlp.down", "rms")[2]
    *_, scope, shown, _, _, step = readout(page, "grad rms beside").split()
    assert (scope, float(shown), step) == ("layer_1/mlp/mlp.down", pytest.approx(value, rel=1e-3), "2")
    page.keyboard.press("Enter")
    assert figure(page, "grad rms of layer_1/mlp/mlp.down").is_visible()
    page.keyboard.press("+")
    assert page.input_value("#to") == "16"


@pytest.mark.slow
def test_every_source_and_statistic_draws_on_a_narrow_dark_screen(show, healthy):
    page = show(healthy)
    page.set_viewport_size({"width": 360, "height": 700}), page.emulate_media(color_scheme="dark")
    show()
    for source in page.locator("#source option").all_inner_texts():
        page.select_option("#source", source)
        for statistic in page.locator("#statistic option").all_inner_texts() if source == "update" else ["rms"]:
            page.select_option("#statistic", statistic)
            assert figure(page, f"{source} {statistic} inside the model").is_visible()
            assert all(page.locator("#meanings").all_inner_texts())
            assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 26)"


def test_a_histogram_counts_every_element_where_it_lies(show, healthy):
    bins = numbers(show(healthy, fragment="source=weight&scope=layer_0"), "histogram of weight in layer_0")
    assert bins.groupby("step")["count"].sum().to_dict() == stored(healthy, "weight", "layer_0", "size")
    top = bins.query("step == 29").iloc[-1]
    assert top["from"] < stored(healthy, "weight", "layer_0", "max")[29] <= top["to"]


@pytest.mark.slow
def test_two_runs_overlay_or_show_as_a_ratio_with_where_they_part(show, healthy):
    shutil.copytree(healthy, "runs/good")
    page = show("runs/good", run("runs/changed", scale_a_gradient))
    assert f"The runs part at step {CHANGED}, in grad of layer_1/mlp/mlp.up" in page.inner_text("#comparison")
    assert set(numbers(page, "grad rms of model").series) == {"good", "changed"}
    page.get_by_role("button", name="Show it").click()
    ratios = drawn(page, "of layer_1/mlp/mlp.up of changed / good", "layer_1/mlp/mlp.up")
    assert [ratios[CHANGED - 1], ratios[CHANGED]] == pytest.approx([1, 1.1])
    assert drawn(page, "loss, as a ratio", "changed / good")[CHANGED] == 1


@pytest.mark.slow
def test_a_run_that_is_still_going_says_so(show):
    optimizer = adamw((net := Net()).parameters())
    with watch(net, optimizer, dirpath="run", verbose=False) as watcher:
        for batch in loader():
            (loss := loss_of(net, batch)).backward()
            optimizer.step(), optimizer.zero_grad(), watcher.step(loss)
        watcher.state_dict()
        page = show("run")
    assert "No findings so far" in page.inner_text("#verdict")
    assert list(drawn(page, "loss", "loss")) == [0, 1, 2, 3]


@pytest.mark.slow
def test_the_releases_run_is_reported_as_it_was_and_once_it_has_been_resumed(show):
    shutil.copy(RELEASE / "twelve.ckpt", "."), shutil.copytree(RELEASE / "history", "history")
    for has_losses in (False, True):
        page = show("history")
        chips = page.locator(".finding .chips button")
        own = [text.split()[0] for text in chips.all_inner_texts() if "abandoned" not in text]
        assert own == ["not_in_optimizer", "dead_units", "gradient_spike", "nonfinite"]
        assert chips.last.inner_text() == "gradient_spike in layer_1, step 13, of the abandoned history@0"
        for chip in chips.all():
            chip.click()
            assert len(numbers(page, "Evidence")) > 10
        assert page.locator("#loss figure").count() == has_losses
        has_losses or released.from_the_checkpoint()


# The chart of each finding, and whether its number has passed the limit upwards. None is for no number at all.
EVIDENCE = {
    "nonfinite": ("weight nonfinite_frac", True),
    "bad_initialization": ("loss", True),
    "not_in_optimizer": ("update ratio", None),
    "no_gradient": ("grad rms", None),
    "not_training": ("update ratio", False),
    "weights_shrinking": ("weight rms", False),
    "vanishing_gradient": ("grad rms", False),
    "saturation": ("saturation saturated_frac", True),
    "attention_collapse": ("attn logit_max", True),
    "activation_growth": ("act rms", True),
    "gradient_spike": ("grad norm_l2", True),
    "update_too_large": ("update ratio", True),
    "router_collapse": ("routing load_max", True),
    "dead_units": ("units dead_frac", True),
    "updates_lost": ("update zero_frac", True),
    "representation_collapse": ("spread similarity", True),
    "loss_diverged": ("loss", True),
    "loss_spike": ("loss", True),
}
STRUCTURAL = {"eval_mode", "stale_gradients", "unregistered_parameters", "untied_weights"}
ON_ONE_PROCESS = [name for name in CHECKS if name not in ("replicas_diverged", "same_data_on_ranks")]
# The others are planted in the whole model, or in one of its ends.
IN_A_LAYER = {"nonfinite", "not_in_optimizer", "no_gradient", "vanishing_gradient", "gradient_spike", "dead_units"}
IN_A_LAYER |= {"activation_growth", "saturation", "attention_collapse", "router_collapse"}
# Between them, these have every kind of chart.
IN_CI = {"nonfinite", "bad_initialization", "no_gradient", "not_training", "saturation", "attention_collapse"}
IN_CI |= {"activation_growth", "gradient_spike", "dead_units", "loss_spike", "double_softmax", "bad_targets"}
IN_CI |= {"bad_inputs", "unshuffled_data", "repeated_data", "not_learning", "validation_mismatch", "resume_mismatch"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.exhaustive) for name in ON_ONE_PROCESS]
)
def test_each_fault_of_the_demo_is_the_one_finding_and_opens_on_its_evidence(demo, show, name):
    folder = demo(name)
    (found,) = map(json.loads, next(folder.rglob("findings.jsonl")).read_text().splitlines())
    assert (found["name"], found["scope"]) == (name, "layer_2" if name in IN_A_LAYER else found["scope"])
    page = show(file=folder / "report.html")
    place = "" if found["scope"] in ("model", "batch") else f" in {found['scope']}"
    assert page.inner_text(".headline") == f"✕ {name}{place} at step {found['step']}"
    assert ("no number crosses a limit" in page.inner_text("#verdict")) == (name in STRUCTURAL)
    if name not in EVIDENCE:
        assert found["message"].replace("`", "") in page.inner_text("#verdict")
        assert page.locator("#verdict figure").count() > 0
        return
    title, is_over = f"Evidence: {EVIDENCE[name][0]}", EVIDENCE[name][1]
    step = 39 if name == "nonfinite" else found["step"]  # That NaN is born between two samples.
    at_its_step = numbers(page, title).query(f"step == {step}")
    series, value = at_its_step.iloc[0][["series", "value"]]
    assert series.startswith(found["scope"]) or series == "loss"
    if is_over is None:
        # The update of a parameter that no optimizer has is measured, as 0. A gradient of None is not.
        assert pd.isna(value) if name == "no_gradient" else value == 0
        assert at_its_step.value.max() > 0
    else:
        limit = next(float(text.split()[-1]) for text in labels(page, title) if text.startswith(("limit", "its best")))
        assert value > limit if is_over else value < limit


@pytest.mark.slow
def test_a_real_sweep_shows_its_scores_and_its_cells_runs(train, show):
    train(DIGITS)
    train("-m", NOVEL, "k_shot=1,2 shuffle_seed=0,1")
    losses = [json.loads(path.read_text())["loss"] for path in Path("outputs").glob("**/2-shot/*/results.json")]
    page = show("outputs", "checkpoints")
    assert numbers(page, "loss by shots").query("shots == 'k=2'")["mean"].item() == pytest.approx(sum(losses) / 2)
    assert "4 of 5 runs are drawn" in page.inner_text("#runs")
