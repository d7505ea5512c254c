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
    width: int = 900
    """The window's. The default is about that of the manual's text, so that the report's text keeps its size there."""


PICTURES = [
    # A wider window makes this one short enough for a screen of the README.
    Picture(name="report.png", report="layerstats-demo/report.html", last_element="#layer-charts figure", width=1200),
    Picture(name="tutorial-unshuffled.png", report="runs/first/report.html", last_element="#verdict"),
    Picture(name="tutorial-nonfinite.png", report="runs/second/report.html", last_element="#verdict .incident"),
    Picture(name="tutorial-healthy.png", report="runs/third/report.html", last_element="#layer-charts figure"),
]


def take_screenshot(browser: Browser, folder: Path, picture: Picture) -> Image.Image:
    window = {"width": picture.width, "height": HEIGHT}
    with browser.new_context(
        viewport=window, device_scale_factor=PIXELS_PER_POINT, color_scheme="light", offline=True
    ) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((folder / picture.report).as_uri())
        page.locator("#layers canvas").first.wait_for()
        # Charts take their final size in the frame after their first.
        page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        box = page.locator(picture.last_element).first.bounding_box()
        if errors or box is None:
            sys.exit(f"{picture.report} doesn't show {picture.last_element}. Its errors: {errors}")
        clip = {"x": 0, "y": 0, "width": picture.width, "height": box["y"] + box["height"] + MARGIN}
        return Image.open(io.BytesIO(page.screenshot(clip=clip)))


def save_pictures(folder: Path, chromium: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        for picture in PICTURES:
            screenshot = take_screenshot(browser, folder, picture)
            path = Path(__file__).with_name(picture.name)
            # A palette keeps the file small.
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
