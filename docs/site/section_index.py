"""Writes the text of each section into a script, which static/search.js searches.

Sphinx's own search finds only pages, lists those that tie by the alphabet, and can't show an excerpt of a file on disk.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

# They mention nearly everything, and are seldom what a reader is looking for.
_RANKED_LOWER = ("CHANGELOG", "docs/architecture", "docs/index")


def _is_searched_alone(node: nodes.Node) -> bool:
    """Whether it is a section, or a function or class of the reference."""
    is_public_name = isinstance(node, addnodes.desc) and isinstance(node.parent, nodes.section)
    return isinstance(node, nodes.section) or is_public_name


def _text_of(block: nodes.Element) -> str:
    """On one line, with a dot between the cells of a table."""
    if isinstance(block, nodes.table):
        return " · ".join(filter(None, map(_text_of, block.findall(nodes.entry))))
    return " ".join(block.astext().split())


def _sections(app: Sphinx, page: str) -> Iterator[dict[str, object]]:
    for node in app.env.get_doctree(page).findall(_is_searched_alone):
        heading = node[0]
        is_section = isinstance(node, nodes.section)
        anchor = (node if is_section else heading)["ids"][0]
        blocks = [child for child in node.children[1:] if not _is_searched_alone(child)]
        yield {
            "url": f"{app.builder.get_target_uri(page)}#{anchor}",
            "page": app.env.titles[page].astext(),
            "title": heading.astext() if is_section else heading["fullname"],
            "text": " ".join(map(_text_of, blocks)),
            "rowNames": " ".join(_text_of(row[0]) for block in blocks for row in block.findall(nodes.row)),
            "weight": 0.5 if page in _RANKED_LOWER else 1,
        }


def write_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        sections = [section for page in sorted(app.env.found_docs) for section in _sections(app, page)]
        Path(app.outdir, "_static", "sections.js").write_text(f"window.sections = {json.dumps(sections)};\n")


def setup(app: Sphinx) -> None:
    app.connect("build-finished", write_index)
