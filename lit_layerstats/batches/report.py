"""The result of analysing a batch."""

import html
import os
import sys
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tabulate import tabulate

from lit_layerstats.batches.description import Row, TensorDescription
from lit_layerstats.batches.display import LEGEND, Strips, as_html, as_text, printable
from lit_layerstats.batches.problems import Problem

_SHOWN_ROWS, _SHOWN_TOKENS, _SHOWN_LETTERS = 8, 256, 40


@dataclass(frozen=True, repr=False)
class BatchReport:
    """What is in a batch and what is wrong with it. It prints as tables, with one row's tokens below them."""

    layout: str
    batch_size: int
    max_length: int
    padding_frac: float
    tensors: dict[str, TensorDescription]
    rows: list[Row]
    problems: list[Problem]
    """The first few of each code."""
    problem_counts: dict[str, int]
    """By code, how many places are faulty in all."""
    not_run: dict[str, str]
    """By code, what the check lacked."""
    conventions: dict[str, dict[str, Any]]
    _strips: Strips | None = field(compare=False)
    _required: str | None = None

    @property
    def ok(self) -> bool:
        """Whether no problem was found. That of `check_isolation` is also False if the check could not be made."""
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
        return as_text(self._strips.tokens(row, limit), colour=colour)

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
                f"<p>Row {self._row_shown}: {LEGEND}.</p>",
                as_html(self._strips.tokens(self._row_shown, _SHOWN_TOKENS)),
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
        else:
            verdict = "No problems." if self.ok else f"It could not be checked for {self._required}."
        return f"A {self.layout.replace('_', '-')} batch of {size}. {verdict}"

    def _tables(self) -> list[tuple[list[str], list[list[str]]]]:
        tensors = [
            [key, list(t.shape), t.dtype, t.device, t.non_padding, t.min, t.max, t.first_values]
            for key, t in self.tensors.items()
        ]
        rows: list[list[object]] = [
            [
                i,
                r.valid_length,
                r.sequence_lengths,
                r.targets,
                f"{r.context_masked} of {r.context_len}",
                r.pad_tokens_inside,
            ]
            for i, r in enumerate(self.rows[:_SHOWN_ROWS])
        ]
        rows += [[f"{len(self.rows) - _SHOWN_ROWS} more"]] * (len(self.rows) > _SHOWN_ROWS)
        headers = [
            ["key", "shape", "dtype", "device", "not padding", "min", "max", "first values"],
            ["row", "length", "sequence lengths", "targets", "context masked", "pad tokens inside"],
        ]
        cells = [[list(map(_cell, line)) for line in table] for table in (tensors, rows)]
        return list(zip(headers, cells, strict=True))

    def _remarks(self) -> list[str]:
        assumed = ", ".join(f"{name}={item['value']} ({item['origin']})" for name, item in self.conventions.items())
        lines = [f"[{problem.code}] {problem.message}" for problem in self.problems]
        return [*lines, *(f"Not run: {code}: {reason}" for code, reason in self.not_run.items()), f"Assumed: {assumed}"]


def _cell(value: object) -> str:
    text = printable(f"{value:.4g}" if isinstance(value, float) else str(value))
    return text if len(text) <= _SHOWN_LETTERS else f"{text[: _SHOWN_LETTERS - 3]}..."
