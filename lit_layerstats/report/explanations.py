"""The manual's pages on a report's findings, as HTML that needs no other file."""

import re
from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.token import Token

from lit_layerstats._pages import is_built_in, read_page

# A page's sections stand this many levels deeper in the report.
_DEEPER = 2
# How a finding's message or a note begins, in a page's example of it.
_MESSAGE = r"\[\w+\] |Note \("


def explanations_of(names: Iterable[str]) -> dict[str, str]:
    """By name. A user's own check has no page, even if one has its name."""
    pages = {name: read_page(name) for name in sorted(set(names)) if is_built_in(name)}
    return {name: render(page) for name, page in pages.items() if page is not None}


def render(page: str) -> str:
    """Without its title. HTML in it stays text, and of a link or a picture only the words are kept."""
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse(page)
    if tokens and tokens[0].tag == "h1":
        del tokens[:3]  # The opening tag, the text and the closing tag.
    for token in tokens:
        if token.type.startswith("heading_"):
            token.tag = f"h{min(6, int(token.tag[1]) + _DEEPER)}"
        if token.type == "fence" and re.match(_MESSAGE, token.content):
            # The page has broken the message into lines, which are ragged at any other width.
            token.content = re.sub(rf"\n(?!{_MESSAGE}|$)", " ", token.content)
        if token.children:
            token.children = [
                Token("text", "", 0, content=child.content) if child.type == "image" else child
                for child in token.children
                if not child.type.startswith("link_")
            ]
    html: str = markdown.renderer.render(tokens, markdown.options, {})
    return html
