"""The numbers that a finding carries for its own picture, where the history's statistics don't show the fault.

They go into checkpoints, the history and the report. So they are counts and statistics, and never what a batch holds.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from lit_layerstats._pickle_migration import public

MOST_ROWS = 24
MOST_COLUMNS = 48
MOST_BARS = 12
_LONGEST_TEXT = 160

Levels = tuple[tuple[str, float], ...]
"""Values to draw a line at, each after its label."""
PROBABILITY_RANGE: Levels = (("least probability", 0.0), ("greatest probability", 1.0))


@public("lit_layerstats.checks")
@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A small table, and how to draw it. Whatever it is given, it keeps a bounded part in types that JSON has."""

    kind: Literal["lines", "bars", "grid"]
    """A line over the steps for each row; a group of bars for each column; or a shaded cell for each number."""
    title: str
    columns: tuple[int | str, ...]
    """The steps, for lines. Else their labels."""
    rows: tuple[tuple[str, tuple[float | None, ...]], ...]
    """Each one's name and its numbers. None stands where nothing finite was measured."""
    axis: str = ""
    """What the columns are, such as "step"."""
    levels: Levels = ()
    is_log: bool = False
    """For lines."""

    def __post_init__(self) -> None:
        columns = (_text(each) if isinstance(each, str) else int(each) for each in self.columns[:MOST_COLUMNS])
        rows = ((_text(name), tuple(map(_finite, values[:MOST_COLUMNS]))) for name, values in self.rows[:MOST_ROWS])
        levels = ((_text(label), float(level)) for label, level in self.levels if math.isfinite(level))
        vars(self).update(title=_text(self.title), columns=tuple(columns), rows=tuple(rows), levels=tuple(levels))


def bars(title: str, values: Mapping[str, float], *, levels: Levels = ()) -> Evidence:
    """One bar for each of `values`."""
    return grouped_bars(title, values, {"value": values.values()}, levels=levels)


def grouped_bars(
    title: str, labels: Iterable[str], rows: Mapping[str, Iterable[float]], *, levels: Levels = ()
) -> Evidence:
    """For each label, a bar of each row."""
    return Evidence(kind="bars", title=title, columns=tuple(labels), rows=_rows(rows), levels=levels)


def grid(title: str, axis: str, columns: Iterable[int | str], rows: Mapping[str, Iterable[float]]) -> Evidence:
    """For counts. A cell is the darker the larger its count is."""
    return Evidence(kind="grid", title=title, axis=axis, columns=tuple(columns), rows=_rows(rows))


@dataclass
class Readings:
    """One number at the latest samples. A check keeps it in its `State`, for a finding to show what came before."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(float(value))
        del self.steps[:-MOST_COLUMNS]
        del self.values[:-MOST_COLUMNS]


def lines(title: str, readings: Mapping[str, Readings], *, levels: Levels = (), is_log: bool = False) -> Evidence:
    """A line for each of `readings`."""
    by_step = {name: dict(zip(each.steps, each.values, strict=True)) for name, each in readings.items()}
    steps = sorted({step for values in by_step.values() for step in values})[-MOST_COLUMNS:]
    rows = _rows({name: [values.get(step, math.nan) for step in steps] for name, values in by_step.items()})
    return Evidence(
        kind="lines", title=title, axis="step", columns=tuple(steps), rows=rows, levels=levels, is_log=is_log
    )


def _rows(rows: Mapping[str, Iterable[float]]) -> tuple[tuple[str, tuple[float, ...]], ...]:
    return tuple((name, tuple(values)) for name, values in islice(rows.items(), MOST_ROWS))


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _text(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
