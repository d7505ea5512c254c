"""Makes the pictures in this folder: screenshots of the reports that the demo and the tutorial write.

Run `python -m docs.images.make` in the repository's root. It needs the `dev` extra and Chromium.
"""

import io
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, sync_playwright

from tests.report.conftest import QUIET
from tests.tutorial import follow_tutorial, run_in

# The window is as wide as a column of the manual, so that the report's text keeps its size there.
WIDTH = 900
# The window holds the whole report, so every chart is drawn without scrolling.
HEIGHT = 3000
PIXELS_PER_POINT = 1.5
MARGIN = 8


@dataclass(frozen=True)
class Picture:
    name: str
    report: str
    last_element: str
    """The picture shows the report from its top to the end of the first element with this selector."""


PICTURES = [
    Picture(name="report.png", report="layerstats-demo/report.html", last_element="#layers figure"),
    Picture(name="tutorial-unshuffled.png", report="runs/first/report.html", last_element="#scalars"),
    Picture(name="tutorial-nonfinite.png", report="runs/second/report.html", last_element="#verdict"),
    Picture(name="tutorial-healthy.png", report="runs/third/report.html", last_element="#layers figure"),
]


def take_screenshot(browser: Browser, report: Path, last_element: str) -> Image.Image:
    window = {"width": WIDTH, "height": HEIGHT}
    with browser.new_context(
        viewport=window, device_scale_factor=PIXELS_PER_POINT, color_scheme="light", offline=True
    ) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(report.as_uri())
        page.locator("#layers canvas").first.wait_for()
        # Charts take their final size in the frame after their first.
        page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        box = page.locator(last_element).first.bounding_box()
        if errors or box is None:
            sys.exit(f"{report} doesn't show {last_element}. Its errors: {errors}")
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + MARGIN}
        return Image.open(io.BytesIO(page.screenshot(clip=clip)))


def save_pictures(folder: Path, chromium: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        for picture in PICTURES:
            screenshot = take_screenshot(browser, folder / picture.report, picture.last_element)
            path = Path(__file__).with_name(picture.name)
            # A palette makes the file a third of the size.
            screenshot.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(path, optimize=True)
            print(f"{path}: {path.stat().st_size // 1000} kB")


def main() -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        sys.exit("The pictures need Chromium on the PATH.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run_in(folder, "lit-layerstats demo --fault gradient_spike")
        follow_tutorial(folder)
        save_pictures(folder, chromium)


if __name__ == "__main__":
    main()
