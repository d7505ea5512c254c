"""A run's statistics as grids of scopes by columns, thinned so that what stands out survives.

A page has room for only so many numbers. So in a long run each *column* of a grid stands for several samples, and a
cell shows the one value of them that stands out most. The page gets the arrays packed as base64.
"""

import base64
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_layerstats.history.comparison import Difference
from lit_layerstats.history.format import LABELS, STATISTICS
from lit_layerstats.history.frames import Catalog, Floats, Ints, Series, steps_by_source
from lit_layerstats.history.reader import Reader, Selection, Steps

_MOST_COLUMNS = 2500
_FEWEST_COLUMNS = 8
# With fewer columns than this, single tensors give up the statistics that say least.
_FEW_COLUMNS = 48
_SECONDARY = frozenset(STATISTICS) - {"rms", "ratio", "absmax", "nonfinite_frac"}
# A value and the offset of its step.
_CELL_BYTES = 6
# The samples around a finding or a parting that get a column each, the most needed first.
_AROUND_A_LANDMARK = (0, -1, 1, -2, -3, 2)
# So many columns are set aside for single samples, so that the others are the same with them and without.
_SPARE_COLUMNS = 16
# The two values that a cell of a thinned grid keeps.
_LEAST = 0
_GREATEST = 1

Packed = tuple[str, str]
"""The name of a JavaScript typed array without its "Array", and its bytes in base64."""


@dataclass(frozen=True)
class Survey:
    """What a history holds, without the values."""

    catalog: Catalog
    steps: dict[str, Ints]
    statistics: dict[str, list[str]]
    """Like `steps`, by source."""

    @classmethod
    def of(cls, reader: Reader, span: Steps) -> "Survey":
        catalog = Catalog()
        steps = steps_by_source(reader.tables(Selection(steps=span, statistics=())), catalog)
        statistics = {}
        for source, sampled in steps.items():
            measured: set[str] = set()
            for table in reader.tables(Selection(steps=(sampled[0], sampled[0]), sources=[source])):
                measured.update(name for name, values in columns_of(table).items() if not np.isnan(values).all())
            statistics[source] = list(measured)
        return cls(catalog, steps, statistics)

    def shared_with(self, other: "Survey", shift: int) -> "Survey":
        """Only the steps that both have. `shift` is what the other's number for a step is over this one's."""
        shared = {
            source: np.intersect1d(steps, other.steps[source] - shift)
            for source, steps in self.steps.items()
            if source in other.steps
        }
        return replace(self, steps={source: steps for source, steps in shared.items() if len(steps)})


@dataclass(frozen=True)
class Landmarks:
    """What the page's words point to, so that thinning must spare it."""

    findings: tuple[int, ...] = ()
    """Their steps."""
    partings: tuple[Difference, ...] = ()
    """Where the run first differs from each that it is compared with, by its own step numbers."""

    def column_starts(self, steps: Ints, most: int, around: Sequence[int] = (0,)) -> Ints:
        """The index among `steps` of the first sample of each of about `most` columns.

        The first sample, the last one and that of each parting get a column to themselves. So do the samples at the
        offsets `around` a finding or a parting, as far as there is room.
        """
        count = len(steps)
        if count <= most:
            return np.arange(count)
        partings = np.searchsorted(steps, [parting.step for parting in self.partings]).tolist()
        findings = np.searchsorted(steps, self.findings).tolist()
        wanted = [sample + offset for offset in around for sample in findings + partings]
        singles = np.array([0, count - 1, *partings, *wanted[: most // 8]])
        evenly = np.linspace(0, count, most - min(most // 8, _SPARE_COLUMNS), endpoint=False).astype(np.int64)
        edges = np.concatenate([evenly, singles, singles + 1])
        return np.unique(edges[(edges >= 0) & (edges < count)])


class _GridKey(NamedTuple):
    source: str
    of_tensors: bool

    @classmethod
    def of(cls, series: Series) -> "_GridKey":
        return cls(series.source, of_tensors=series.detail == "tensor")


class Grids:
    """A run's grids. Each source has one for its single tensors, and one with more columns for its other scopes."""

    def __init__(self, survey: Survey, room: int, landmarks: Landmarks, *, is_capped: bool) -> None:
        """`room` is in bytes. `is_capped` limits the columns in any case."""
        self.note = ""
        """What had to be left out, if anything."""
        self._survey = survey
        self._partings = landmarks.partings
        self._left_out_of_tensors: frozenset[str] = frozenset()
        self._rows: dict[_GridKey, dict[str, int]] = defaultdict(dict)
        for series in survey.catalog.series:
            if series.source in survey.steps:
                rows = self._rows[_GridKey.of(series)]
                rows[series.scope] = len(rows)

        longest = max(map(len, survey.steps.values()), default=0)
        most = min(longest, _MOST_COLUMNS) if is_capped else longest
        cells_per_column = self._cells_per_column(of_tensors=False) + self._cells_per_column(of_tensors=True)
        self._is_narrow = 8 * most * cells_per_column > room
        scope_columns, tensor_columns = self._divide_room(room // _CELL_BYTES, most)
        self.has_all_tensors = tensor_columns > 0
        if not self.has_all_tensors:
            self._leave_out_tensors()
            tensor_columns = scope_columns

        self._grids: dict[_GridKey, Grid] = {}
        for key, rows in self._rows.items():
            steps = survey.steps[key.source]
            if key.of_tensors:
                starts = landmarks.column_starts(steps, tensor_columns)
            else:
                starts = landmarks.column_starts(steps, scope_columns, _AROUND_A_LANDMARK)
            self._grids[key] = Grid(len(rows), steps, starts)

    def add(self, series: Sequence[Series], indices: Ints, steps: Ints, values: Mapping[str, Floats]) -> None:
        """`indices` says which of `series` each value is of. Series that the survey didn't find are passed over."""
        keys = [_GridKey.of(each) for each in series]
        rows = np.array([self._rows.get(key, {}).get(each.scope, -1) for key, each in zip(keys, series, strict=True)])
        for key, grid in self._grids.items():
            is_in_grid = np.array([other == key for other in keys]) & (rows >= 0)
            chosen = np.flatnonzero(is_in_grid[indices])
            if len(chosen):
                left_out = self._left_out(key)
                kept = {name: column[chosen] for name, column in values.items() if name not in left_out}
                grid.add(rows[indices[chosen]], steps[chosen], kept)

    def encode(self) -> Iterator[dict[str, Any]]:
        """Each grid is let go once it is encoded."""
        for key in list(self._grids):
            encoded = self._grids.pop(key).encode(is_narrow=self._is_narrow)
            yield {"source": key.source, "scopes": list(self._rows[key]), **encoded}

    def _left_out(self, key: _GridKey) -> frozenset[str]:
        return self._left_out_of_tensors if key.of_tensors else frozenset()

    def _leave_out_tensors(self) -> None:
        """All but those in which runs part."""
        self._rows = {key: rows for key, rows in self._rows.items() if not key.of_tensors}
        partings = {(parting.source, parting.scope) for parting in self._partings}
        for series in self._survey.catalog.series:
            is_parting = (series.source, series.scope) in partings
            if is_parting and series.detail == "tensor" and series.source in self._survey.steps:
                rows = self._rows.setdefault(_GridKey.of(series), {})
                rows[series.scope] = len(rows)

    def _cells_per_column(self, *, of_tensors: bool) -> int:
        cells = 0
        for key, rows in self._rows.items():
            if key.of_tensors == of_tensors:
                statistics = set(self._survey.statistics[key.source]) - self._left_out(key)
                cells += len(rows) * len(statistics)
        return max(1, cells)

    def _divide_room(self, cells: int, most: int) -> tuple[int, int]:
        """The number of columns for the coarser scopes, and that for single tensors, each at most `most`."""
        per_scope_column = self._cells_per_column(of_tensors=False)
        per_tensor_column = self._cells_per_column(of_tensors=True)
        for_scopes = max(0.4 * cells, cells - most * per_tensor_column)
        scope_columns = min(most, max(_FEWEST_COLUMNS, int(for_scopes) // per_scope_column))
        for_tensors = cells - scope_columns * per_scope_column

        has_tensors = any(key.of_tensors for key in self._rows)
        if has_tensors and for_tensors // per_tensor_column < min(most, _FEW_COLUMNS):
            self._left_out_of_tensors = _SECONDARY - {parting.statistic for parting in self._partings}
            self.note = "single tensors have only their main statistics"
            per_tensor_column = self._cells_per_column(of_tensors=True)
            if for_tensors // per_tensor_column < min(most, _FEWEST_COLUMNS):
                self.note = "single tensors are left out"
                return scope_columns, 0
        return scope_columns, max(0, min(most, for_tensors // per_tensor_column))


class Grid:
    """For each statistic, row and column, the least and the greatest value so far, with their steps.

    A step is kept as its *offset* from its column's first. A grid that isn't thinned has just one value in a cell.
    """

    def __init__(self, rows: int, steps: Ints, starts: Ints) -> None:
        """`starts` has the index among `steps` of each column's first sample."""
        self._rows = rows
        self._steps = steps
        self._starts = starts
        self._is_thinned = len(starts) < len(steps)
        self._values: dict[str, Floats] = {}
        self._offsets: dict[str, Ints] = {}

    def add(self, rows: Ints, steps: Ints, values: Mapping[str, Floats]) -> None:
        """NaN stands for no value. Steps that the grid wasn't made for are passed over."""
        samples = np.searchsorted(self._steps, steps).clip(max=len(self._steps) - 1)
        columns = np.searchsorted(self._starts, samples, "right") - 1
        cells = rows * len(self._starts) + columns
        offsets = steps - self._steps[self._starts[columns]]

        order = np.flatnonzero(self._steps[samples] == steps)
        order = order[np.argsort(cells[order], kind="stable")]
        cells = cells[order]
        offsets = offsets[order]
        firsts = np.flatnonzero(np.diff(cells, prepend=-1))
        for name, column in values.items():
            ordered = column[order]
            if np.isnan(ordered).all():
                continue
            if name not in self._values:
                shape = (2 if self._is_thinned else 1, self._rows * len(self._starts))
                self._values[name] = np.full(shape, np.nan)
                self._offsets[name] = np.zeros(shape, np.int64)
            if self._is_thinned:
                # The least value is the greatest of the negated ones.
                for side, sign in ((_LEAST, -1), (_GREATEST, 1)):
                    found, found_offsets = _greatest(sign * ordered, offsets, firsts)
                    self._keep(name, side, sign, cells[firsts], found, found_offsets)
            else:
                self._values[name][0, cells] = ordered

    def encode(self, *, is_narrow: bool) -> dict[str, Any]:
        """Each cell has the value that stands out most. With `is_narrow` it is a float32 where that can be."""
        statistics = {}
        for name, values in self._values.items():
            if self._is_thinned:
                sides = _outstanding(name, values.reshape(2, self._rows, len(self._starts))).ravel()
                cells = sides, np.arange(values.shape[1])
                shown = values[cells]
                offsets = pack_whole(self._offsets[name][cells])
            else:
                shown = values[0]
                offsets = None
            statistics[name] = {"values": _pack_narrow(shown) if is_narrow else pack(shown), "offsets": offsets}
        return {**_encode_columns(self._steps, self._starts), "statistics": statistics}

    def _keep(self, name: str, side: int, sign: int, cells: Ints, found: Floats, offsets: Ints) -> None:
        """Of the held value and the found one, both times `sign`, the greater stays. Of equal ones, the earlier."""
        held = sign * self._values[name][side, cells]
        is_earlier = offsets < self._offsets[name][side, cells]
        wins = (found > held) | np.isnan(held) | ((found == held) & is_earlier)
        self._values[name][side, cells[wins]] = sign * found[wins]
        self._offsets[name][side, cells[wins]] = offsets[wins]


def encode_scalar(steps: Ints, values: Floats, starts: Ints) -> dict[str, Any]:
    """As a grid of one row. A column of several steps stands once for each extreme, so a noisy curve keeps its width.

    In a grid NaN is no value, so `nonfinite_frac` tells which values were measured as NaN or infinite.
    """
    ranked = np.where(np.isnan(values), np.inf, values)
    samples = np.arange(len(steps))
    shown = np.union1d(_greatest(-ranked, samples, starts)[1], _greatest(ranked, samples, starts)[1])
    columns = np.searchsorted(starts, shown, "right") - 1
    offsets = pack_whole(steps[shown] - steps[starts[columns]]) if len(starts) < len(steps) else None
    statistics = {"value": {"values": pack(values[shown]), "offsets": offsets}}
    is_nonfinite = ~np.isfinite(values[shown])
    if is_nonfinite.any():
        statistics["nonfinite_frac"] = {"values": pack(is_nonfinite.astype(np.float32)), "offsets": offsets}
    return {**_encode_columns(steps, starts, columns), "statistics": statistics}


def columns_of(table: pa.Table) -> dict[str, Floats]:
    """The statistics that the page can draw."""
    return {name: table[name].to_numpy() for name in table.column_names if name not in (*LABELS, "size")}


def pack(array: NDArray[Any]) -> Packed:
    little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return array.dtype.name.capitalize(), base64.b64encode(little_endian.tobytes()).decode()


def pack_whole(numbers: Ints) -> Packed:
    """In as few bytes as the largest takes."""
    largest = numbers.max(initial=0)
    is_small = numbers.min(initial=0) >= 0 and largest < 2**32
    return pack(numbers.astype(np.min_scalar_type(largest) if is_small else np.float64))


def _encode_columns(steps: Ints, starts: Ints, columns: Ints | slice = slice(None)) -> dict[str, Packed]:
    """The first step, the last step and the number of samples of each of the columns."""
    ends = np.append(starts[1:], len(steps))
    arrays = {"firsts": steps[starts], "lasts": steps[ends - 1], "counts": ends - starts}
    return {name: pack_whole(array[columns]) for name, array in arrays.items()}


def _pack_narrow(values: Floats) -> Packed:
    """As float32, unless a value is outside its range."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    limits = np.finfo(np.float32)
    fits = magnitudes.max(initial=1) <= limits.max and magnitudes.min(initial=1) >= limits.tiny
    return pack(values.astype(np.float32) if fits else values)


def _greatest(values: Floats, offsets: Ints, firsts: Ints) -> tuple[Floats, Ints]:
    """Of each stretch that begins at one of `firsts`, the greatest value and the earliest offset that has it."""
    greatest = np.fmax.reduceat(values, firsts)
    is_beaten = values != np.repeat(greatest, np.diff(firsts, append=len(values)))
    earliest = np.minimum.reduceat(np.where(is_beaten, np.iinfo(np.int64).max, offsets), firsts)
    return greatest, np.where(np.isnan(greatest), 0, earliest)


def _outstanding(name: str, extremes: Floats) -> Ints:
    """For each cell, which of its two values is further from the neighbouring columns."""
    if name == "nonfinite_frac":
        return np.full(extremes.shape[1:], _GREATEST, np.int64)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # Of columns with no value.
        # A magnitude is judged by its factor, so that a dip counts as much as a spike.
        is_magnitude = np.nanmin(extremes[_LEAST], axis=1, keepdims=True) > 0
        low, high = np.where(is_magnitude, np.log(extremes), extremes)
        padded = np.pad(low / 2 + high / 2, ((0, 0), (2, 2)), mode="reflect")
        usual = np.nanmedian(np.lib.stride_tricks.sliding_window_view(padded, 5, axis=1), axis=2)
        return np.where(usual - low > high - usual, _LEAST, _GREATEST)
