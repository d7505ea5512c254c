"""Batches that come sorted by label."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np

from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.evidence import MOST_ROWS, grid
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss_terms import Kind
from lit_layerstats.checks.step import RunEnd, SampledStep
from lit_layerstats.checks.target_samples import SampledTargets, Targets, TermSample

# Shuffled data may show its order with this probability at most.
_CHANCE = 1e-9
# A series that moves from class to class at random may count them up with this probability at most.
_LUCK = 0.005
_FEWEST_STEPS = 8
# Where the first steps leave a doubt, this many later samples settle it if many classes are counted up, and else that
# many.
_CONFIRMING = 3
_MOST_LATER = 5
_MOST_BATCHES = 32
_MOST_RUNS = 64
# Fewer examples of one class are no reason for other checks to wait.
_SUSPICIOUS = 16

Run = tuple[int, int]
"""A label, and how many examples in a row have it."""


@dataclass
class _Batch:
    """One step's labels on one rank."""

    step: int
    epoch: int | None
    index: int | None
    runs: list[Run]


class UnshuffledData(BuiltInCheck):
    """Each step of sorted data pulls the model toward one class, and it ends up knowing only the last. Sorted labels
    come in runs, and a class that has ended doesn't come back before the next epoch. Shuffled labels, tasks with
    several classes, balanced samplers and time series all break that rule soon, and one break ends the search.
    """

    collectors = (Targets,)
    patience = _FEWEST_STEPS
    causes = ("repeated_data",)

    @dataclass
    class State:
        head: str | None = None
        classes: int = 0
        batches: list[_Batch] = field(default_factory=list)
        is_mixed: bool = False
        is_sorted: bool = False
        is_sequential: bool = False
        """Whether the loader's sampler reads the dataset in its order."""

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        sampled = step.find(Targets)
        return sampled is not None and self._head_in(sampled) is not None

    def _head_in(self, sampled: SampledTargets) -> str | None:
        heads = (name for name, terms in sampled.by_head.items() if _has_labels(terms[0]))
        return next((name for name in heads if self.state.head in (None, name)), None)

    def examine(self, step: SampledStep) -> Detection | None:
        sampled = step.read(Targets)
        state = self.state
        state.head = self._head_in(sampled)
        terms = sampled.by_head[state.head or ""]
        state.classes = terms[0].classes
        state.is_sequential = sampled.is_shuffled is False
        # Ranks, or the terms for real and fake examples, may each have one class and together all of them.
        is_balanced = not state.batches and len({x for term in terms for x in term.targets.tolist()}) >= state.classes
        runs = _merged((int(label), 1) for label in terms[0].targets.tolist())
        state.is_mixed |= bool(sampled.is_shuffled or is_balanced) or len(runs) > _MOST_RUNS
        if state.is_sorted:
            return self._detection(is_sure=True) if _first_cycle(runs) == runs and not state.is_mixed else None
        if not state.is_mixed:
            epoch, index = step.position
            self._add(_Batch(step.step, epoch, index, runs))
            state.is_mixed = _breaks_the_order(state.batches)
        if state.is_mixed:
            state.batches = []
            return None
        state.is_sorted = _is_sorted(state.batches, state.classes, is_last_word=False)
        is_suspicious = terms[0].has_own_outputs and _size(_runs_of(state.batches)) >= _SUSPICIOUS
        return self._detection(is_sure=state.is_sorted) if state.is_sorted or is_suspicious else None

    def conclude(self, end: RunEnd) -> Detection | None:
        state = self.state
        is_sorted = bool(state.batches) and _is_sorted(state.batches, state.classes, is_last_word=True)
        return self._detection(is_sure=True) if is_sorted else None

    def chart(self, found: Detection) -> Chart:
        """The labels by batch: how many examples each class had, and not which ones."""
        batches = self.state.batches
        labels = list(dict.fromkeys(label for label, _ in _runs_of(batches)))
        groups = {f"class {label}": {label} for label in sorted(labels[: MOST_ROWS - 1])}
        if (others := self.state.classes - len(groups)) > 0:
            groups["1 other class" if others == 1 else f"{others:,} other classes"] = set(labels[MOST_ROWS - 1 :])
        counts = {
            name: [_size(run for run in batch.runs if run[0] in group) for batch in batches]
            for name, group in groups.items()
        }
        steps = [batch.step for batch in batches]
        return Chart(evidence=grid("examples of each class, by batch", "step", steps, counts))

    def _add(self, batch: _Batch) -> None:
        """A first class may last for any number of samples."""
        batches = self.state.batches
        if len(batches) >= _MOST_BATCHES and len(_runs_of(batches)) == 1:
            batches.pop()
        batches.append(batch)

    def _detection(self, *, is_sure: bool) -> Detection:
        state = self.state
        cycle = _first_cycle(_runs_of(state.batches))
        listed = ", then ".join(f"{count} of class {label}" for label, count in cycle[:4])
        sampler = " The loader reads the dataset in its stored order." if state.is_sequential else ""
        return Detection(
            f"The batches come sorted by label: those seen up to step {state.batches[-1].step} held {listed}"
            f"{', and so on' if len(cycle) > 4 else ''}. Each class undoes what the model has learnt of the ones "
            f"before it.{sampler}",
            advice="Shuffle the training data, as with DataLoader(shuffle=True). A stream needs its files shuffled, "
            "and a buffer that holds many classes.",
            scope="batch",
            source="batch",
            value=len(cycle),
            is_certain=is_sure,
            is_suspicion=not is_sure,
        )


def _has_labels(term: TermSample) -> bool:
    if not term.is_by_row or term.kind is Kind.NUMBERS or not len(term.targets):
        return False
    return term.kind is not Kind.BINARY or bool(np.isin(term.targets, (0, 1)).all())


def _merged(runs: Iterable[Run]) -> list[Run]:
    return [(label, _size(alike)) for label, alike in groupby(runs, key=lambda run: run[0])]


def _runs_of(batches: Iterable[_Batch]) -> list[Run]:
    return _merged(run for batch in batches for run in batch.runs)


def _size(runs: Iterable[Run]) -> int:
    return sum(count for _, count in runs)


def _first_cycle(runs: list[Run]) -> list[Run]:
    """Up to the first class that comes back."""
    seen = set()
    for place, (label, _) in enumerate(runs):
        if label in seen:
            return runs[:place]
        seen.add(label)
    return runs


def _split(batches: list[_Batch]) -> tuple[list[_Batch], list[_Batch]]:
    """The first steps, which follow each other, and the later samples."""
    gaps = (place for place, (before, after) in enumerate(pairwise(batches), 1) if after.step > before.step + 1)
    count = next(gaps, len(batches))
    return batches[:count], batches[count:]


def _in_one_epoch(batches: list[_Batch]) -> list[Run]:
    """The runs in the order of the data. Where the loop shows no epochs, all steps are taken for one."""
    by_place = {batch.step if batch.index is None else batch.index: batch for batch in batches}
    return _runs_of(by_place[place] for place in sorted(by_place))


def _breaks_the_order(batches: list[_Batch]) -> bool:
    opening, later = _split(batches)
    runs = _runs_of(opening)
    cycle = _first_cycle(runs)
    if len(cycle) < len(runs):
        # Only a new epoch brings a class back, and with it the same runs. A step that has half of them is balanced.
        repeats = list(zip(runs, runs[len(cycle) :], strict=False))
        is_same_order = all(first[0] == again[0] for first, again in repeats)
        are_same_sizes = all(_are_as_long(first, again) for first, again in repeats[:-1])
        return bool(later) or not (is_same_order and are_same_sizes and _size(cycle) > 2 * _size(batches[0].runs))
    runs = _in_one_epoch(batches)
    return _first_cycle(runs) != runs or len(batches) > _MOST_BATCHES + _MOST_LATER


def _are_as_long(first: Run, second: Run) -> bool:
    return math.isclose(first[1], second[1], rel_tol=0.01)


def _is_beyond_chance(cycle: list[Run]) -> bool:
    """Of all orders of these labels, few keep each class together."""
    together = math.lgamma(len(cycle) + 1) + sum(math.lgamma(count + 1) for _, count in cycle)
    return together - math.lgamma(_size(cycle) + 1) < math.log(_CHANCE)


def _is_counted(runs: list[Run], classes: int) -> bool:
    """Whether the labels rise from the first class, or fall from the last."""
    labels = [label for label, _ in runs]
    if labels[0] == classes - 1:
        return labels == sorted(labels, reverse=True)
    return labels[0] <= 1 and labels == sorted(labels)


def _is_sorted(batches: list[_Batch], classes: int, *, is_last_word: bool) -> bool:
    """For batches that haven't broken the order. A time series may keep it for a while by luck, so it takes a whole
    epoch, classes that are counted up from the first, or later samples that agree.
    """
    opening, later = _split(batches)
    if len(opening) < _FEWEST_STEPS or not _is_beyond_chance(_first_cycle(_runs_of(batches))):
        return False
    runs = _runs_of(opening)
    cycle = _first_cycle(runs)
    is_counted = _is_counted(_in_one_epoch(batches) if later else cycle, classes)
    if len(runs) == 1:
        others = sum(all(label != runs[0][0] for label, _ in batch.runs) for batch in later)
        return others >= (1 if is_counted and (is_last_word or classes > 2) else 2)
    has_new_epoch = opening[0].epoch != opening[-1].epoch
    if len(runs) > len(cycle) + (0 if has_new_epoch else 1):
        return True
    if is_counted and len(cycle) > 2 and abs(cycle[-1][0] - cycle[0][0]) == len(cycle) - 1:
        luck = 3 / classes * (classes - 1) ** (1.0 - len(cycle))
        if luck < _LUCK or (_are_as_long(cycle[0], cycle[1]) and cycle[0][1] > _size(opening[0].runs)):
            return True
    outlasts_a_step = len(runs) <= len(opening) / 2
    return outlasts_a_step and len(later) >= (_CONFIRMING if is_counted and classes > 2 else _MOST_LATER)
