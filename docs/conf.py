"""How `make docs` builds the manual. Any warning fails that build, such as one of a dead link.

The pages are plain Markdown. What a site needs beyond that, such as its sidebar, is derived from them here.
"""

import re
import sys
from pathlib import Path

from sphinx.ext.napoleon import Config, GoogleDocstring

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS.parent), str(DOCS / "site")]

import lit_layerstats  # noqa: E402

project = "lit_layerstats"
release = lit_layerstats.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx_copybutton", "section_index"]

# The source folder is the repository's, so that a link to the README or the changelog is the same as on GitHub.
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md"]
# Sphinx would otherwise search the virtual environments.
exclude_patterns = [".*", "build"]
myst_heading_anchors = 6
myst_ref_domains = ["std"]
highlight_language = "text"
# Only dashes are made typographic, so that a value in quotes stays as one would type it.
smartquotes_action = "D"

autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
default_role = "literal"
maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_theme_options = {"top_of_page_buttons": []}
html_static_path = ["site/static"]
html_css_files = ["manual.css"]
templates_path = ["site/templates"]
html_additional_pages = {"index": "index.html"}
html_use_index = False
html_copy_source = False
html_show_copyright = False
copybutton_exclude = ".linenos, .gp, .go"

# `public` gives a class the module that exports it, where autodoc would find no docstrings of its fields.
lit_layerstats._pickle_migration.public = lambda *module: lambda kind: kind


def toctree(entries: list[str], *options: str) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", *options, "", *entries, "```", ""])


def add_sidebar(app: object, page: str, source: list[str]) -> None:
    """The sidebar has the sections of the index, each with the pages that begin the rows of its table."""
    if page == root_doc:
        for section in source[0].split("\n## ")[1:]:
            rows = re.findall(r"^\| \[(.+?)\]\((\S+)\.md\)", section, re.MULTILINE)
            if rows:
                caption = section.partition("\n")[0]
                source[0] += toctree([f"{title} <{path}>" for title, path in rows], f":caption: {caption}")
    elif page == "docs/findings":
        source[0] += toctree(["findings/*"], ":glob:")


def add_links(app: object, kind: str, name: str, documented: object, options: object, lines: list[str]) -> None:
    """A docstring is plain text for `help()`. Here the pages and the public names that it mentions become links."""
    names = "|".join(lit_layerstats.__all__)
    for index, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            line = re.sub(r"\b(docs/[\w/-]+)\.md", r":doc:`/\1`", line)
            lines[index] = re.sub(rf"(?<![:`])`({names})`", r":py:obj:`~lit_layerstats.\1`", line)


def read_sections(app: object, kind: str, name: str, documented: object, options: object, lines: list[str]) -> None:
    """As an extension, napoleon would also read a field's docstring, and take all before a colon for its type."""
    if kind not in ("attribute", "property"):
        lines[:] = GoogleDocstring([*lines, ""], Config(napoleon_use_rtype=False)).lines()


def setup(app) -> None:
    app.connect("source-read", add_sidebar)
    app.connect("autodoc-process-docstring", read_sections)
    app.connect("autodoc-process-docstring", add_links)
