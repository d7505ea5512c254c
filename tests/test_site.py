"""The manual's configuration and its search, on a site of three pages. `make docs` builds the real one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import DOCS
from tests.report.conftest import browser, show  # noqa: F401

pytestmark = pytest.mark.slow

PAGES = {
    "index.md": "# Manual\n\n## Pages\n\n| page |\n|---|\n| [Apples](apples.md) |\n| [Zebras](zebras.md) |\n",
    "apples.md": "# Apples\n\nThey keep for months, and `<b>` has no stripes. See [below](zebras.md#their-stripes).\n",
    "zebras.md": "# Zebras\n\nThey turn off.\n\n## Their stripes\n\nEach stripe is unique. `stop_on` counts them.\n",
}


def build(pages):
    """With the options of `make docs`."""
    Path("docs").mkdir()
    for name, text in pages.items():
        Path("docs", name).write_text(text)
    options = re.search(r"sphinx-build (.*) --conf-dir", (DOCS.parent / "Makefile").read_text())[1].split()
    command = [sys.executable, "-m", "sphinx", *options, "--conf-dir", DOCS, ".", "build"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_dead_link_a_dead_anchor_and_a_page_outside_the_index_each_fail_the_build():
    links = "\n[a](pears.md) [b](zebras.md#hooves) [c](#seeds) ![d](apple.png)\n"
    done = build(PAGES | {"apples.md": PAGES["apples.md"] + links, "orphan.md": "# Orphan\n"})
    assert done.returncode == 1
    assert [word for word in ("pears.md", "hooves", "seeds", "apple.png", "orphan.md") if word not in done.stderr] == []


def test_the_search_works_from_disk_and_leads_to_the_best_section_first(show):  # noqa: F811
    done = build(PAGES)
    assert done.returncode == 0, done.stderr
    page = show(file="build/docs/index.html")

    def search(query):
        with page.expect_navigation():
            page.get_by_role("textbox", name="Search").fill(query)
            page.keyboard.press("Enter")
        return page.locator("#search-results a").all_inner_texts()

    assert search("giraffe") == []
    assert search("disabling") == ["Zebras"]
    assert 'Searched for "turn off"' in page.locator("#search-status").inner_text()
    assert search("stop_on") == search("uniq") == ["Zebras > Their stripes"]
    assert search("what is a stripe?") == ["Zebras > Their stripes", "Apples"]
    assert "and <b> has no stripes" in page.locator("#search-results").inner_text()
    page.locator("#search-results a").first.click()
    page.wait_for_url("**/docs/zebras.html#their-stripes")
