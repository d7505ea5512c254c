"""`lit-layerstats explain`: the manual's pages on the findings, laid out for a terminal."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import pairwise

import click
from markdown_it import MarkdownIt
from markdown_it.token import Token

from lit_layerstats._pages import WIRING_NAMES, page_names, read_page

# Longer lines are hard to read, and shorter ones leave no room beside a name.
_WIDEST = 100
_NARROWEST = 40
_MOST_SUGGESTIONS = 6
# Under this, two names may share no more than a word such as `loss`.
_LEAST_LIKENESS = 0.75
_UNDERLINES = {"h1": "=", "h2": "-"}
# Wrapping breaks no line at this space, so that a piece of code can be copied whole.
_FIXED_SPACE = "\N{NO-BREAK SPACE}"


def explanation_of(names: Sequence[str]) -> str:
    """Their pages, or with no names a list of all findings. Raises ValueError for a name that has no page."""
    if not page_names():
        raise ValueError(
            "the findings' pages aren't installed. In a clone, run `pip install -e .` or read docs/findings."
        )
    if not names:
        return _list_of_findings()
    return "\n\n\n".join("\n\n".join(_blocks_of(_page(name))) for name in dict.fromkeys(names))


def _list_of_findings() -> str:
    of_runs = [name for name in page_names() if name not in WIRING_NAMES]
    column = max(map(len, page_names())) + 2
    blocks = []
    for title, names in (("Findings and notes of a run", of_runs), ("Findings of check_wiring", WIRING_NAMES)):
        blocks.append(_heading(title, "-"))
        blocks.append("\n".join(_wrapped(_summary_of(name), lead=name.ljust(column)) for name in names))
    blocks.append("`lit-layerstats explain NAME` prints the causes and fixes of one.")
    return "\n\n".join(blocks)


def _page(name: str) -> str:
    page = read_page(name)
    if page is not None:
        return page
    suggestions = _names_like(name)
    guess = f" Did you mean {', or '.join(suggestions)}?" if suggestions else ""
    raise ValueError(
        f"no built-in finding is called {name!r}.{guess} `lit-layerstats explain` lists them all. A check of your own, "
        "from extra_checks, has no page."
    )


def _names_like(name: str) -> list[str]:
    """By a word of the name, by its spelling, or by a word of the summary, as NaN is for `nonfinite`."""
    wanted = name.lower()
    found = [each for each in page_names() if wanted in each.split("_")]
    if not found:
        found = get_close_matches(wanted, page_names(), 1, cutoff=_LEAST_LIKENESS)
    if not found:
        found = [each for each in page_names() if wanted in _summary_of(each).lower().split()]
    return found[:_MOST_SUGGESTIONS]


def _summary_of(name: str) -> str:
    """The sentence under the page's title."""
    return " ".join(_page(name).split("\n\n")[1].split())


def _blocks_of(page: str) -> Iterator[str]:
    """Each heading, paragraph, item of a list and block of code."""
    lead = ""
    for before, token in pairwise(MarkdownIt().parse(page)):
        if token.type == "list_item_open":
            lead = "- "
        elif token.type == "fence":
            yield textwrap.indent(token.content.rstrip(), "    ")
        elif before.type == "heading_open":
            yield _heading(token.content, _UNDERLINES.get(before.tag, "-"))
        elif token.type == "inline":
            yield _wrapped("".join(map(_plain_text, token.children or ())), lead=lead)
            lead = ""


def _plain_text(token: Token) -> str:
    """The tokens that open and close a link or bold text have no content."""
    if token.type == "code_inline":
        return f"`{token.content.replace(' ', _FIXED_SPACE)}`"
    return " " if token.type == "softbreak" else token.content


def _heading(title: str, underline: str) -> str:
    return f"{click.style(title, bold=True)}\n{underline * len(title)}"


def _wrapped(text: str, *, lead: str) -> str:
    """`lead` begins the first line, and the others are indented as far."""
    width = max(_NARROWEST, min(shutil.get_terminal_size().columns, _WIDEST))
    lines = textwrap.fill(
        text,
        width,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace(_FIXED_SPACE, " ")
