"""Runs the blocks of the README and the manual."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
# The pages in subfolders come last, so that they may use what the others define.
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), *sorted(DOCS.glob("*/**/*.md"))]


def blocks(page):
    return re.findall(r"^```(\S*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_python(*pages):
    names = {"__name__": "__main__"}
    for page in pages:
        for language, code in blocks(page):
            if language == "python" and not code.startswith("# file:"):
                exec(compile(code, page.name, "exec"), names)
    return names


def write_files():
    """Those that the manual shows, saved as Windows saves them."""
    for _, code in (block for page in PAGES for block in blocks(page)):
        if name := re.match(r"# file: (.*)", code):
            Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(name[1]).write_bytes(code.replace("\n", "\r\n").encode("utf-8-sig"))


def shell_of(page):
    return "".join(code for language, code in blocks(page) if language == "bash")


def run_shell(page, **options):
    done = subprocess.run(["bash", "-ec", shell_of(page)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
