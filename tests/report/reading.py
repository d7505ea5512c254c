"""Gets numbers out of a page as its reader would."""

import json

import pandas as pd

_PIXELS = """(figure, down) => {
  const [canvas, plot] = ["canvas", ".u-over"].map((selector) => figure.querySelector(selector));
  const y = Math.floor(plot.offsetTop + down * plot.offsetHeight);
  return [...canvas.getContext("2d").getImageData(plot.offsetLeft, y, plot.offsetWidth, 1).data];
}"""
KEEP_LABELS = """{
  const draw = CanvasRenderingContext2D.prototype.fillText;
  CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
    (this.canvas.labels ??= []).push(text);
    draw.call(this, text, ...rest);
  };
}"""


def contents_of(html):
    """What the page's scripts are given, for tests without a browser."""
    return json.loads(html.partition('<script id="contents" type="application/json">')[2].partition("</script>")[0])


def figure(page, title):
    return page.locator("figure").filter(has=page.locator("figcaption").get_by_text(title)).first


def numbers(page, title):
    with page.expect_download() as download:
        figure(page, title).get_by_role("button", name="CSV").click()
    return pd.read_csv(download.value.path(), float_precision="round_trip")


def readout(page, title):
    return " ".join(figure(page, title).locator(".readout").inner_text().split())


def labels(page, title):
    """The page must have been opened after `add_init_script(KEEP_LABELS)`."""
    return figure(page, title).locator("canvas").first.evaluate("(canvas) => canvas.labels")


def pixels(page, title, down):
    """Red, green, blue and opacity along one line of a plot. `down` is a share of its height."""
    flat = figure(page, title).evaluate(_PIXELS, down)
    return [tuple(flat[start : start + 4]) for start in range(0, len(flat), 4)]
