"""Walks through two histories side by side."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields

import numpy as np
import pandas as pd

from lit_layerstats.comparison import absences, gaps
from lit_layerstats.comparison.extent import Extent, Ints
from lit_layerstats.comparison.order import ForwardOrder, paths_of, phase_of
from lit_layerstats.comparison.pairs import Flags, Pairing, Pairs
from lit_layerstats.comparison.result import LENGTH, Comparison, Difference, some_of
from lit_layerstats.storage.about import About, differing_settings
from lit_layerstats.storage.reader import Reader
from lit_layerstats.storage.series import Catalog

_NOISE = "tensors whose gradient is rounding noise in both runs"
_POOLS = "scopes that hold more in one run than in the other"
_ESTIMATES = "estimates that may rest on other elements in the one run than in the other"
_STATES = {"failed": "ended in an exception", "running": "is still going, or was killed"}


def step_shift(a: About, b: About) -> int:
    """What B's number for a step is over A's: some loops count from 0, and others from 1."""
    return 0 if a.first_step is None or b.first_step is None else b.first_step - a.first_step


def compare(
    a: Reader, b: Reader, rtol: float, *, overlap: bool = False, also: Callable[[Pairs, Catalog], None] | None = None
) -> Comparison:
    """`also` is shown all that the runs have in common, so that it needn't be read a second time."""
    shift = step_shift(a.about(), b.about())
    runs = Extent(a, 0), Extent(b, shift)
    cut = min((run.last_step + 1 for run in runs if run.has_failed), default=math.inf)
    samples = [run.samples[run.samples < cut] for run in runs]
    pairing = Pairing(runs)
    walk = _Walk(pairing, rtol)
    for pairs in pairing.pairs(np.intersect1d(samples[0], samples[1])):
        walk.add(pairs)
        if also is not None:
            also(pairs, pairing.catalog)

    first_loss, losses = _first_of_scalar("loss", runs, cut, rtol)
    first_rate, _ = _first_of_scalar("lr", runs, cut, rtol)
    ending = None if overlap else _earlier_end(runs)
    has_no_step = any(run.last_step < (runs[0].about.first_step or 0) for run in runs)
    if not walk.steps and not losses and not (ending and has_no_step):
        raise ValueError(_no_overlap(runs))

    found = sorted(filter(None, [walk.first, first_loss, first_rate]), key=lambda own: (own.step, phase_of(own.source)))
    found += [ending] if ending else []
    notes = [*_unmatched(samples, pairing), *(f"{why} ({some_of(list(names))})" for why, names in walk.skipped.items())]
    if cut < math.inf:
        notes.append(f"the steps from {cut} on, where an exception ended a run")
    if not losses:
        notes.append("the losses, which aren't in both histories")
    if shift:
        notes.append(f"B's step numbers, which are {shift:+} from A's because its loop counts so")
    stacks = {each.stack for each in pairing.catalog.series if each.layer is not None}
    if walk.first and len(stacks) > 1 and not any(run.about.order for run in runs):
        notes.append("the order in which the stacks of layers ran, which neither history has: they count as registered")
    differing = differing_settings([run.about for run in runs])
    return Comparison(
        first=next(iter(found), None),
        table=walk.table(),
        firsts=tuple(found),
        rtol=rtol,
        samples=len(walk.steps),
        losses=losses,
        last_agreement=max((step for step in walk.steps if found and step < found[0].step), default=None),
        left_out=tuple(notes),
        hyperparameters={name: (values[0], values[1]) for name, values in differing.items()},
        unfinished={
            letter: _STATES[run.about.state]
            for letter, run in zip("AB", runs, strict=True)
            if run.about.state is not None and run.about.state in _STATES
        },
    )


@dataclass(frozen=True)
class _Gaps:
    """Rows that were compared, in the order of steps."""

    steps: Ints
    series: Ints
    is_apart: Flags
    difference: Callable[[int], Difference]
    """Describes a row."""


class _Walk:
    """Owns the first difference of the statistics, each series' latest gap, and what had to be skipped."""

    def __init__(self, pairing: Pairing, rtol: float) -> None:
        self._pairing = pairing
        self._rtol = rtol
        self._abouts = [run.about for run in pairing.runs]
        self._paths = paths_of(self._abouts)
        self._are_sharded_alike = len({about.parallelism for about in self._abouts} - {None}) < 2
        self._latest: dict[int, Difference] = {}
        self.first: Difference | None = None
        self.steps: list[int] = []
        self.skipped: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, pairs: Pairs) -> None:
        compared = [self._of_both(pairs)]
        compared += [self._of_one(pairs, side) for side in (0, 1) if len(pairs.alone[side].steps)]
        self.steps += np.unique(np.concatenate([own.steps for own in compared])).tolist()
        self.first = self.first or self._first_of(compared)
        for own in compared:
            places, from_the_end = np.unique(own.series[::-1], return_index=True)
            for place, row in zip(places.tolist(), (len(own.series) - 1 - from_the_end).tolist(), strict=True):
                if place not in self._latest or self._latest[place].step < own.steps[row]:
                    self._latest[place] = own.difference(row)

    def table(self) -> pd.DataFrame:
        leading = ["scope", "path", "gap"]
        columns = [*leading, *(field.name for field in fields(Difference) if field.name not in leading)]
        frame = pd.DataFrame([asdict(each) for each in self._latest.values()], columns=columns)
        return frame.sort_values("gap", ascending=False, kind="stable").drop_duplicates("scope", ignore_index=True)

    def _of_both(self, pairs: Pairs) -> _Gaps:
        series = self._pairing.catalog.series
        is_kept = np.ones(len(pairs.steps), np.bool_)
        for why, is_skipped in (
            (_NOISE, gaps.is_noise(pairs, series, self._rtol)),
            (_POOLS, gaps.holds_other_tensors(pairs, series)),
            (_ESTIMATES, gaps.is_estimate(pairs, series, are_sharded_alike=self._are_sharded_alike)),
        ):
            is_kept &= ~is_skipped
            self._skip(why, pairs.series[is_skipped])
        largest, chosen, names = gaps.largest_gaps(pairs, series, self._rtol)
        rows = np.flatnonzero(is_kept)

        def difference(index: int) -> Difference:
            row = rows[index]
            name = names[chosen[row]]
            a, b, gap = map(float, (pairs.a[name][row], pairs.b[name][row], largest[row]))
            return self._difference(pairs.steps[row], pairs.series[row], name, a, b, gap)

        return _Gaps(pairs.steps[rows], pairs.series[rows], largest[rows] > self._rtol, difference)

    def _of_one(self, pairs: Pairs, side: int) -> _Gaps:
        """The values that only `side` has, though the other run sampled their source too."""
        is_kept = ~absences.unsampled(pairs, side, self._pairing)
        if is_kept.any():
            for why, is_excused in absences.excuses(pairs, side, self._pairing):
                self._skip(why, pairs.alone[side].series[is_kept & is_excused])
                is_kept &= ~is_excused
        rows = pairs.alone[side].take(is_kept)

        def difference(row: int) -> Difference:
            measured = [name for name, values in rows.values.items() if not np.isnan(values[row])]
            name = min(measured, key=lambda name: (name != "rms", name == "size"))
            value = float(rows.values[name][row])
            a, b = (None, value) if side else (value, None)
            return self._difference(rows.steps[row], rows.series[row], name, a, b, math.inf)

        return _Gaps(rows.steps, rows.series, np.ones(len(rows.steps), np.bool_), difference)

    def _first_of(self, compared: list[_Gaps]) -> Difference | None:
        steps = np.concatenate([own.steps[own.is_apart] for own in compared])
        if not len(steps):
            return None
        found = {
            int(own.series[row]): own.difference(row)
            for own in compared
            for row in np.flatnonzero(own.is_apart & (own.steps == steps.min())).tolist()
        }
        alone = {place for place, each in found.items() if each.a is None or each.b is None}
        order = ForwardOrder(self._pairing.catalog, self._abouts)
        return found[order.earliest({place: each.gap for place, each in found.items()}, alone)]

    def _difference(self, step: int, place: int, name: str, a: float | None, b: float | None, gap: float) -> Difference:
        own = self._pairing.catalog.series[place]
        return Difference(int(step), own.source, own.scope, name, a, b, gap, self._paths.get(own.scope))

    def _skip(self, why: str, places: Ints) -> None:
        for place in np.unique(places).tolist():
            own = self._pairing.catalog.series[place]
            self.skipped[why][own.source if why is _ESTIMATES else own.scope] = None


def _first_of_scalar(name: str, runs: tuple[Extent, Extent], cut: float, rtol: float) -> tuple[Difference | None, int]:
    """Its first difference before the step `cut`, and at how many steps it was compared."""
    if any(name not in run.scalars for run in runs):
        return None, 0
    (steps_a, values_a), (steps_b, values_b) = (run.scalars[name] for run in runs)
    steps, in_a, in_b = np.intersect1d(steps_a[steps_a < cut], steps_b, True, True)
    a, b = values_a[in_a], values_b[in_b]
    # A loss that passes through 0 is judged beside its usual size.
    usual = np.median(np.nan_to_num(abs(a))) if name == "loss" and (a < 0).any() else 0.0
    apart = gaps.relative_gap(a, b, np.fmax(np.fmax(abs(a), abs(b)), usual))
    apart[np.isfinite(a) != np.isfinite(b)] = np.inf
    if not len(rows := np.flatnonzero(apart > rtol)):
        return None, len(steps)
    row = rows[0]
    return Difference(int(steps[row]), name, "model", name, float(a[row]), float(b[row]), float(apart[row])), len(steps)


def _earlier_end(runs: tuple[Extent, Extent]) -> Difference | None:
    shorter, longer = sorted(runs, key=lambda run: run.last_step)
    if longer.last_step < shorter.first_step_not_taken:
        return None
    a, b = (run.last_step for run in runs)
    return Difference(int(shorter.first_step_not_taken), LENGTH, "model", "last_step", a, b, math.inf)


def _unmatched(samples: list[Ints], pairing: Pairing) -> Iterator[str]:
    series = pairing.catalog.series
    for side, letter in enumerate("AB"):
        if len(own := np.setdiff1d(samples[side], samples[1 - side])):
            which = f"step {own[0]}" if len(own) == 1 else f"{len(own):,} steps from {own[0]} to {own[-1]}"
            yield f"the statistics of {which}, which only {letter} sampled"
        others = {series[place].source for place in pairing.seen[1 - side]}
        sources = dict.fromkeys(series[place].source for place in sorted(pairing.seen[side]))
        if alone := [source for source in sources if source not in others]:
            yield f"sources that only {letter} has ({some_of(alone)})"


def _no_overlap(runs: tuple[Extent, Extent]) -> str:
    spans = [
        f"{run.reader.run.url} sampled "
        + (f"{len(own):,} steps from {own[0]} to {own[-1]}" if len(own := run.samples) else "no step")
        for run in runs
    ]
    return (
        f"the runs have no number in common: {spans[0]}, and {spans[1]}. Give runs that cover the same steps of the "
        "same model, with the same interval and sources"
    )
