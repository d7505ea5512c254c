"""Sequences of actions as people do them, with a mouse, a keyboard and fingers."""

import math
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lit_layerstats import make_report
from lit_layerstats.checks import Chart
from tests.history.samples import finding
from tests.report import eventful
from tests.report.eventful import CUT, LAST, TENSORS, write_eventful
from tests.report.reading import figure, is_on_screen, labels, numbers, pixels, place_of, readout, steps_in_view

pytestmark = pytest.mark.slow
HEATMAP = "grad rms inside the model"
NO_GRADIENT = finding(
    33,
    name="no_gradient",
    scope="layer_0",
    source="grad",
    chart=Chart(source="grad", statistic="rms", absent="no gradient"),
)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eventful")
    make_report(write_eventful(folder / "run")).save(folder / "report.html")
    return folder / "report.html"


def press(page, name, inside=None):
    (inside or page).get_by_role("button", name=name, exact=True).first.click()


def drag(page, title, first, last):
    end = place_of(page, title, last)
    page.mouse.move(*place_of(page, title, first))
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def type_step(page, field, step):
    page.click(field, click_count=3)
    page.keyboard.type(str(step))


def swipe(page, *fingers):
    """Each finger is where it comes down and where it lifts."""
    screen = page.context.new_cdp_session(page)
    for kind, done in [("touchStart", 0), *(("touchMove", n / 4) for n in range(1, 5))]:
        points = [
            {"id": n, "x": start[0] + done * (end[0] - start[0]), "y": start[1] + done * (end[1] - start[1])}
            for n, (start, end) in enumerate(fingers)
        ]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


@pytest.mark.parametrize("title", ["loss", HEATMAP])
def test_after_a_drag_and_a_reset_every_click_does_its_own_job(show, report, title):
    page = show(file=report)
    drag(page, title, 10.5, 19.5)
    assert steps_in_view(page) == (10, 20)
    press(page, "Reset")
    page.click("h1")
    press(page, "layer_1")
    page.mouse.click(*place_of(page, "loss", 45))
    assert figure(page, "grad rms of layer_1").is_visible()
    assert (steps_in_view(page), page.input_value("#at")) == ((0, LAST), "45")


def test_a_drag_may_go_leftwards_and_end_outside_the_chart_and_back_undoes_it(show, report):
    page = show(file=report)
    drag(page, "loss", 19.5, -8)
    assert steps_in_view(page) == (0, 20)
    page.go_back()
    expect(page.locator("#to")).to_have_value(str(LAST))


def test_a_typed_step_and_the_click_that_follows_both_take_effect(show, report):
    page = show(file=report)
    type_step(page, "#from", 10)
    press(page, "Table", figure(page, "loss"))
    expect(figure(page, "loss").locator("td").nth(1)).to_have_text("10")
    type_step(page, "#to", 20)
    assert list(numbers(page, HEATMAP).step.unique()) == list(range(10, 21))
    type_step(page, "#at", 15)
    press(page, "layer_2")
    assert readout(page, "grad rms of layer_2").endswith("at step 15")
    type_step(page, "#from", 12)
    page.mouse.click(*place_of(page, "loss", 12))
    assert (page.input_value("#from"), page.input_value("#at")) == ("12", "10")
    type_step(page, "#to", 30)
    page.click("#search")
    page.keyboard.type("entropy")
    expect(page.locator("#matches")).to_have_text("attn entropy")
    assert (numbers(page, "loss").step.max(), page.input_value("#search")) == (30, "entropy")


def test_what_is_open_stays_open_when_the_steps_or_the_theme_change(show, report):
    page = show(file=report)
    press(page, "Table", figure(page, "loss"))
    press(page, "Table", figure(page, "grad rms at step"))
    page.get_by_text("marks on the step axis").click()
    type_step(page, "#at", 7)
    page.keyboard.press("Enter")
    drag(page, "loss", 4.5, 9.5)
    press(page, "Use the dark theme")
    assert figure(page, "loss").locator("td").nth(1).inner_text() == "4"
    assert figure(page, "grad rms at step 7").locator("td").nth(2).inner_text() == "7"
    assert page.get_by_role("button", name="resumed at step").is_visible()


def test_a_click_far_down_the_page_leaves_it_where_it_is(show, report):
    page = show(file=report, fragment="scope=layer_1")
    place = place_of(page, "eval_accuracy", 29)
    scrolled = page.evaluate("scrollY")
    page.mouse.click(*place)
    assert (page.input_value("#at"), page.evaluate("scrollY")) == ("29", scrolled)


def test_zoom_to_it_narrows_the_steps_around_the_finding_from_wherever_they_are(show):
    page = show(write_eventful("run", [NO_GRADIENT]))
    widths = [LAST]
    for _ in range(2):
        press(page, "Zoom to it")
        first, last = steps_in_view(page)
        assert first < NO_GRADIENT.step < last
        assert last - first < widths[-1] / 2
        widths.append(last - first)
    type_step(page, "#from", 50)
    type_step(page, "#to", 55)
    press(page, "Zoom to it")
    first, last = steps_in_view(page)
    assert first < NO_GRADIENT.step < last


def test_open_it_in_the_layers_shows_the_findings_own_run_and_step_with_the_rows_that_lack_a_gradient(show):
    page = show(write_eventful("runs/good"), write_eventful("runs/cut", [NO_GRADIENT]), fragment="to=10&mode=ratio")
    press(page, "Open it in the layers")
    titles = page.locator("#layers figcaption > span:first-child").all_inner_texts()
    assert titles == ["grad rms of layer_0 of cut", "grad rms beside layer_0 of cut", "grad rms at step 33"]
    assert labels(page, "grad rms beside").count("no gradient") == 2
    assert is_on_screen(page, figure(page, "grad rms of layer_0"))


def test_a_ratio_says_which_layers_lack_a_gradient_in_a_run_and_at_which_steps(show, monkeypatch):
    write_eventful("runs/cut")
    monkeypatch.setattr(eventful, "CUT", LAST + 1)
    page = show(write_eventful("runs/good"), "runs/cut", fragment="mode=ratio&source=grad")
    rows = numbers(page, "inside the model of cut / good").set_index(["series", "step"])
    lacking = rows[rows.note == "no gradient in one run or both"]
    assert lacking.value.isna().all()
    assert list(lacking.index.unique("series")) == ["embedding", "layer_0"]
    assert list(lacking.loc["layer_0"].index) == list(range(CUT, LAST + 1))
    assert set(rows.loc["layer_0"].value[:CUT]) == {1}


def test_the_first_look_has_the_loss_with_validation_above_the_first_heatmap_and_no_repeats(show, report):
    page = show(file=report)
    figure(page, "loss").evaluate("(figure) => figure.scrollIntoView()")
    assert is_on_screen(page, figure(page, "loss"))
    assert is_on_screen(page, figure(page, HEATMAP))
    assert set(numbers(page, "loss").series) == {"loss", "eval_loss"}
    assert page.locator("#scalars [aria-pressed=true]").all_inner_texts() == ["lr", "eval_accuracy"]
    press(page, "eval_loss")
    press(page, "logged_loss")
    assert set(numbers(page, "loss").series) == {"loss", "logged_loss"}


def test_a_link_to_a_tensor_opens_on_it_and_so_does_the_file_that_is_saved_with_the_view(show, report):
    tensor = TENSORS[1].name
    title = f"update rms of {tensor}"
    page = show(file=report, fragment=f"source=update&scope={tensor}")
    assert is_on_screen(page, figure(page, title))
    type_step(page, "#from", 17)
    with page.expect_download() as download:
        press(page, "Save this view")
    download.value.save_as("sent.html")
    page = show(file="sent.html")
    assert is_on_screen(page, figure(page, title))
    assert list(numbers(page, title).step.unique()) == list(range(17, LAST + 1))
    assert Path("sent.html").stat().st_size == pytest.approx(report.stat().st_size, abs=500)
    press(page, "Whole model")
    page.reload()
    assert figure(page, "update rms inside the model").is_visible()


@pytest.mark.parametrize(
    ("query", "title"),
    [("entropy", "attn entropy inside the model"), ("Layer_2 update mean", "update mean of layer_2")],
)
def test_the_search_finds_a_statistic(show, report, query, title):
    page = show(file=report, fragment=f"scope={TENSORS[0].name}")
    page.fill("#search", "kurtosis")
    assert "The drawn runs have no kurtosis" in page.inner_text("#matches")
    page.fill("#search", query)
    page.keyboard.press("Enter")
    assert figure(page, title).is_visible()


@pytest.mark.exhaustive
def test_one_search_after_another_always_ends_on_a_chart_of_what_was_typed(show, report):
    page = show(file=report)
    for query, title in [
        ("entropy", "attn entropy inside the model"),
        ("k_proj lora_b", f"grad rms of {TENSORS[3].name}"),
        ("layer 1", "grad rms inside layer_1"),
        ("runtime", "eval_runtime"),
    ]:
        page.fill("#search", query)
        page.keyboard.press("Enter")
        assert figure(page, title).is_visible()


@pytest.mark.exhaustive
def test_zooming_by_keys_stays_on_the_step_under_the_cursor(show, report):
    page = show(file=report)
    figure(page, "loss").locator(".plot").focus()
    for key in ("End", "ArrowLeft", "+", "+", "+"):
        page.keyboard.press(key)
    first, last = steps_in_view(page)
    assert first < LAST - 1 <= last < first + 12
    for key in ("0", "ArrowLeft"):
        page.keyboard.press(key)
    assert readout(page, "loss").endswith(f"at step {LAST - 2}")


def cosine(step):
    return 0.5 * min(1, step / 6) * (1 + math.cos(math.pi * step / LAST))


@pytest.mark.parametrize(
    ("rates", "is_log"),
    [
        ([lambda step: 0.001, lambda step: 3.0], True),
        ([lambda step: 0.001 * cosine(step), lambda step: 3 * cosine(step)], True),
        ([lambda step: 0.001 if step < 5 else 3.0], True),
        ([lambda step: 3 * cosine(step)], False),
    ],
)
def test_learning_rates_that_lie_far_apart_get_a_log_scale_and_one_schedule_does_not(show, rates, is_log):
    page = show(*(write_eventful(f"runs/{n}", rate=rate) for n, rate in enumerate(rates)))
    ticks = [float(label) for label in labels(page, "lr")]
    assert any(0 < tick <= 0.01 for tick in ticks) == is_log


def test_skips_resumes_and_abandoned_steps_are_marked_on_every_chart_and_read_by_keys(show, report):
    page = show(file=report)
    for title in ("loss", HEATMAP, "grad rms of the model", "lr"):
        assert figure(page, title).locator(".legend").inner_text().split("\n") == ["skipped", "resumed", "abandoned"]
        height = figure(page, title).locator(".u-over").bounding_box()["height"]
        line = pixels(page, title, 1 + 8 / height)
        painted = {round((x + 0.5) / len(line) * (LAST + 1) - 0.5) for x, colour in enumerate(line) if colour[3]}
        assert painted == {eventful.SKIPPED_STEP, *range(eventful.RESUMED, eventful.LAST_ABANDONED + 1)}
    figure(page, HEATMAP).locator(".plot").focus()
    said = figure(page, HEATMAP).get_by_role("status")
    page.keyboard.press("n")
    assert said.text_content() == "step 12 was skipped, as skip_on asks"
    page.keyboard.press("n")
    assert said.text_content() == "resumed at step 25; steps 25 to 26 were abandoned in attempt 0"
    drag(page, "loss", 40.5, 49.5)
    assert page.locator(".legend").count() == 0
    page.get_by_text("3 marks on the step axis").press("Enter")
    page.get_by_role("button", name="step 12 was skipped").press("Enter")
    assert (steps_in_view(page), page.input_value("#at")) == ((0, LAST), "12")


def test_on_a_phone_a_tap_reads_a_value_and_a_second_one_opens_the_row(phone, report):
    page = phone(file=report)
    page.touchscreen.tap(*place_of(page, "loss", 10))
    expect(figure(page, "loss").locator(".readout")).to_contain_text("loss 2.9")
    place = place_of(page, HEATMAP, 44, down=0.6)
    page.touchscreen.tap(*place)
    expect(figure(page, HEATMAP).locator(".readout")).to_contain_text("layer_1 2.427e-7 at step 44")
    page.touchscreen.tap(*place_of(page, HEATMAP, 44, down=0.6))
    expect(figure(page, "grad rms of layer_1")).to_be_visible()
    assert page.input_value("#at") == "44"


def test_on_a_phone_a_swipe_zooms_in_a_pinch_zooms_in_or_out_and_an_upward_swipe_scrolls(phone, report):
    page = phone(file=report)

    def at(step):
        return place_of(page, "loss", step)

    swipe(page, (at(10.5), at(39.5)))
    assert steps_in_view(page) == (10, 40)
    swipe(page, (at(22), at(15)), (at(28), at(35)))
    assert steps_in_view(page) == (20, 30)
    swipe(page, (at(21), at(24)), (at(29), at(26)))
    assert steps_in_view(page) == pytest.approx((3, 47), abs=1)
    zoomed = steps_in_view(page)
    x, y = at(25)
    scrolled = page.evaluate("scrollY")
    swipe(page, ((x, y), (x + 5, y - 200)))
    page.wait_for_function("(before) => scrollY > before", arg=scrolled)
    assert steps_in_view(page) == zoomed


def test_on_a_phone_no_number_and_no_label_is_cut(phone, report):
    page = phone(file=report, fragment="source=grad&scope=layer_1")
    title = "grad rms inside layer_1"
    painted = "".join(labels(page, title))
    assert all(f"{name}_proj.lora_{side}.default" in painted for name in "qk" for side in "AB")
    room = figure(page, title).locator(".u-over").evaluate("(area) => area.offsetLeft")
    widest = "(canvas) => Math.max(...canvas.labels.map((text) => canvas.getContext('2d').measureText(text).width))"
    assert figure(page, title).locator("canvas").first.evaluate(widest) < room
    figure(page, title).get_by_role("button", name="Table").tap()
    cell = figure(page, title).locator("td").nth(2)
    assert float(cell.inner_text()) == pytest.approx(eventful.TINY, abs=0, rel=1e-7)
    box = cell.bounding_box()
    assert 0 < box["x"] < box["x"] + box["width"] < 360
    assert figure(page, title).locator(".scroll").evaluate("(table) => table.scrollWidth <= table.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
