"""Walks through two histories side by side, in the order in which a step computes things.

differences.py says which rows differ. This file finds the difference that came first, since the others follow from it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from enum import IntEnum

import numpy as np
import pandas as pd

from lit_layerstats._scopes import MODULE, OUTER_DEPTHS, is_within
from lit_layerstats.history import differences
from lit_layerstats.history.comparison import LENGTH, Comparison, Difference, some_of
from lit_layerstats.history.differences import ComparedRun, Pairing, Pairs
from lit_layerstats.history.format import About, differing_settings, merge_orders
from lit_layerstats.history.frames import Catalog, Flags, Ints, Series
from lit_layerstats.history.reader import Reader

# Why rows were left out of a comparison.
_NOISE = "tensors whose gradient is rounding noise in both runs"
_POOLS = "scopes that hold more in one run than in the other"
_ESTIMATES = "estimates that may rest on other elements in the one run than in the other"
_STATES = {"failed": "ended in an exception", "running": "is still going, or was killed"}


def compare(a: Reader, b: Reader, rtol: float, *, overlap: bool = False) -> Comparison:
    shift = step_shift(a.about(), b.about())
    runs = ComparedRun(a, 0), ComparedRun(b, shift)
    cut = min((run.last_step + 1 for run in runs if run.has_failed), default=math.inf)
    samples = [run.samples[run.samples < cut] for run in runs]
    pairing = Pairing(runs)
    walk = _Walk(pairing, rtol)
    for pairs in pairing.pairs(np.intersect1d(samples[0], samples[1])):
        walk.add(pairs)

    first_loss, losses = _first_of_scalar("loss", runs, cut, rtol)
    first_lr, _ = _first_of_scalar("lr", runs, cut, rtol)
    ending = None if overlap else _earlier_end(runs)
    start = runs[0].about.first_step or 0
    has_no_step = any(run.last_step < start for run in runs)
    if not walk.steps and not losses and not (ending and has_no_step):
        raise ValueError(_no_overlap(runs))

    firsts = [first for first in (walk.first, first_loss, first_lr) if first is not None]
    firsts.sort(key=lambda first: (first.step, _Phase.of(first.source)))
    if walk.first is not None and walk.first.step > firsts[0].step and walk.first.step - 1 not in walk.steps:
        # By the next sample a difference has spread, and the first layer that it shows in may be innocent.
        firsts.remove(walk.first)
    if ending is not None:
        firsts.append(ending)
    last_agreement = None
    unsampled = None
    if firsts:
        last_agreement = max((step for step in walk.steps if step < firsts[0].step), default=None)
        unsampled = _unsampled(firsts[0], start if last_agreement is None else last_agreement + 1, walk.steps)

    left_out = list(_unmatched(samples, pairing))
    left_out += [f"{why} ({some_of(list(names))})" for why, names in walk.skipped.items()]
    if cut < math.inf:
        left_out.append(f"the steps from {cut} on, where an exception ended a run")
    if not losses:
        left_out.append("the losses, which aren't in both histories")
    if shift:
        left_out.append(f"B's step numbers, which are {shift:+} from A's because its loop counts so")
    stacks = {each.stack for each in pairing.catalog.series if each.layer is not None}
    if walk.first and len(stacks) > 1 and not any(run.about.order for run in runs):
        left_out.append(
            "the order in which the stacks of layers ran, which neither history has: they count as registered"
        )

    differing = differing_settings([run.about for run in runs])
    states = {"A": runs[0].about.state, "B": runs[1].about.state}
    return Comparison(
        first=next(iter(firsts), None),
        table=walk.table(),
        firsts=tuple(firsts),
        rtol=rtol,
        samples=len(walk.steps),
        losses=losses,
        last_agreement=last_agreement,
        unsampled=unsampled,
        left_out=tuple(left_out),
        hyperparameters={name: (in_a, in_b) for name, (in_a, in_b) in differing.items()},
        unfinished={letter: _STATES[state] for letter, state in states.items() if state in _STATES},
    )


def step_shift(a: About, b: About) -> int:
    """What B's number for a step is over A's: some loops count from 0, and others from 1."""
    return 0 if a.first_step is None or b.first_step is None else b.first_step - a.first_step


class ForwardOrder:
    """Where each series stands in the forward pass.

    Layers, sublayers and modules stand in the order in which they gave their outputs, so each comes after all that is
    inside it. A layer that no run was seen to call stands after the one that is registered before it.
    """

    def __init__(self, catalog: Catalog, abouts: Sequence[About]) -> None:
        self._series = catalog.series
        self._paths = _paths_of(abouts)
        self._registered = catalog.top_scopes()
        order: list[str] = []
        for about in abouts:
            order = merge_orders(order, about.order)
        order = merge_orders(order, [scope for scope in self._registered if scope not in OUTER_DEPTHS])
        self._positions = {scope: position for position, scope in enumerate(order)}

    def depths(self) -> dict[str, int]:
        """Each layer's and outer scope's depth, from the input to the output."""
        scopes = sorted(self._registered, key=lambda scope: (OUTER_DEPTHS.get(scope, 0), self._positions.get(scope, 0)))
        return {scope: depth for depth, scope in enumerate(scopes)}

    def earliest(self, gaps: Mapping[int, float], alone: Collection[int]) -> int:
        """Of the series that differ at one step, the finest of those that were computed first.

        `gaps` is by index in the catalog. `alone` are the indices of those that only one run has.
        """
        phases = {index: _Phase.of(self._series[index].source) for index in gaps}
        phase = min(phases.values())
        indices = [index for index in gaps if phases[index] == phase]
        if phase == _Phase.FORWARD:
            return self._first_in_forward(indices, gaps)
        if phase == _Phase.BACKWARD:
            return self._first_in_backward(indices, alone)

        # All tensors are stepped at once, so the one that says most is taken.
        def clarity(index: int) -> tuple[float, ...]:
            series = self._series[index]
            return series.source != "spectrum", _fineness(series), gaps[index]

        return max(indices, key=clarity)

    def _first_in_forward(self, indices: list[int], gaps: Mapping[int, float]) -> int:
        positions = self._known_positions(indices, self._position)
        if positions:
            first_unit = _unit_of(self._series[min(positions, key=positions.__getitem__)])
            indices = [index for index in indices if _unit_of(self._series[index]) == first_unit]
        attention_differs = any(self._series[index].component == "attention" for index in indices)

        def order(index: int) -> tuple[float, ...]:
            series = self._series[index]
            # Attention and routing come before the output of their own sublayer, and not of another.
            if series.source in ("attn", "routing"):
                is_first = series.source == "attn" or not attention_differs
                return (0 if is_first else 2), -_fineness(series), -gaps[index]
            return 1, -_fineness(series), positions.get(index, math.inf), index

        return min(indices, key=order)

    def _first_in_backward(self, indices: list[int], alone: Collection[int]) -> int:
        # A pool of gradients may reach over the whole pass, so its tensors stand for it.
        pools = {i for i in indices if self._series[i].source == "grad" and self._series[i].detail != "tensor"}
        indices = [index for index in indices if index not in pools] or indices
        positions = self._known_positions(indices, self._position_of_unit)
        if positions:
            last = max(positions.values())
            indices = [index for index, position in positions.items() if position == last]

        def order(index: int) -> tuple[float, ...]:
            series = self._series[index]
            position = self._positions.get(series.scope, 0)
            # Where a gradient is missing the graph was cut, which explains the layer's other differences.
            return index not in alone, series.source == "grad", -_fineness(series), -position, -index

        return min(indices, key=order)

    def _known_positions(self, indices: list[int], position_of: Callable[[Series], float | None]) -> dict[int, float]:
        positions = {index: position_of(self._series[index]) for index in indices}
        return {index: position for index, position in positions.items() if position is not None}

    def _position(self, series: Series) -> float | None:
        sublayer = "/".join(series.scope.split("/")[:2])
        return self._positions[sublayer] if sublayer in self._positions else self._position_of_unit(series)

    def _position_of_unit(self, series: Series) -> float | None:
        """None for a pool of several layers, and for a tensor of which nothing says when it is used."""
        unit = _unit_of(series)
        if unit not in OUTER_DEPTHS:
            return self._positions.get(unit)
        start, end = self._network_around(self._paths.get(series.scope))
        if unit == "embedding":
            return start - 0.5
        if unit == "other" and start != end:
            return None
        # After the layers of its network, and before that network's own output.
        return end - 0.5 / OUTER_DEPTHS[unit]

    def _network_around(self, path: str | None) -> tuple[int, int]:
        """The first and last position of the innermost module with a scope that holds a parameter, or of the model."""
        paths = {scope: self._paths[scope] for scope in self._positions if scope in self._paths}
        for scope, module in paths.items():
            if path is not None and scope.startswith(MODULE) and is_within(path, module):
                first = next(inner for inner in paths if is_within(paths[inner], module))
                return self._positions[first], self._positions[scope]
        return 0, len(self._positions)


class _Phase(IntEnum):
    """When a step computes a source."""

    FORWARD = 0
    LOSS = 1
    BACKWARD = 2
    OPTIMIZER_STATE = 3
    UPDATE = 4
    WEIGHTS = 5
    SCHEDULER = 6

    @classmethod
    def of(cls, source: str) -> "_Phase":
        match source:
            case "attn" | "routing" | "act" | "logits" | "recorded":
                return cls.FORWARD
            case "loss":
                return cls.LOSS
            case "act_grad" | "grad":
                return cls.BACKWARD
            case "update":
                return cls.UPDATE
            case "weight" | "effective" | "spectrum" | "drift":
                return cls.WEIGHTS
            case "lr":
                return cls.SCHEDULER
        return cls.OPTIMIZER_STATE


@dataclass(frozen=True)
class _Gaps:
    """Rows that were compared, in the order of steps."""

    steps: Ints
    series: Ints
    is_apart: Flags
    difference: Callable[[int], Difference]
    """Describes a row."""


class _Walk:
    """Goes through the pairs, and keeps the first difference, each series' latest gap, and what had to be skipped."""

    def __init__(self, pairing: Pairing, rtol: float) -> None:
        self.first: Difference | None = None
        self.steps: list[int] = []
        """Those at which something was compared."""
        self.skipped: dict[str, dict[str, None]] = defaultdict(dict)
        """For each reason, the names of what was skipped, as an ordered set."""
        self._pairing = pairing
        self._catalog = pairing.catalog
        self._rtol = rtol
        self._abouts = [run.about for run in pairing.runs]
        self._paths = _paths_of(self._abouts)
        self._are_sharded_alike = len({about.parallelism for about in self._abouts} - {None}) < 2
        self._latest: dict[int, Difference] = {}

    def add(self, pairs: Pairs) -> None:
        compared = [self._of_both(pairs)]
        compared += [self._of_one(pairs, side) for side in (0, 1) if len(pairs.alone[side].steps)]
        self.steps += np.unique(np.concatenate([gaps.steps for gaps in compared])).tolist()
        if self.first is None:
            self.first = self._first_of(compared)
        for gaps in compared:
            indices, from_the_end = np.unique(gaps.series[::-1], return_index=True)
            last_rows = len(gaps.series) - 1 - from_the_end
            for index, row in zip(indices.tolist(), last_rows.tolist(), strict=True):
                if index not in self._latest or self._latest[index].step < gaps.steps[row]:
                    self._latest[index] = gaps.difference(row)

    def table(self) -> pd.DataFrame:
        leading = ["scope", "path", "gap"]
        columns = [*leading, *(field.name for field in fields(Difference) if field.name not in leading)]
        frame = pd.DataFrame([asdict(each) for each in self._latest.values()], columns=columns)
        return frame.sort_values("gap", ascending=False, kind="stable").drop_duplicates("scope", ignore_index=True)

    def _of_both(self, pairs: Pairs) -> _Gaps:
        series = self._catalog.series
        is_kept = np.ones(len(pairs.steps), np.bool_)
        for why, is_skipped in (
            (_NOISE, differences.is_noise(pairs, series, self._rtol)),
            (_POOLS, differences.holds_other_tensors(pairs, series)),
            (_ESTIMATES, differences.is_estimate(pairs, series, are_sharded_alike=self._are_sharded_alike)),
        ):
            is_kept &= ~is_skipped
            self._skip(why, pairs.series[is_skipped])
        largest, chosen, names = differences.largest_gaps(pairs, series, self._rtol)
        rows = np.flatnonzero(is_kept)

        def difference(index: int) -> Difference:
            row = rows[index]
            name = names[chosen[row]]
            a, b = float(pairs.a[name][row]), float(pairs.b[name][row])
            return self._difference(pairs.steps[row], pairs.series[row], name, a, b, float(largest[row]))

        return _Gaps(pairs.steps[rows], pairs.series[rows], largest[rows] > self._rtol, difference)

    def _of_one(self, pairs: Pairs, side: int) -> _Gaps:
        """The values that only `side` has, though the other run sampled their source too."""
        is_kept = ~differences.unsampled(pairs, side, self._pairing)
        if is_kept.any():
            for why, is_excused in differences.excuses(pairs, side, self._pairing):
                self._skip(why, pairs.alone[side].series[is_kept & is_excused])
                is_kept &= ~is_excused
        rows = pairs.alone[side].take(is_kept)

        def difference(row: int) -> Difference:
            measured = [name for name, values in rows.values.items() if not np.isnan(values[row])]
            # `rms` is the easiest to read, and `size` says least.
            name = min(measured, key=lambda name: (name != "rms", name == "size"))
            value = float(rows.values[name][row])
            a, b = (value, None) if side == 0 else (None, value)
            return self._difference(rows.steps[row], rows.series[row], name, a, b, math.inf)

        return _Gaps(rows.steps, rows.series, np.ones(len(rows.steps), np.bool_), difference)

    def _first_of(self, compared: list[_Gaps]) -> Difference | None:
        steps_apart = np.concatenate([gaps.steps[gaps.is_apart] for gaps in compared])
        if not len(steps_apart):
            return None
        found = {}
        for gaps in compared:
            for row in np.flatnonzero(gaps.is_apart & (gaps.steps == steps_apart.min())).tolist():
                found[int(gaps.series[row])] = gaps.difference(row)
        alone = {index for index, each in found.items() if each.a is None or each.b is None}
        order = ForwardOrder(self._catalog, self._abouts)
        return found[order.earliest({index: each.gap for index, each in found.items()}, alone)]

    def _difference(self, step: int, index: int, name: str, a: float | None, b: float | None, gap: float) -> Difference:
        series = self._catalog.series[index]
        return Difference(int(step), series.source, series.scope, name, a, b, gap, self._paths.get(series.scope))

    def _skip(self, why: str, indices: Ints) -> None:
        for index in np.unique(indices).tolist():
            series = self._catalog.series[index]
            name = series.source if why is _ESTIMATES else series.scope
            self.skipped[why][name] = None


def _paths_of(abouts: Sequence[About]) -> dict[str, str]:
    """The parameter or module behind each scope, as the first run that has the scope calls it."""
    return {scope: path for about in reversed(abouts) for scope, path in about.paths.items()}


def _unit_of(series: Series) -> str:
    """The layer, outer scope or watched module that it belongs to."""
    return series.scope if series.scope.startswith(MODULE) else series.top_scope


def _fineness(series: Series) -> int:
    """0 for the whole model, and more the less of it a scope holds."""
    if series.detail == "global":
        return 0 if series.scope == "model" else 1
    if series.detail == "layer":
        return 2
    return 2 + series.scope.count("/")


def _first_of_scalar(
    name: str, runs: tuple[ComparedRun, ComparedRun], cut: float, rtol: float
) -> tuple[Difference | None, int]:
    """Its first difference before the step `cut`, and at how many steps it was compared."""
    if any(name not in run.scalars for run in runs):
        return None, 0
    steps_a, values_a = runs[0].scalars[name]
    steps_b, values_b = runs[1].scalars[name]
    steps, in_a, in_b = np.intersect1d(steps_a[steps_a < cut], steps_b, assume_unique=True, return_indices=True)
    a, b = values_a[in_a], values_b[in_b]
    # A loss that passes through 0 is judged beside its usual size.
    usual = np.median(np.nan_to_num(abs(a))) if name == "loss" and (a < 0).any() else 0.0
    gaps = differences.relative_gap(a, b, np.fmax(np.fmax(abs(a), abs(b)), usual))
    gaps[np.isfinite(a) != np.isfinite(b)] = np.inf
    apart = np.flatnonzero(gaps > rtol)
    if not len(apart):
        return None, len(steps)
    row = apart[0]
    first = Difference(
        step=int(steps[row]),
        source=name,
        scope="model",
        statistic=name,
        a=float(a[row]),
        b=float(b[row]),
        gap=float(gaps[row]),
    )
    return first, len(steps)


def _unsampled(first: Difference, since: int, samples: Collection[int]) -> tuple[int, int] | None:
    """The steps from `since` on in which the runs may have parted in a layer that nobody saw."""
    if first.source in ("lr", LENGTH):
        return None
    if first.source == "loss":
        return None if first.step in samples else (since, first.step)
    return (since, first.step - 1) if since < first.step else None


def _earlier_end(runs: tuple[ComparedRun, ComparedRun]) -> Difference | None:
    shorter, longer = sorted(runs, key=lambda run: run.last_step)
    if longer.last_step < shorter.first_step_not_taken:
        return None
    return Difference(
        step=int(shorter.first_step_not_taken),
        source=LENGTH,
        scope="model",
        statistic="last_step",
        a=runs[0].last_step,
        b=runs[1].last_step,
        gap=math.inf,
    )


def _unmatched(samples: list[Ints], pairing: Pairing) -> Iterator[str]:
    """The steps and the sources that only one run has, in words."""
    series = pairing.catalog.series
    for side, letter in enumerate("AB"):
        steps = np.setdiff1d(samples[side], samples[1 - side])
        if len(steps):
            which = f"step {steps[0]}" if len(steps) == 1 else _steps_in_words(steps)
            yield f"the statistics of {which}, which only {letter} sampled"
        others = {series[index].source for index in pairing.seen[1 - side]}
        sources = dict.fromkeys(series[index].source for index in sorted(pairing.seen[side]))
        if alone := [source for source in sources if source not in others]:
            yield f"sources that only {letter} has ({some_of(alone)})"


def _no_overlap(runs: tuple[ComparedRun, ComparedRun]) -> str:
    a, b = (f"{run.reader.run.url} sampled {_steps_in_words(run.samples)}" for run in runs)
    return (
        f"the runs have no number in common: {a}, and {b}. Give runs that cover the same steps of the same model, "
        "with the same interval and sources"
    )


def _steps_in_words(steps: Ints) -> str:
    return f"{len(steps):,} steps from {steps[0]} to {steps[-1]}" if len(steps) else "no step"
