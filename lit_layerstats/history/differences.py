"""The rows of two histories side by side: how far apart they are, and which absences are differences.

The runs are A and B. A *side* is 0 for A and 1 for B, so the other run's is `1 - side`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from lit_layerstats._scopes import MODULE
from lit_layerstats.history.format import COLLECTOR_SOURCES, HISTOGRAM_STATISTICS, LABELS, OWN_SCALARS
from lit_layerstats.history.frames import (
    OUTPUT_SOURCES,
    Catalog,
    Flags,
    Floats,
    Ints,
    Series,
    latest_rows,
    read_scalars,
    read_table,
    steps_by_source,
    union,
)
from lit_layerstats.history.reader import Reader, Selection

# A finding may add these sources at a step of which nothing else is kept.
_MAY_BE_CITED = (*COLLECTOR_SOURCES, "attn", "routing")
# Every sampled step reads these. Where one has no value at all, no gradient came, or no optimizer stepped.
_READ_AT_EVERY_SAMPLE = ("act_grad", "grad", "update")
# These are worked out from the weights, and are left out for a large matrix or after a resume.
_FROM_THE_WEIGHTS = ("spectrum", "drift")

# Rounding moves these statistics far more than it moves the tensor, or they say no more than another does.
_EXACT_ONLY = {"std", "absmax", "norm_l1", "norm_l2", "kurtosis", "zero_frac", *HISTOGRAM_STATISTICS}
# These lie within a few units of 0, where a relative gap means nothing.
_NEAR_ZERO = ("_frac", "load", "load_max", "similarity", "entropy", "entropy_min", "logit_max", "log_z")
# The statistic that a gap is relative to, where that isn't the same one.
_SCALES = {"mean": "rms", "min": "absmax", "max": "absmax"}
# A gradient that is under this fraction of `rtol`, beside the model's, is rounding noise.
_NOISE = 1e-2
# A history of version 0.1 has more digits of a single tensor's sums than a later one.
_STORED_ROUNDING = 2.0**-24
_ROWS_AT_ONCE = 150_000


class ComparedRun:
    """What a history held when it was first looked at. All steps are numbered as run A numbers them."""

    def __init__(self, reader: Reader, shift: int) -> None:
        """`shift` is what the run's own number for a step is over A's."""
        self.reader = reader
        self.shift = shift
        self.about = reader.about()
        self.scalars = {name: (steps - shift, values) for name, (steps, values) in read_scalars(reader).items()}
        tables = reader.tables(Selection(details=("global", "layer"), statistics=()))
        self._by_source = {source: steps - shift for source, steps in steps_by_source(tables).items()}
        self.samples = union(self._by_source.values())
        self._whole_samples = union(steps for source, steps in self._by_source.items() if source not in _MAY_BE_CITED)
        self._with_scalars = union(self.scalars[name][0] for name in OWN_SCALARS if name in self.scalars)
        self._resumes = np.sort([end - shift for _, end in reader.abouts()])

    @property
    def has_failed(self) -> bool:
        return self.about.state == "failed"

    @cached_property
    def last_step(self) -> int:
        """The last step that it surely finished. An exception may have cut the last that it stored short."""
        stored = np.union1d(self.samples, self._with_scalars)
        if not len(stored):
            return (self.about.first_step or 0) - self.shift - 1
        last = int(stored[-1])
        has_loss = "loss" in self.scalars and last in self.scalars["loss"][0]
        has_gradients = any(last in self._by_source.get(source, ()) for source in ("grad", "update"))
        is_whole = has_loss and (has_gradients or last not in self.samples)
        return last - 1 if self.has_failed and not is_whole else last

    @property
    def first_step_not_taken(self) -> float:
        """A history without a scalar for each step shows only that the run ended before its next sample."""
        if len(self._with_scalars) or self.has_failed or not len(self.samples):
            return self.last_step + 1
        if len(self.samples) == 1:
            return math.inf
        return self.last_step + int(np.diff(self.samples).max())

    def has_sampled(self, source: str, steps: Ints) -> Flags:
        """Whether it read the source at each of the steps, be it in vain. A resume may have changed its sources."""
        filled = self._by_source.get(source, np.zeros(0, np.int64))
        if source not in _READ_AT_EVERY_SAMPLE:
            return np.isin(steps, filled)
        attempts = np.searchsorted(self._resumes, steps, "right")
        attempts_with_it = np.searchsorted(self._resumes, filled, "right")
        return np.isin(steps, self._whole_samples) & np.isin(attempts, attempts_with_it)


@dataclass(frozen=True)
class Rows:
    """Of one run. Arrays have an entry for each step and series, in the order of steps."""

    steps: Ints
    series: Ints
    """Indices in the catalog."""
    values: dict[str, Floats]

    def take(self, rows: Ints | Flags) -> "Rows":
        return Rows(self.steps[rows], self.series[rows], {name: column[rows] for name, column in self.values.items()})

    def without(self, rows: Ints) -> "Rows":
        return self.take(np.delete(np.arange(len(self.steps)), rows))


@dataclass(frozen=True)
class Pairs:
    """Arrays have an entry for each step and series that both runs have, in the order of steps."""

    steps: Ints
    series: Ints
    """Indices in the catalog."""
    a: dict[str, Floats]
    b: dict[str, Floats]
    alone: tuple[Rows, Rows]
    """What only A has at these steps, and what only B has."""


class Pairing:
    """Reads both runs a few steps at a time, and pairs their rows."""

    def __init__(self, runs: tuple[ComparedRun, ComparedRun]) -> None:
        self.runs = runs
        self.catalog = Catalog()
        self.seen: tuple[set[int], set[int]] = set(), set()
        """For each side, the series that it has shown at the steps that the runs share."""

    def pairs(self, steps: Ints) -> Iterator[Pairs]:
        start = 0
        count = 1
        while start < len(steps):
            chosen = steps[start : start + count]
            start += count
            a, rows_read_of_a = self._read(0, chosen)
            b, rows_read_of_b = self._read(1, chosen)
            # A run that samples more often has more rows in the same span.
            fitting = _ROWS_AT_ONCE * count // max(1, rows_read_of_a, rows_read_of_b)
            count = max(1, min(4 * count, fitting))

            size = len(self.catalog.series)
            _, in_a, in_b = np.intersect1d(
                a.steps * size + a.series, b.steps * size + b.series, assume_unique=True, return_indices=True
            )
            shared = a.take(in_a)
            yield Pairs(
                steps=shared.steps,
                series=shared.series,
                a=shared.values,
                b=b.take(in_b).values,
                alone=(a.without(in_a), b.without(in_b)),
            )

    def _read(self, side: int, steps: Ints) -> tuple[Rows, int]:
        """The run's rows at these steps, and how many it had to read for them."""
        run = self.runs[side]
        span = int(steps[0]) + run.shift, int(steps[-1]) + run.shift
        table = read_table(run.reader, Selection(steps=span), ["size"])
        rows = latest_rows(table, ("source", "scope"))
        row_steps = table["step"].to_numpy()[rows] - run.shift
        series = self.catalog.indices(table)[rows]
        is_compared = np.array([each.source not in COLLECTOR_SOURCES for each in self.catalog.series], np.bool_)
        kept = np.isin(row_steps, steps) & is_compared[series]
        self.seen[side].update(np.unique(series[kept]).tolist())
        values = {name: table[name].to_numpy()[rows[kept]] for name in table.column_names if name not in LABELS}
        return Rows(row_steps[kept], series[kept], values), len(table)


def largest_gaps(pairs: Pairs, series: list[Series], rtol: float) -> tuple[Floats, Ints, list[str]]:
    """For each pair its largest gap and the index of that statistic, and then the statistics' names."""
    names = [name for name in pairs.a if name in pairs.b and name != "size"]
    if rtol:
        names = [name for name in names if name not in _EXACT_ONLY]
    if not names:
        return np.zeros(len(pairs.steps)), np.zeros(len(pairs.steps), np.int64), ["size"]
    names.sort(key=lambda name: name != "rms")
    is_bias = np.array([each.component == "bias" for each in series])[pairs.series]
    is_tensor = np.array([each.detail == "tensor" for each in series])[pairs.series]
    gaps = np.zeros((len(names), len(pairs.steps)))
    for index, name in enumerate(names):
        a, b = pairs.a[name], pairs.b[name]
        gap = relative_gap(a, b, _scale(pairs, name))
        gap[is_tensor & (gap < _STORED_ROUNDING)] = 0
        if name == "nonfinite_frac":
            gap[(a > 0) != (b > 0)] = np.inf
        # A third of a fused attention's bias has no true gradient, and Adam turns the noise in it into steps.
        if name == "mean" and rtol:
            gap[is_bias] = 0
        gaps[index] = gap
    # `rms` is the easiest to read, so it is named wherever it shows about as much as any other.
    chosen = np.where((gaps[0] > rtol) & (gaps[0] >= gaps.max(0) / 3), 0, gaps.argmax(0))
    return np.take_along_axis(gaps, chosen[None], 0)[0], chosen, names


def relative_gap(a: Floats, b: Floats, scale: Floats) -> Floats:
    """0 where either is missing."""
    with np.errstate(all="ignore"):
        return np.where((a == b) | np.isnan(a) | np.isnan(b), 0.0, np.nan_to_num(abs(a - b) / scale, nan=np.inf))


def is_noise(pairs: Pairs, series: list[Series], rtol: float) -> Flags:
    """The rows of a tensor whose gradient is 0 in theory, like a key's bias or a bias before a batch norm."""
    is_gradient = np.array([each.source == "grad" for each in series])[pairs.series]
    is_model = is_gradient & np.array([each.scope == "model" for each in series])[pairs.series]
    if not is_model.any() or "rms" not in pairs.a or "rms" not in pairs.b:
        return np.zeros(len(pairs.steps), np.bool_)
    larger_rms = np.maximum(pairs.a["rms"], pairs.b["rms"])
    smaller_rms = np.minimum(pairs.a["rms"], pairs.b["rms"])
    model_rms = np.interp(pairs.steps, pairs.steps[is_model], smaller_rms[is_model])
    is_tiny = is_gradient & (larger_rms < _NOISE * min(rtol, 0.1) * model_rms)
    is_rounding = is_tiny & (larger_rms > 0)
    # A tensor that never has more than noise for a gradient has noise for its updates and weights too.
    ever_rounding = np.unique(pairs.series[is_rounding])
    ever_real = np.unique(pairs.series[is_gradient & ~is_tiny])
    noisy_scopes = {series[index].scope for index in np.setdiff1d(ever_rounding, ever_real).tolist()}
    is_noisy_series = np.array([each.scope in noisy_scopes and each.source not in OUTPUT_SOURCES for each in series])
    found: Flags = is_noisy_series[pairs.series] | is_rounding
    return found


def holds_other_tensors(pairs: Pairs, series: list[Series]) -> Flags:
    """The rows of a pool that has more tensors or layers in one run than in the other."""
    is_pool = np.array([_is_pool(each) for each in series])[pairs.series]
    found: Flags = is_pool & (pairs.a["size"] != pairs.b["size"])
    return found


def is_estimate(pairs: Pairs, series: list[Series], *, are_sharded_alike: bool) -> Flags:
    """The rows that may have been estimated from other elements in the one run than in the other."""
    source = np.array([each.source for each in series])[pairs.series]
    in_a = _has_rms_but_no_max(pairs.a, len(source))
    in_b = _has_rms_but_no_max(pairs.b, len(source))
    is_update: Flags = source == "update"
    is_drift: Flags = source == "drift"
    if are_sharded_alike:
        return is_update & (in_a ^ in_b)
    return (is_update & (in_a | in_b)) | is_drift


def unsampled(pairs: Pairs, side: int, pairing: Pairing) -> Flags:
    """Of the rows that only `side` has, those of a source that the other run didn't read at their step."""
    rows = pairs.alone[side]
    other_run = pairing.runs[1 - side]
    sources = np.array([each.source for each in pairing.catalog.series])[rows.series]
    found = np.zeros(len(sources), np.bool_)
    for source in np.unique(sources).tolist():
        is_of_source = sources == source
        found[is_of_source] = ~other_run.has_sampled(source, rows.steps[is_of_source])
    return found


def excuses(pairs: Pairs, side: int, pairing: Pairing) -> Iterator[tuple[str, Flags]]:
    """Each reason for which rows that only `side` has are no difference, with the rows that it holds for."""
    series = pairing.catalog.series
    rows = pairs.alone[side]
    other = "AB"[1 - side]
    is_new = _is_unknown_to(1 - side, rows, pairing)
    is_module = np.array([each.scope.startswith(MODULE) for each in series])[rows.series]
    yield f"modules that {other} gives no scope", is_new & is_module

    is_derived = np.array([each.source in _FROM_THE_WEIGHTS for each in series])[rows.series]
    yield f"values that couldn't be read in {other}", (is_derived & ~is_new) | _ran_unseen(pairs, side, series)

    other_rows = pairs.alone[1 - side]
    new_in_other = other_rows.take(_is_unknown_to(side, other_rows, pairing))
    is_renamed = np.zeros(len(rows.steps), np.bool_)
    is_renamed[is_new] = _has_as_many_tensor_elements(rows.take(is_new), new_in_other, series)
    yield f"scopes that {other} has under other names", is_renamed


def _scale(pairs: Pairs, statistic: str) -> Floats:
    """What the gaps of a statistic are relative to."""
    name = _SCALES.get(statistic, statistic)
    if name not in pairs.a or name not in pairs.b:
        name = statistic
    floor = 1.0 if statistic.endswith(_NEAR_ZERO) else 0.0
    return np.fmax(np.fmax(abs(pairs.a[name]), abs(pairs.b[name])), floor)


def _is_pool(series: Series) -> bool:
    if series.source == "recorded":
        return False
    return series.detail == "global" or (series.detail == "layer" and series.source not in OUTPUT_SOURCES)


def _has_rms_but_no_max(values: dict[str, Floats], count: int) -> Flags:
    """That is how an estimate is stored: some of a tensor's elements say nothing of its extremes."""
    greatest = values.get("max", np.full(count, np.nan))
    found: Flags = np.isnan(greatest) & (values.get("rms", 0) >= 0)
    return found


def _is_unknown_to(side: int, rows: Rows, pairing: Pairing) -> Flags:
    """The rows whose scopes that run doesn't have for any source."""
    series = pairing.catalog.series
    run = pairing.runs[side]
    known = {*run.about.paths, *(series[index].scope for index in pairing.seen[side])}
    known |= {scope.partition("/")[0] for scope in known}
    found: Flags = np.array([each.scope not in known for each in series])[rows.series]
    return found


def _ran_unseen(pairs: Pairs, side: int, series: list[Series]) -> Flags:
    """The outputs of modules that have a gradient in the other run: they ran there too, as in compiled code."""
    rows = pairs.alone[side]
    other_steps = np.concatenate([pairs.steps, pairs.alone[1 - side].steps])
    other_series = np.concatenate([pairs.series, pairs.alone[1 - side].series])
    gradients = {index: f"{each.scope}/" for index, each in enumerate(series) if each.source == "grad"}
    found = np.zeros(len(rows.steps), np.bool_)
    for index in np.unique(rows.series).tolist():
        output = series[index]
        if output.source not in OUTPUT_SOURCES or output.source == "recorded":
            continue
        # A head or an expert has no tensors under its own name, so those of its sublayer count.
        module = "model" if output.scope.startswith("global_") else "/".join(output.scope.split("/")[:2])
        inside = [gradient for gradient, scope in gradients.items() if scope.startswith(f"{module}/")]
        steps_with_gradient = other_steps[np.isin(other_series, inside)]
        is_of_output = rows.series == index
        found[is_of_output] = np.isin(rows.steps[is_of_output], steps_with_gradient)
    return found


def _has_as_many_tensor_elements(rows: Rows, others: Rows, series: list[Series]) -> Flags:
    """Whether the single tensors among `others` are as large in all as those among `rows`, at a row's step and source.

    That is what a renamed, fused or split parameter leaves. Its values still count in its layer and in the model.
    """
    sources = np.array([each.source for each in series])
    is_tensor = np.array([each.detail == "tensor" for each in series])
    keys = pd.MultiIndex.from_arrays([rows.steps, sources[rows.series]])

    def elements_in(counted: Rows) -> Floats:
        sizes = pd.Series(counted.values["size"] * is_tensor[counted.series])
        totals = sizes.groupby([counted.steps, sources[counted.series]]).sum()
        return totals.reindex(keys).to_numpy()

    elements = elements_in(rows)
    found: Flags = (elements == elements_in(others)) & (elements > 0)
    return found
