"""The rows of two histories side by side, some steps at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lit_layerstats.comparison.extent import Extent, Ints
from lit_layerstats.storage.frames import read_table, rows_that_hold
from lit_layerstats.storage.history_format import EVIDENCE_SOURCES, LABELS
from lit_layerstats.storage.reader import Selection
from lit_layerstats.storage.series import Catalog

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
_ROWS_AT_ONCE = 150_000


@dataclass(frozen=True)
class Rows:
    """Of one run. Arrays have an entry for each step and series, in the order of steps."""

    steps: Ints
    series: Ints
    """Places in the catalog."""
    values: dict[str, Floats]

    def take(self, rows: Ints | Flags) -> "Rows":
        return Rows(self.steps[rows], self.series[rows], {name: own[rows] for name, own in self.values.items()})


@dataclass(frozen=True)
class Pairs:
    """Arrays have an entry for each step and series that both runs have, in the order of steps."""

    steps: Ints
    series: Ints
    """Places in the catalog."""
    a: dict[str, Floats]
    b: dict[str, Floats]
    alone: tuple[Rows, Rows]
    """What only A has at these steps, and what only B has."""


class Pairing:
    """Owns the catalog of both runs' series, and which of these each run has shown at the steps that they share."""

    def __init__(self, runs: tuple[Extent, Extent]) -> None:
        self.runs = runs
        self.catalog = Catalog()
        self.seen = set[int](), set[int]()
        self._rows_read = 0

    def pairs(self, steps: Ints) -> Iterator[Pairs]:
        start, count = 0, 1
        while start < len(steps):
            some = steps[start : start + count]
            start += count
            a, b = (self._read(side, some) for side in (0, 1))
            # A run that samples more often has more rows in the same span.
            count = max(1, min(4 * count, _ROWS_AT_ONCE * count // max(1, self._rows_read)))
            size = len(self.catalog.series)
            _, in_a, in_b = np.intersect1d(a.steps * size + a.series, b.steps * size + b.series, True, True)
            shared = a.take(in_a)
            alone = _without(a, in_a), _without(b, in_b)
            yield Pairs(shared.steps, shared.series, shared.values, b.take(in_b).values, alone)

    def _read(self, side: int, steps: Ints) -> Rows:
        run = self.runs[side]
        table = read_table(
            run.reader, Selection(steps=(int(steps[0]) + run.shift, int(steps[-1]) + run.shift)), ["size"]
        )
        self._rows_read = max(len(table), self._rows_read if side else 0)
        rows = rows_that_hold(table, ("source", "scope"))
        own = table["step"].to_numpy()[rows] - run.shift
        series = self.catalog.places(table)[rows]
        is_compared = np.array([each.source not in EVIDENCE_SOURCES for each in self.catalog.series], np.bool_)
        kept = np.isin(own, steps) & is_compared[series]
        self.seen[side].update(np.unique(series[kept]).tolist())
        names = [name for name in table.column_names if name not in LABELS]
        return Rows(own[kept], series[kept], {name: table[name].to_numpy()[rows[kept]] for name in names})


def _without(rows: Rows, dropped: Ints) -> Rows:
    return rows.take(np.delete(np.arange(len(rows.steps)), dropped))
