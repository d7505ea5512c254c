"""A row's tokens, coloured by sequence, context, target and padding."""

import html
from dataclasses import dataclass

import numpy as np

from lit_layerstats.batches.description import decode
from lit_layerstats.batches.view import Flags, Integers, View

LEGEND = "a colour for each sequence, which starts at |; targets are underlined, context is italic, padding is grey"
_ANSI_COLOURS, _HTML_COLOURS = (34, 32, 35, 36), ("#4c8dd6", "#3fa268", "#b06bc9", "#d08a2e")


@dataclass(frozen=True)
class Token:
    text: str
    sequence: int | None
    """None on padding."""
    is_start: bool
    is_context: bool
    is_target: bool


class Strips:
    """Keeps copies, so that a report outlives changes to its batch."""

    def __init__(self, view: View) -> None:
        self._ids: Integers = view.ids.copy()
        self._real, self._starts, self._context = view.real.copy(), view.starts, view.context
        self._targets: Flags = view.targets if view.has_token_labels else np.zeros_like(view.real)
        self._conventions = view.given

    def tokens(self, row: int, limit: int | None) -> list[Token]:
        numbers = self._starts[row].cumsum() - 1
        return [
            Token(
                decode(self._conventions, [token]) or f"{token} ",
                int(numbers[i]) if self._real[row, i] else None,
                bool(self._starts[row, i]),
                self._context is not None and bool(self._context[row, i]),
                bool(self._targets[row, i]),
            )
            for i, token in enumerate(self._ids[row, :limit].tolist())
        ]


def printable(text: str) -> str:
    """Control characters in data must not reach a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def as_text(tokens: list[Token], *, colour: bool) -> str:
    def styled(token: Token) -> str:
        codes = [90] if token.sequence is None else [_ANSI_COLOURS[token.sequence % len(_ANSI_COLOURS)]]
        codes += [3] * token.is_context + [4] * token.is_target
        text = printable(token.text)
        return "|" * token.is_start + (f"\x1b[{';'.join(map(str, codes))}m{text}\x1b[0m" if colour else text)

    return "".join(map(styled, tokens))


def as_html(tokens: list[Token]) -> str:
    def styled(token: Token) -> str:
        colour = "#999" if token.sequence is None else _HTML_COLOURS[token.sequence % len(_HTML_COLOURS)]
        style = f"color:{colour}" + ";font-style:italic;opacity:.7" * token.is_context
        style += ";text-decoration:underline" * token.is_target
        return "|" * token.is_start + f'<span style="{style}">{html.escape(printable(token.text))}</span>'

    return f'<pre style="white-space:pre-wrap">{"".join(map(styled, tokens))}</pre>'
