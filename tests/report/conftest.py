"""Reports in headless Chromium, with no network."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from lit_layerstats import make_report
from tests.report.reading import KEEP_LABELS

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser):
    """Opens a report of runs, or an HTML file. An error in the page fails the test, and so does any request."""
    with _opener(browser) as open_report:
        yield open_report


@pytest.fixture
def phone(browser):
    """As `show`, on a touch screen that is 360 pixels wide."""
    with _opener(browser, viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True) as open_report:
        yield open_report


@pytest.fixture
def demo(command, tmp_path_factory):
    """Gives the folder of the demo with a fault, or with None. Each is trained once in a session."""

    def folder_of(fault):
        folder = tmp_path_factory.getbasetemp() / "demos" / (fault or "healthy")
        if not (folder / "report.html").exists():
            command("demo", "--out", folder, *(["--fault", fault] if fault else []))
        return folder

    return folder_of


@contextmanager
def _opener(browser, **device):
    troubles = []
    page = browser.new_context(offline=True, **device).new_page()
    page.set_default_timeout(60_000)
    page.add_init_script(KEEP_LABELS)
    page.on("pageerror", troubles.append)
    page.on("dialog", troubles.append)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or troubles.append(request))

    def open_report(*runs, file="report.html", fragment="", **options):
        if runs:
            make_report(*runs, **options).save(file)
        page.goto("about:blank")
        page.goto(f"{Path(file).resolve().as_uri()}#{fragment}")
        return page

    yield open_report
    page.context.close()
    assert troubles == []
