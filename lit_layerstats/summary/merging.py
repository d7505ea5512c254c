"""Exact merges of summaries.

With `d` the distance from a part's mean to the pooled mean, and `n` the part's count of finite elements:

    M2 = sum(M2 + n d^2)    M3 = sum(M3 + 3 d M2 + n d^3)    M4 = sum(M4 + 4 d M3 + 6 d^2 M2 + n d^4)

Every sum here has a fixed order, whatever the device or the number of threads.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.summary.table import WIDTH, Column, empty, upload

_Map = Callable[[Tensor], Tensor]
_BUCKET_ROWS_AT_ONCE = 256


def _pool(parts: Tensor, add: _Map, least: _Map, most: _Map, spread: _Map) -> Tensor:
    """Merge `parts`. `add`, `least` and `most` reduce parts to groups; `spread` gives each part its group's value."""
    size, nonfinite, _, means, m2, m3, m4, lows, highs, _ = parts[..., :WIDTH].unbind(-1)
    pooled = add(parts)
    counts, count = size - nonfinite, pooled[..., Column.SIZE] - pooled[..., Column.NONFINITE]
    low, high = least(lows), most(highs)
    # The clamp undoes rounding where all values are equal, so that their moments stay exactly 0.
    mean = add(counts / spread(count.clamp(min=1)) * means).clamp(low, high).masked_fill_(count == 0, 0)
    d = means - spread(mean)
    nd2 = counts * d * d
    moments = add(torch.stack([m2 + nd2, m3 + d * (3 * m2 + nd2), m4 + d * (4 * m3 + d * (6 * m2 + nd2))], -1))
    pooled[..., Column.MEAN : Column.ABS_SUM] = torch.stack([mean, *moments.unbind(-1), low, high], -1)
    return pooled


def _add_in_pairs(values: Tensor) -> Tensor:
    # The order of `sum(0)` depends on how its columns are dealt to threads.
    while len(values) > 2:
        half = len(values) // 2
        pairs = values[:half] + values[half : 2 * half]
        if len(values) % 2:
            pairs[0] += values[-1]
        values = pairs
    return values.sum(0)


def merge_stack(tables: Tensor) -> Tensor:
    """Merge `[n, rows, width]` along its first dimension."""
    if not len(tables):
        return empty(tables.shape[1], histograms=tables.shape[2] > WIDTH, device=tables.device)
    return _pool(tables, _add_in_pairs, lambda x: x.amin(0), lambda x: x.amax(0), lambda x: x)


def merge(a: Tensor, b: Tensor) -> Tensor:
    """Merge two tables row by row."""
    if a.shape != b.shape:
        raise ValueError(
            f"tables of shapes {tuple(a.shape)} and {tuple(b.shape)} can't merge: "
            "they need the same rows, and histograms in both or in neither"
        )
    return merge_stack(torch.stack([a, b]))


class Groups:
    """Which rows of a table merge into each row of another. A row may be in many groups, and a group may be empty."""

    def __init__(self, members: Sequence[Sequence[int]]) -> None:
        lengths = np.fromiter(map(len, members), np.int64, len(members))
        self._rows = np.fromiter(chain.from_iterable(members), np.int64)
        self._owners = np.repeat(np.arange(len(members)), lengths)
        self._offsets = np.concatenate([[0], np.cumsum(lengths)])
        self._span = (int(self._rows.min(initial=0)), int(self._rows.max(initial=-1)))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def indices(self, table: Tensor) -> tuple[Tensor, ...]:
        """On the table's device: every member's row, every member's group, and where each group's members start."""
        if self._span[0] < 0 or self._span[1] >= len(table):
            raise ValueError(f"the groups name rows {self._span[0]} to {self._span[1]} of a table of {len(table)}")
        # Uploaded at each use: a copy kept on a device would be bound to one stream, and would travel in pickles.
        packed = upload(np.concatenate([self._rows, self._owners, self._offsets]), table.device)
        return tuple(packed.split([len(self._rows), len(self._rows), len(self._offsets)]))


def merge_groups(table: Tensor, groups: Groups) -> Tensor:
    """One merged row for each group, at a cost that is linear in the number of members."""
    rows, owners, offsets = groups.indices(table)
    if not len(rows):
        return empty(len(groups), histograms=table.shape[1] > WIDTH, device=table.device)

    def by_group(how: str, initial: float) -> _Map:
        return lambda x: torch.segment_reduce(x.contiguous(), how, offsets=offsets, unsafe=True, initial=initial)

    reductions = by_group("sum", 0.0), by_group("min", math.inf), by_group("max", -math.inf)
    pooled = _pool(table[:, :WIDTH].index_select(0, rows), *reductions, lambda x: x.index_select(0, owners))
    if table.shape[1] == WIDTH:
        return pooled
    # Counts are whole numbers, so the order in which `index_add_` takes them can't matter.
    result = table.new_zeros(len(groups), table.shape[1])
    for start in range(0, len(rows), _BUCKET_ROWS_AT_ONCE):
        part = slice(start, start + _BUCKET_ROWS_AT_ONCE)
        result.index_add_(0, owners[part], table.index_select(0, rows[part]))
    result[:, :WIDTH] = pooled
    return result
