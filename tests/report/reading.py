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


# Clicks each chart's Table and CSV. The file is read where the page hands it to the browser, which saves a download.
_EVERY_TABLE = """async (figures) => {
  const [create, click] = [URL.createObjectURL, HTMLAnchorElement.prototype.click];
  const found = [];
  for (const figure of figures) {
    const press = (name) => [...figure.querySelectorAll("button")].find((own) => own.textContent === name).click();
    let file;
    URL.createObjectURL = (blob) => create((file = blob));
    HTMLAnchorElement.prototype.click = () => {};
    press("CSV");
    press("Table");
    const rows = [...figure.querySelectorAll("tr")].map((row) => [...row.cells].map((cell) => cell.textContent));
    press("Table");
    found.push([figure.querySelector("figcaption span").textContent, rows, await file.text()]);
  }
  [URL.createObjectURL, HTMLAnchorElement.prototype.click] = [create, click];
  return found;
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


def every_table(figures):
    """For each chart: its title, the cells of its table with the header first, and the text of its CSV file."""
    return figures.evaluate_all(_EVERY_TABLE)


def steps_in_view(page):
    return int(page.input_value("#from")), int(page.input_value("#to"))


def place_of(page, title, step, down=0.5):
    """Where on the screen a step is, once the chart has been scrolled to. `down` is a fraction of its height."""
    area = figure(page, title).locator(".u-over")
    area.evaluate("(area) => area.scrollIntoView({block: 'center'})")
    box = area.bounding_box()
    first, last = steps_in_view(page)
    margin = max(0.5, (last - first) / 200)
    across = (step - first + margin) / (last - first + 2 * margin)
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def is_on_screen(page, element):
    box = element.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


def readout(page, title):
    return " ".join(figure(page, title).locator(".readout").inner_text().split())


def labels(page, title):
    """The texts that were painted on a chart, in that order."""
    return figure(page, title).locator("canvas").first.evaluate("(canvas) => canvas.labels")


def pixels(page, title, down):
    """Red, green, blue and opacity along one line of a plot. `down` is a share of its height."""
    flat = figure(page, title).evaluate(_PIXELS, down)
    return [tuple(flat[start : start + 4]) for start in range(0, len(flat), 4)]
