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
from lit_layerstats.checks.repetition import BatchFingerprints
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
# Classes of unequal size may change this many times as fast as those of equal size would.
_MOST_PACE = 1.5
# An epoch of unknown length is taken to have this many steps, until it ends.
_LONG_EPOCH = 2000
# No time series rises through this many classes by luck.
_MANY_CLASSES = 6
# A new class shows in so many losses that stand out from so many before them, by at least this many nats.
_LOSSES_AFTER = 3
_LOSSES_BEFORE = 5
_LEAST_JUMP = 0.1
# So many later samples would have shown a class that comes back, whatever the loss has done.
_ENOUGH_LATER = 12

_SHUFFLE = (
    "Shuffle the training data, as with DataLoader(shuffle=True). A stream needs its files shuffled, and a buffer that "
    "holds many classes."
)
_LONG_RUNS = Detection(
    "The labels come in long runs of one class, and nothing shows that they are sorted. That is right for a time "
    "series that must be read in order. Other data should be shuffled.",
    is_note=True,
)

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

    Few batches are read, so a time series with long runs may hide its breaks. But sorted data takes a whole epoch to
    go through its classes, and a time series changes class far more often. Between two samples, each change shows as a
    jump of the loss. Runs that are too short for sorted data are a note.
    """

    collectors = (Targets, BatchFingerprints)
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
        is_suspicious: bool = False
        has_long_runs: bool = False
        losses: list[float] = field(default_factory=list)
        jumps: int = 0
        """How often the loss has jumped."""
        epochs: float | None = None
        """How many had passed at the last batch, if the loop shows their length or one has ended."""

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return self._has_head(step) or (bool(self.state.batches) and not self.state.is_sorted)

    def _has_head(self, step: SampledStep) -> bool:
        sampled = step.find(Targets)
        return sampled is not None and self._head_in(sampled) is not None

    def _head_in(self, sampled: SampledTargets) -> str | None:
        heads = (name for name, terms in sampled.by_head.items() if _has_labels(terms[0]))
        return next((name for name in heads if self.state.head in (None, name)), None)

    def examine(self, step: SampledStep) -> Detection | None:
        state = self.state
        if not (state.is_mixed or state.is_sorted):
            self._count_jumps(step)
        if not self._has_head(step):
            return self._detection(is_sure=False) if state.is_suspicious else None
        sampled = step.read(Targets)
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
            return _LONG_RUNS if state.has_long_runs else None
        state.epochs = _epochs_after(step)
        self._judge(is_last_word=False)
        state.is_suspicious = terms[0].has_own_outputs and _size(_runs_of(state.batches)) >= _SUSPICIOUS
        return self._detection(is_sure=state.is_sorted) if state.is_sorted or state.is_suspicious else None

    def conclude(self, end: RunEnd) -> Detection | None:
        state = self.state
        if state.batches and not state.is_sorted:
            self._judge(is_last_word=True)
        if state.batches and state.is_sorted:
            return self._detection(is_sure=True)
        return _LONG_RUNS if state.has_long_runs else None

    def _count_jumps(self, step: SampledStep) -> None:
        """A batch with two classes splits a jump in two, so after one the comparison starts anew."""
        state = self.state
        for level in step.progress.levels:
            state.losses = [*state.losses, level.loss][-_LOSSES_BEFORE - _LOSSES_AFTER :]
            before = state.losses[:-_LOSSES_AFTER]
            after = state.losses[-_LOSSES_AFTER:]
            if len(before) == _LOSSES_BEFORE and _is_jump(before, after):
                state.jumps += 1
                state.losses = after

    def _judge(self, *, is_last_word: bool) -> None:
        state = self.state
        state.has_long_runs |= _has_long_runs(state.batches)
        if _is_sorted(state.batches, state.classes, is_last_word=is_last_word):
            state.is_sorted = self._has_pace_of_sorted_data(is_last_word=is_last_word)

    def _has_pace_of_sorted_data(self, *, is_last_word: bool) -> bool:
        state = self.state
        batches = state.batches
        _, later = _split(batches)
        cycle = _first_cycle(_in_one_epoch(batches) if later else _runs_of(batches))
        is_counted = _is_counted(cycle, state.classes)
        if (is_counted and len(cycle) >= _MANY_CLASSES) or (state.epochs is None and not later):
            return True
        passed = abs(cycle[-1][0] - cycle[0][0]) if is_counted else len(cycle) - 1
        epochs = state.epochs
        if epochs is None:
            if is_counted and state.jumps == passed and _luck_of_counting(passed, state.classes) < _LUCK:
                return True
            epochs = 1.0 if is_last_word else (batches[-1].step - batches[0].step + 1) / _LONG_EPOCH
        changes = max(passed, state.jumps) if len(later) < _ENOUGH_LATER else passed
        if is_counted and changes > passed and epochs < 1 and not is_last_word:  # A class has come back unseen.
            return False
        return changes <= _MOST_PACE * state.classes * epochs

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
        """A class may last for any number of samples."""
        batches = self.state.batches
        if len(batches) >= _MOST_BATCHES and len(_runs_of([*batches[-2:], batch])) == 1:
            batches.pop()
        batches.append(batch)

    def _detection(self, *, is_sure: bool) -> Detection:
        state = self.state
        cycle = _first_cycle(_runs_of(state.batches))
        listed = ", then ".join(f"{count} of class {label}" for label, count in cycle[:4])
        sampler = " The loader reads the dataset in its stored order." if state.is_sequential else ""
        return Detection(
            f"The batches come sorted by label: the {len(state.batches)} that were read up to step "
            f"{state.batches[-1].step} held {listed}{', and so on' if len(cycle) > 4 else ''}. Each class undoes what "
            f"the model has learnt of the ones before it.{sampler}",
            advice=_SHUFFLE,
            scope="batch",
            source="batch",
            value=len(cycle),
            is_certain=is_sure,
            is_suspicion=not is_sure,
        )


def _epochs_after(step: SampledStep) -> float | None:
    epoch, index = step.position
    batches = step.find(BatchFingerprints)
    if batches is None or not batches.feeding.epoch_length:
        return epoch + 1 if epoch else None
    if epoch is None or index is None:
        return (step.age + 1) * batches.feeding.batches / batches.feeding.epoch_length
    return epoch + (index + 1) / batches.feeding.epoch_length


def _is_jump(before: list[float], after: list[float]) -> bool:
    """A model that learns fast has a loss that leaps and falls again. A slow one's steps to another level."""
    highest = max(before) + _LEAST_JUMP
    return sorted(after)[1] > highest + max(before) or min(after) > highest + max(before) - min(before)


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


def _has_long_runs(batches: list[_Batch]) -> bool:
    opening, _ = _split(batches)
    outlasts_a_step = len(opening) >= _FEWEST_STEPS and len(_runs_of(opening)) <= len(opening) / 2
    return outlasts_a_step and _is_beyond_chance(_first_cycle(_runs_of(batches)))


def _is_counted(runs: list[Run], classes: int) -> bool:
    """Whether the labels rise from the first class, or fall from the last."""
    labels = [label for label, _ in runs]
    if labels[0] == classes - 1:
        return labels == sorted(labels, reverse=True)
    return labels[0] <= 1 and labels == sorted(labels)


def _luck_of_counting(changes: int, classes: int) -> float:
    """The probability that a series begins at either end of the classes, and goes on to the next at each change."""
    return 3 / classes * float(classes - 1) ** -changes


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
        luck = _luck_of_counting(len(cycle) - 1, classes)
        if luck < _LUCK or (_are_as_long(cycle[0], cycle[1]) and cycle[0][1] > _size(opening[0].runs)):
            return True
    return _has_long_runs(batches) and len(later) >= (_CONFIRMING if is_counted and classes > 2 else _MOST_LATER)
