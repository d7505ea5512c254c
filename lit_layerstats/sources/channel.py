"""What a source writes into during a step."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_layerstats.layout import Scope
from lit_layerstats.summary import WIDTH, Column, empty
from lit_layerstats.summary.deferred import Deferred, MaybeDeferred, apply, resolve
from lit_layerstats.summary.table import with_rows

Buffer = Tensor | NDArray[Any]


class Merge(Enum):
    SUMMARIES = "summaries"
    SUM = "sum"
    MAX = "max"


@dataclass(eq=False)
class Channel:
    """A buffer, and how it merges over ranks. It owns `value` until the step ends and the engine takes that.

    A channel of summaries holds a table of `rows` rows on the device, which the engine rolls up into `scopes`. Any
    other holds `rows` numbers: on the device, or in a NumPy array where the host knows them anyway.
    """

    merge: Merge
    rows: int
    scopes: tuple[Scope, ...] = ()
    has_histograms: bool = False
    """Whether its table has bucket counts on the steps that log histograms."""
    holds_parameters: bool = False
    """Whether each row must cover the whole of one of the layout's tensors, once the ranks have merged."""
    value: Buffer | Deferred | None = None

    def resolved(self) -> Buffer | None:
        return resolve(self.value) if isinstance(self.value, Deferred) else self.value

    def blank(self) -> NDArray[np.float64]:
        """The numbers of a rank that has none, for a sum or a maximum."""
        return np.full(self.rows, 0.0 if self.merge is Merge.SUM else -math.inf)

    def write(self, rows: Sequence[int], table: MaybeDeferred) -> None:
        """Replace some rows of the table. `rows` are in ascending order."""
        if len(rows) == self.rows:
            self.value = table
            return
        whole = self.value if isinstance(self.value, MaybeDeferred) else apply(partial(_empty_like, self.rows), table)
        self.value = apply(partial(with_rows, rows), whole, table)

    def erase(self, rows: Collection[int]) -> None:
        if rows and isinstance(table := self.value, MaybeDeferred):
            self.write(sorted(rows), apply(partial(_empty_like, len(rows)), table))

    def mark_unknown(self, rows: Collection[int]) -> None:
        if rows and isinstance(table := self.value, MaybeDeferred):
            self.write(sorted(rows), apply(partial(_unknown_like, len(rows)), table))


def _unknown_like(rows: int, like: Tensor) -> Tensor:
    """Rows for tensors that have values which can't be read. No scope that holds one is shown, on any rank."""
    table = _empty_like(rows, like)
    table[:, Column.SIZE] = math.nan
    return table


def _empty_like(rows: int, table: Tensor) -> Tensor:
    return empty(rows, histograms=table.shape[1] > WIDTH, device=table.device)
