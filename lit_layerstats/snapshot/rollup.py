"""From one summary per tensor to the statistics of each scope."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_layerstats.layout.types import Scope
from lit_layerstats.snapshot.caching import by_identity
from lit_layerstats.snapshot.types import Flags, Floats, SourceStats
from lit_layerstats.summary import WIDTH, HostGroups, statistics_of_columns
from lit_layerstats.summary.buckets import BucketCounts

# Tables are rolled up together until they have this many rows, which keeps the work within a CPU's cache.
_ROWS_AT_ONCE = 4096
_groups = by_identity(lambda scopes: HostGroups([scope.members for scope in scopes]))


def roll_up(table: Tensor, scopes: tuple[Scope, ...]) -> SourceStats:
    """Merge the rows of a CPU table into `scopes`."""
    return roll_up_many([table.numpy()], scopes)[0]


def roll_up_many(tables: Sequence[Floats], scopes: tuple[Scope, ...]) -> list[SourceStats]:
    """`roll_up` for tables of the same rows, such as those of many steps, in little more time than for one."""
    groups = _groups(scopes)
    at_once = max(1, _ROWS_AT_ONCE // max(1, len(tables[0])))
    found = []
    for start in range(0, len(tables), at_once):
        some = tables[start : start + at_once]
        merged = groups.merge(np.stack([table[:, :WIDTH].T for table in some], 1))
        columns = statistics_of_columns(merged)
        for index, (table, *own) in enumerate(zip(some, *columns.values(), strict=True)):
            if table.shape[1] == WIDTH:
                found.append(SourceStats(scopes, dict(zip(columns, own, strict=True))))
            else:
                of_rows = BucketCounts.of(table)
                histograms = BucketCounts(of_rows.buckets, groups.add_counts(of_rows.counts))
                found.append(SourceStats(scopes, statistics_of_columns(merged[:, index], histograms), histograms))
    return found


def roll_up_update(update: Tensor, weights_before: Tensor, scopes: tuple[Scope, ...]) -> SourceStats:
    return with_ratio(roll_up(update, scopes), roll_up(weights_before[:, :WIDTH], scopes))


def with_ratio(stats: SourceStats, weights_before: SourceStats) -> SourceStats:
    """The statistics of a change, with `ratio` wherever the weights were not all 0."""
    norm = weights_before.values["norm_l2"]
    ratio = np.divide(stats.values["norm_l2"], norm, out=np.full_like(norm, np.nan), where=norm > 0)
    return replace(stats, values={**stats.values, "ratio": ratio})


@by_identity
def _members(scopes: tuple[Scope, ...]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    lengths = np.array([len(scope.members) for scope in scopes], np.intp)
    return np.array([row for scope in scopes for row in scope.members], np.intp), lengths.cumsum() - lengths


def without_scopes_of(rows: Flags, stats: SourceStats) -> SourceStats:
    """The scopes that hold one of these tensors are empty, since a total of the others would pass for the whole."""
    return only_scopes(reduce_by_scope(np.add, rows.astype(float), stats.scopes) == 0, stats) if rows.any() else stats


def only_scopes(is_kept: Flags, stats: SourceStats) -> SourceStats:
    values = {name: np.where(is_kept, column, np.nan) for name, column in stats.values.items()}
    return replace(stats, values=values | {"size": stats.values["size"] * is_kept})


def reduce_by_scope(how: np.ufunc, numbers: Floats, scopes: tuple[Scope, ...]) -> Floats:
    """For numbers that aren't summaries, with one for each tensor along their last dimension."""
    rows, starts = _members(scopes)
    reduced: Floats = how.reduceat(numbers[..., rows], starts, -1)
    return reduced
