"""The result of analysing a batch: its tensors, its rows, its problems, and its tokens in colour."""

import html
import os
import sys
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from lit_layerstats.batches.conventions import Conventions
from lit_layerstats.batches.reading import PER_TOKEN, as_tensor, marks_padding
from lit_layerstats.batches.view import Flags, Integers, Problem, View
from lit_layerstats.tensors.containers import Key
from lit_layerstats.tensors.masks import is_open

_FIRST_VALUES = 8
_SHOWN_ROWS = 8
_SHOWN_TOKENS = 256
_SHOWN_LETTERS = 40

_LEGEND = "a colour for each sequence, which starts at |; targets are underlined, context is italic, padding is grey"
_HTML_COLOURS = ("#4c8dd6", "#3fa268", "#b06bc9", "#d08a2e")
_ANSI_COLOURS = (34, 32, 35, 36)
_ANSI_GREY = 90
_ANSI_ITALIC = 3
_ANSI_UNDERLINED = 4


@dataclass(frozen=True)
class TensorDescription:
    shape: tuple[int, ...]
    dtype: str
    device: str
    first_values: list[float]
    non_padding: int
    """By this tensor's own pad value."""
    min: float | None
    max: float | None


@dataclass(frozen=True)
class Row:
    valid_length: int
    sequence_ids: list[int]
    sequence_lengths: list[int]
    context: str | None
    context_len: int
    context_masked: int
    """How many of the context's labels are ignored."""
    targets: int
    pad_tokens_inside: int
    position_ranges: dict[str, tuple[int, int]]
    """By key, the least and greatest position of a real token."""
    text: str | None


@dataclass(frozen=True, repr=False)
class BatchReport:
    """What is in a batch of tokens, and what is wrong with it.

    Get one from `analyze_batch` or `check_isolation`. It prints as tables, with the tokens of one row below them.

    Example:
        >>> from lit_layerstats import analyze_batch
        >>> batch = {"input_ids": [[5, 6, 0, 0]], "attention_mask": [[1, 1, 0, 0]], "labels": [[5, 6, 0, 0]]}
        >>> report = analyze_batch(batch, objective="causal")
        >>> report.ok, report.padding_frac, report.problem_counts
        (False, 0.5, {'padding_not_masked': 2})
    """

    layout: str
    """How sequences lie in the rows: "padded", "packed" or "multi_sequence"."""
    batch_size: int
    """The number of rows."""
    max_length: int
    """The length of a row, with its padding."""
    padding_frac: float
    """The fraction of all positions that are padding."""
    tensors: dict[str, TensorDescription]
    """The shape, dtype, device and range of each entry of the batch."""
    rows: list[Row]
    """The length, the sequences and the number of targets of each row."""
    problems: list[Problem]
    """The first few problems of each kind. Each has a `code`, a `row`, an `index` and a `message`."""
    problem_counts: dict[str, int]
    """For each code, how many places are faulty in all."""
    not_run: dict[str, str]
    """For each code that couldn't be checked, the reason."""
    conventions: dict[str, dict[str, Any]]
    """For each convention, such as `pad_token_id`, the `value` that was assumed and its `origin`."""
    _strips: "Strips | None" = field(compare=False)
    _required: str | None = None

    @property
    def ok(self) -> bool:
        """Whether no problem was found. It is also False if `check_isolation` couldn't make its check."""
        return not self.problems and self._required not in self.not_run

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        values = asdict(replace(self, _strips=None))
        del values["_strips"], values["_required"]
        return {"ok": self.ok, **values}

    def show(self, row: int = 0, *, limit: int | None = None, colour: bool | None = None) -> str:
        """A row's tokens, up to `limit` of them. By default they are coloured if the output is a terminal."""
        assert self._strips is not None
        if colour is None:
            colour = sys.stdout is not None and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        return _as_text(self._strips.tokens(row, limit), colour=colour)

    def __str__(self) -> str:
        tables = [tabulate(rows, headers, disable_numparse=True) for headers, rows in self._tables()]
        strip = [f"Row {self._row_shown}: {self.show(self._row_shown, limit=_SHOWN_TOKENS)}"] if self.rows else []
        return "\n\n".join([self._headline(), *tables, *strip, "\n".join(self._remarks())])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{html.escape(self._headline())}</b></p>"]
        parts += [tabulate(rows, headers, "html", disable_numparse=True) for headers, rows in self._tables()]
        if self.rows and self._strips is not None:
            parts += [
                f"<p>Row {self._row_shown}: {_LEGEND}.</p>",
                _as_html(self._strips.tokens(self._row_shown, _SHOWN_TOKENS)),
            ]
        return "".join([*parts, "<ul>", *(f"<li>{html.escape(line)}</li>" for line in self._remarks()), "</ul>"])

    @property
    def _row_shown(self) -> int:
        return next((problem.row for problem in self.problems if problem.row is not None), 0)

    def _headline(self) -> str:
        counts = ", ".join(f"{code} ({count:,})" for code, count in self.problem_counts.items())
        size = f"{self.batch_size} x {self.max_length} tokens, {self.padding_frac:.1%} padding"
        if counts:
            verdict = f"Problems: {counts}."
        elif self.ok:
            verdict = "No problems."
        else:
            verdict = f"It could not be checked for {self._required}."
        return f"A {self.layout.replace('_', '-')} batch of {size}. {verdict}"

    def _tables(self) -> list[tuple[list[str], list[list[str]]]]:
        """The headers and the cells of each."""
        tensor_headers = ["key", "shape", "dtype", "device", "not padding", "min", "max", "first values"]
        tensors = [
            _cells(key, list(t.shape), t.dtype, t.device, t.non_padding, t.min, t.max, t.first_values)
            for key, t in self.tensors.items()
        ]
        row_headers = ["row", "length", "sequence lengths", "targets", "context masked", "pad tokens inside"]
        rows = []
        for i, row in enumerate(self.rows[:_SHOWN_ROWS]):
            masked = f"{row.context_masked} of {row.context_len}"
            rows.append(_cells(i, row.valid_length, row.sequence_lengths, row.targets, masked, row.pad_tokens_inside))
        if len(self.rows) > _SHOWN_ROWS:
            rows.append(_cells(f"{len(self.rows) - _SHOWN_ROWS} more"))
        return [(tensor_headers, tensors), (row_headers, rows)]

    def _remarks(self) -> list[str]:
        assumed = ", ".join(f"{name}={item['value']} ({item['origin']})" for name, item in self.conventions.items())
        lines = [f"[{problem.code}] {problem.message}" for problem in self.problems]
        return [*lines, *(f"Not run: {code}: {reason}" for code, reason in self.not_run.items()), f"Assumed: {assumed}"]


@dataclass(frozen=True)
class Token:
    text: str
    sequence: int | None
    """None on padding."""
    is_start: bool
    is_context: bool
    is_target: bool


class Strips:
    """The rows' tokens, for display. It keeps copies, so that a report outlives changes to its batch."""

    def __init__(self, view: View) -> None:
        self._ids: Integers = view.ids.copy()
        self._real = view.real.copy()
        self._starts = view.starts
        self._context = view.context
        self._targets: Flags = view.targets if view.has_token_labels else np.zeros_like(view.real)
        self._conventions = view.given

    def tokens(self, row: int, limit: int | None) -> list[Token]:
        numbers = self._starts[row].cumsum() - 1
        return [
            Token(
                text=_decode(self._conventions, [token]) or f"{token} ",
                sequence=int(numbers[i]) if self._real[row, i] else None,
                is_start=bool(self._starts[row, i]),
                is_context=self._context is not None and bool(self._context[row, i]),
                is_target=bool(self._targets[row, i]),
            )
            for i, token in enumerate(self._ids[row, :limit].tolist())
        ]


def describe_tensors(view: View) -> dict[str, TensorDescription]:
    roles = {key: role for role, key in view.entries.names.items()} | dict.fromkeys(view.entries.label_keys, "labels")
    tensors = {key: as_tensor(value) for key, value in view.entries.fields.items()}
    return {
        str(key): _describe(tensor, view.entries.fields[key], _non_padding(view, key, roles.get(key), tensor))
        for key, tensor in tensors.items()
        if tensor is not None and tensor.ndim and tensor.layout is torch.strided
    }


def describe_rows(view: View) -> list[Row]:
    count, width = view.ids.shape
    numbers = view.array("sequence_ids")
    contexts = view.entries.given("context")
    lengths = view.array("context_len")
    if isinstance(contexts, str):
        contexts = [contexts]
    has_contexts = isinstance(contexts, list | tuple) and len(contexts) == count
    cuts = np.searchsorted(view.start_places, np.arange(count + 1) * width)
    hidden = view.context & ~view.labelled if view.context is not None and view.has_token_labels else None
    inside = view.real & (view.ids == view.pad) if view.pad is not None else None
    positions = {view.name(role): view.array(role) for role in PER_TOKEN if "position" in role}
    rows = []
    for row, real in enumerate(view.real):
        sequences = slice(cuts[row], cuts[row + 1])
        valid = int(np.count_nonzero(real))
        places = view.start_places[sequences] - row * width
        first = int(real.argmax())
        tokens = slice(first, first + valid) if real[first : first + valid].all() else real
        seen = {name: values[row, tokens] for name, values in positions.items() if values is not None and valid}
        rows.append(
            Row(
                valid_length=valid,
                sequence_ids=list(range(len(places))) if numbers is None else numbers[row, places].tolist(),
                sequence_lengths=view.lengths[sequences].tolist(),
                context=str(contexts[row]) if has_contexts and contexts[row] is not None else None,
                context_len=0 if lengths is None else int(lengths[row]),
                context_masked=0 if hidden is None else int(np.count_nonzero(hidden[row])),
                targets=int(np.count_nonzero(view.targets[row])),
                pad_tokens_inside=0 if inside is None else int(np.count_nonzero(inside[row])),
                position_ranges={name: (int(values.min()), int(values.max())) for name, values in seen.items()},
                text=_decode(view.given, view.ids[row, tokens].tolist()),
            )
        )
    return rows


def describe_conventions(view: View) -> dict[str, dict[str, Any]]:
    """Each convention's value, and where that came from."""
    given = view.given
    eos = given.eos_token_ids[0] if len(given.eos_token_ids) == 1 else list(given.eos_token_ids) or None
    pairs: dict[str, tuple[Any, Any]] = {
        "objective": (given.objective if given.objective == view.objective else None, view.objective),
        "pad_token_id": (given.pad_token_id, view.pad),
        "eos_token_id": (eos, eos),
        "vocab_size": (given.vocab_size, given.vocab_size),
        "ignore_index": (given.ignore_index, view.ignore_index),
        "position_start": (given.position_start or None, given.position_start),
        "context_labels": (given.context_labels or None, given.context_labels),
    }

    def origin(name: str, stated: object, used: object) -> str:
        if stated is not None:
            return "tokenizer" if name in given.from_tokenizer else "given"
        if used is None:
            return "unknown"
        return "batch" if name in ("objective", "pad_token_id") else "default"

    return {name: {"value": used, "origin": origin(name, stated, used)} for name, (stated, used) in pairs.items()}


def _describe(tensor: Tensor, given: object, non_padding: int) -> TensorDescription:
    first_values = []
    low = None
    high = None
    if tensor.numel() and not tensor.is_complex():
        low, high = (value.item() for value in torch.aminmax(tensor))
        first_values = tensor[(0,) * (tensor.ndim - 1)][:_FIRST_VALUES].tolist()
    return TensorDescription(
        shape=tuple(tensor.shape),
        dtype=str(getattr(given, "dtype", tensor.dtype)).removeprefix("torch."),
        device=str(tensor.device),
        first_values=first_values,
        non_padding=non_padding,
        min=low,
        max=high,
    )


def _non_padding(view: View, key: Key, role: str | None, tensor: Tensor) -> int:
    if role in ("attention_mask", "decoder_attention_mask"):
        return int((tensor == 0 if marks_padding(key) else is_open(tensor)).count_nonzero())
    pad_values = {"input_ids": view.pad, "decoder_input_ids": view.pad, "labels": view.ignore_index}
    pad = (pad_values | dict.fromkeys(PER_TOKEN[1:], -1)).get(role or "")
    if pad is not None:
        return int((tensor != pad).count_nonzero())
    return int(np.count_nonzero(view.real)) if tensor.shape == view.ids.shape else tensor.numel()


def _decode(conventions: Conventions, ids: list[int]) -> str | None:
    """Without the ids that the tokenizer would fail on."""
    tokenizer = conventions.tokenizer
    if tokenizer is None:
        return None
    size = len(tokenizer) if hasattr(tokenizer, "__len__") else conventions.vocab_size or 1 << 31
    return str(tokenizer.decode([token for token in ids if 0 <= token < size]))


def _printable(text: str) -> str:
    """Control characters in data must not reach a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _as_text(tokens: list[Token], *, colour: bool) -> str:
    def styled(token: Token) -> str:
        codes = [_ANSI_GREY if token.sequence is None else _ANSI_COLOURS[token.sequence % len(_ANSI_COLOURS)]]
        if token.is_context:
            codes.append(_ANSI_ITALIC)
        if token.is_target:
            codes.append(_ANSI_UNDERLINED)
        text = _printable(token.text)
        if colour:
            text = f"\x1b[{';'.join(map(str, codes))}m{text}\x1b[0m"
        return f"|{text}" if token.is_start else text

    return "".join(map(styled, tokens))


def _as_html(tokens: list[Token]) -> str:
    def styled(token: Token) -> str:
        colour = "#999" if token.sequence is None else _HTML_COLOURS[token.sequence % len(_HTML_COLOURS)]
        style = f"color:{colour}"
        if token.is_context:
            style += ";font-style:italic;opacity:.7"
        if token.is_target:
            style += ";text-decoration:underline"
        span = f'<span style="{style}">{html.escape(_printable(token.text))}</span>'
        return f"|{span}" if token.is_start else span

    return f'<pre style="white-space:pre-wrap">{"".join(map(styled, tokens))}</pre>'


def _cells(*values: object) -> list[str]:
    return [_cell(value) for value in values]


def _cell(value: object) -> str:
    text = _printable(f"{value:.4g}" if isinstance(value, float) else str(value))
    return text if len(text) <= _SHOWN_LETTERS else f"{text[: _SHOWN_LETTERS - 3]}..."
