"""A data source that yields the same batch again: at a run's start, within a step, or after a resume."""

import math
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import groupby
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, dataloader

from lit_layerstats.capture.patches import Patch
from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.batch_reading import BatchSource
from lit_layerstats.checks.evidence import grid
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import FIRST_STEPS, SampledStep
from lit_layerstats.stats.base import Merge, Merged, Plan
from lit_layerstats.summary.deferred import MaybeDeferred, apply, concatenate
from lit_layerstats.tensors.fingerprints import Contents, contents_of, fingerprint
from lit_layerstats.tensors.loaders import LoaderSettings, settings_of, settings_of_iterator
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.training import Training

# Of a fit's first ten steps, at most this many batches are compared, and a pattern needs half as many.
_MOST_BATCHES = 16
_FEWEST_BATCHES = 8
# Of each later step, so many are compared with each other. It takes so many such steps in a row to rule out chance.
_MOST_LATER_BATCHES = 4
_STEPS_WITH_REPEATS = 2
# A plain loop may call its model many times for one backward pass.
_MOST_CALLS = 4
_MOST_LOADERS = 8
_MOST_REMEMBERED = 64
# So many of the run's first batches, in their order, are no accident even for batches of one.
_REPLAYED = 3
# A loader that draws this many examples doesn't draw the same ones in the same order by chance.
_TOO_MANY_FOR_CHANCE = 8
_STANDARD_ERRORS = 3
_LOADER_SIZE = "loader_size"

_SEEDS = (
    "Seed each worker's generators from torch.utils.data.get_worker_info().seed, and have an IterableDataset yield "
    "only its worker's share."
)
_SHARED_SEED = f"Look for a seed that is set again, or that sources of data share. {_SEEDS}"
_RESTORE = (
    "Save the loader's place with the checkpoint, as torchdata's StatefulDataLoader does, or skip what has been "
    "trained on. Data that is drawn at random needs its generator's state restored."
)


class Feeding(NamedTuple):
    """How a step got its batches. Each is the largest on any rank."""

    batches: float = 0
    is_reused: float = False
    """Whether the loop is set to reuse batches, or has passed the same tensors again."""
    may_be_copy: float = False
    """Whether a batch was seen only after a copy or a computation, which hides that tensors are reused."""
    is_loaded: float = False
    loader_starts: float = 0
    """How often a plain loop has begun its loader, which stands for its epoch."""
    reloads_loader: float = False
    may_be_other_data: float = True
    """False if the loader shuffles as many batches, of the same size, as the one that the checkpoint was saved with."""
    epoch_length: float = 0
    """In batches, also of a loader that was begun before the monitor came. 0 if it isn't known."""


@dataclass(frozen=True)
class Batches:
    fingerprints: list[int]
    """Of the step's first micro-batches, summed over the ranks. Empty if any is too plain to have one."""
    feeding: Feeding
    loader: LoaderSettings


@dataclass
class _Fit:
    """What outlives a step."""

    steps: int = 0
    storages: list[weakref.ref[Any]] = field(default_factory=list)
    """Of the last batch."""
    loader: LoaderSettings = field(default_factory=LoaderSettings)
    loader_starts: int = 0
    epoch_length: float = 0
    saved_size: list[float] | None = None
    """The batch size and the length of the loader before a resume."""

    @property
    def size(self) -> list[float] | None:
        """None unless it shuffles. The loss on any other may change with the place in the data."""
        size = [self.loader.batch_size, self.loader.length]
        return size if self.loader.is_shuffled == 1 and not any(map(math.isnan, size)) else None


class BatchFingerprints(BatchSource):
    """Collects a fingerprint of each micro-batch. In a plain loop, that is all the model's calls before a backward
    pass, and its loader is the one that it is seen to begin and whose batches have the size of the model's.
    """

    name = "batch fingerprints"

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._fit: _Fit = plan.lasting.setdefault(self.name, _Fit())
        self._fingerprints = self.declare(Merge.SUM, _MOST_BATCHES)
        self._feeding = self.declare(Merge.MAX, len(Feeding._fields))
        self._loader = self.declare(Merge.MAX, len(LoaderSettings._fields))

    def clear(self) -> None:
        super().clear()
        self._found: list[MaybeDeferred | None] = []
        self._calls: list[MaybeDeferred | None] = []
        self._storages: list[weakref.ref[Any]] = []
        self._begun: list[LoaderSettings] = []
        self._drawn_from: list[LoaderSettings] = []
        self._rows: set[int] = set()
        self._batches = 0
        self._used = 0
        self._is_reused = False
        self._is_on_device = False

    def before_checkpoint(self, training: Training, kept: dict[str, Any], step: int) -> None:
        kept.pop(_LOADER_SIZE, None)
        if self._fit.size is not None:
            kept[_LOADER_SIZE] = self._fit.size

    def start_run(self, training: Training, kept: dict[str, Any], *, is_resumed: bool) -> None:
        self._fit.saved_size = kept.get(_LOADER_SIZE) if is_resumed else None

    def start_batch(self) -> None:
        if self.step.loop.loader is None and self._fit.steps < FIRST_STEPS:
            self.step.taps.attachments.add(Patch(DataLoader, "__iter__", self._around_loader_start))
            if not self._fit.epoch_length and (iterators := getattr(dataloader, "_BaseDataLoaderIter", None)):
                self.step.taps.attachments.add(Patch(iterators, "__next__", self._around_next_batch))

    def _around_loader_start(self, start: Any, loader: Any) -> Any:
        taps = self.step.taps
        if taps.attachments.is_training_thread() and len(self._begun) < _MOST_LOADERS:
            taps.observe(self, lambda: self._begun.append(settings_of(loader)))
        return start(loader)

    def _around_next_batch(self, draw: Any, iterator: Any) -> Any:
        taps = self.step.taps
        if taps.attachments.is_training_thread() and len(self._drawn_from) < _MOST_LOADERS:
            taps.observe(self, lambda: self._drawn_from.append(settings_of_iterator(iterator)))
        return draw(iterator)

    def read(self, batch: object) -> None:
        most = _MOST_BATCHES if self._fit.steps < FIRST_STEPS else _MOST_LATER_BATCHES
        if len(self._found) < most and len(self._calls) < _MOST_CALLS:
            contents = contents_of(batch)
            tensors = contents.tensors.values()
            self._calls.append(None if _is_index(contents) else fingerprint(contents, self.plan.device))
            self._storages += [weakref.ref(x.untyped_storage()) for x in tensors if x.dim()]
            self._rows.update(len(x) for x in tensors if x.dim())
            self._is_on_device |= not all(x.is_cpu for x in tensors)
        if self.is_loaded:
            self._end_micro_batch()

    def before_backward(self, loss: Tensor | None) -> None:
        if not self.is_loaded:
            self._end_micro_batch()

    def before_step(self, groups: Mapping[int, Mapping[str, Any]]) -> None:
        self._used = self._batches

    def discard_passes(self) -> None:
        """Such as the first pass of SAM, which is no batch of its own."""
        if not self.is_loaded:
            del self._found[self._used :]
            self._batches = self._used

    def _end_micro_batch(self) -> None:
        self._batches += 1
        if not self._calls:
            return
        calls = [each for each in self._calls if each is not None]
        self._found.append(reduce(partial(apply, torch.add), calls) if calls else None)
        earlier = {id(storage) for reference in self._fit.storages if (storage := reference()) is not None}
        self._is_reused |= any(id(reference()) in earlier for reference in self._storages)
        self._fit.storages = self._storages
        self._storages = []
        self._calls = []

    def end_step(self) -> None:
        fit = self._fit
        loop = self.step.loop
        if self._calls:  # A loop that uses `autograd.grad` shows no backward pass.
            self._end_micro_batch()
        fit.steps += 1
        if not self._found:
            return
        found = [each for each in self._found if each is not None]
        if len(found) == len(self._found):
            self._fingerprints.value = apply(_padded, concatenate(found))
        else:
            self._fingerprints.value = np.full(_MOST_BATCHES, math.nan)
        self._follow_loader()
        feeding = Feeding(
            batches=self._batches,
            is_reused=self._is_reused or loop.reuses_batches,
            may_be_copy=self._is_on_device or not self.is_loaded,
            is_loaded=self.is_loaded,
            loader_starts=fit.loader_starts,
            reloads_loader=loop.reloads_loader,
            may_be_other_data=loop.reloads_loader or fit.size is None or fit.size != fit.saved_size,
            epoch_length=fit.epoch_length,
        )
        self._feeding.value = np.array(feeding, np.float64)
        self._loader.value = np.array([-math.inf if math.isnan(each) else each for each in fit.loader], np.float64)

    def _follow_loader(self) -> None:
        """A validation's loader may fit too. The shortest is taken, which can only explain more repetition."""
        if self.step.loop.loader is not None:
            self._fit.loader = settings_of(self.step.loop.loader)
        elif fitting := [each for each in self._begun if self._may_feed(each)]:
            self._fit.loader = min(fitting, key=lambda each: math.inf if math.isnan(each.length) else each.length)
            self._fit.loader_starts += 1
        loaders = [self._fit.loader, *(each for each in self._drawn_from if each.batch_size in self._rows)]
        self._fit.epoch_length = next((each.length for each in loaders if each.length > 0), self._fit.epoch_length)

    def _may_feed(self, loader: LoaderSettings) -> bool:
        return loader.batch_size in self._rows or loader.length == 1 or math.isnan(loader.batch_size)

    def result(self, merged: Merged) -> Batches | None:
        feeding = Feeding(*merged[self._feeding].tolist())
        if not feeding.batches > 0:
            return None
        numbers = merged[self._fingerprints]
        fingerprints = [] if np.isnan(numbers).any() else [int(each) for each in numbers if each]
        loader = LoaderSettings(*(math.nan if each < 0 else each for each in merged[self._loader].tolist()))
        return Batches(fingerprints, feeding, loader)


def _is_index(contents: Contents) -> bool:
    has_data = any(x.dim() > 1 or x.is_floating_point() for x in contents.tensors.values())
    return not (has_data or contents.has_text_or_arrays)


def _padded(fingerprints: Tensor) -> Tensor:
    return torch.nn.functional.pad(fingerprints, (0, _MOST_BATCHES - len(fingerprints)))


class _Seen(NamedTuple):
    epoch: int
    fingerprint: int


@dataclass
class _Resume:
    """What the steps since a resume have shown."""

    step: int
    losses_before: list[float]
    losses: list[float] = field(default_factory=list)
    fingerprints: list[int] = field(default_factory=list)
    batches: int = 0
    is_judged: bool = False


class RepeatedData(BuiltInCheck):
    """A batch that comes again adds no data, and takes the place of one that would.

    Healthy training repeats batches too, so equal fingerprints alone prove nothing. Epochs and cycles come round in
    order, sampling with replacement repeats at random, and a loop that reuses a batch passes the same tensors. Workers
    that all make the same batches leave another pattern: within an epoch, each comes several times in a row, in new
    tensors. Where a copy may hide reuse, that number must be the loader's number of workers, or it is a note. Later
    in a run, a batch counts if it comes twice within a step, from data that had no repeat at first.

    After a resume, the run's first batches are a replay if the data's first pass hadn't ended. At an epoch's end they
    are the next epoch. But an unshuffled loader is made anew for each epoch only so as to bring other data. If its
    first reload brings the same, and the model does worse on those known batches than it did on new ones, the data had
    moved on and has been set back. After later reloads, or with no epochs to go by, the loss must clearly jump. Data
    that has been seen to come round is never a replay.
    """

    collectors = (BatchFingerprints,)
    causes = ("bad_inputs",)

    @dataclass
    class State:
        first: list[_Seen] = field(default_factory=list)
        """The run's first batches."""
        is_reused: bool = False
        later: list[int] = field(default_factory=list)
        """The fingerprints of its latest diagnostic steps."""
        has_come_round: bool = False
        steps_with_repeats: int = 0
        """How many diagnostic steps in a row have had a batch twice."""
        resume: _Resume | None = None

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        batches = step.find(BatchFingerprints)
        return batches is not None and bool(batches.fingerprints)

    def has_seen_enough(self, step: SampledStep) -> bool:
        return len(self.state.first) >= _FEWEST_BATCHES

    def examine(self, step: SampledStep) -> Detection | None:
        batches = step.read(BatchFingerprints)
        state = self.state
        if step.resumed_at is not None and step.step - step.resumed_at < FIRST_STEPS:
            return self._after_resume(step, batches) or self._within_step(step, batches)
        known = {*state.later, *(each.fingerprint for each in state.first)}
        state.has_come_round |= not known.isdisjoint(batches.fingerprints)
        if step.age >= FIRST_STEPS or len(state.first) >= _MOST_BATCHES:
            state.later = [*state.later, batches.fingerprints[0]][-_MOST_REMEMBERED:]
            return self._within_step(step, batches)
        epoch, _ = step.position
        epoch = int(batches.feeding.loader_starts) if epoch is None else epoch
        state.first = [*state.first, *(_Seen(epoch, each) for each in batches.fingerprints)][:_MOST_BATCHES]
        state.is_reused |= bool(batches.feeding.is_reused)
        if state.is_reused or len(state.first) < _FEWEST_BATCHES:
            return None
        fingerprints = [each.fingerprint for each in state.first]
        if len(set(fingerprints)) == 1:
            found = _one_batch(state.first, batches)
        else:
            found = _in_runs(state.first, batches) or _beyond_chance(state.first, batches)
        places = range(1, len(fingerprints) + 1)
        return found and replace(found, chart=_chart("place in the run", places, fingerprints))

    def _within_step(self, step: SampledStep, batches: Batches) -> Detection | None:
        state = self.state
        count = len(batches.fingerprints)
        distinct = len(set(batches.fingerprints))
        has_repeat = distinct < count and _has_large_batches(batches) and not batches.feeding.is_reused
        state.steps_with_repeats = state.steps_with_repeats + 1 if has_repeat else 0
        began_without_repeats = len(set(state.first)) == len(state.first) >= _FEWEST_BATCHES
        if state.steps_with_repeats < _STEPS_WITH_REPEATS or not began_without_repeats:
            return None
        message = (
            f"Only {distinct} of the first {count} micro-batches of step {step.step} differ, and the sample before had "
            "a batch twice too. At the run's start none came again."
        )
        chart = _chart(f"micro-batch of step {step.step}", range(1, count + 1), batches.fingerprints)
        return Detection(message, advice=_SHARED_SEED, value=distinct, chart=chart)

    def _after_resume(self, step: SampledStep, batches: Batches) -> Detection | None:
        state = self.state
        if state.resume is None or state.resume.step != step.resumed_at or step.step == step.resumed_at:
            since = step.step - (step.resumed_at or 0) + 1
            state.resume = _Resume(step.resumed_at or 0, step.progress.window[:-since])
        resume = state.resume
        resume.batches += int(batches.feeding.batches)
        resume.fingerprints = list(dict.fromkeys([*resume.fingerprints, *batches.fingerprints]))[:_REPLAYED]
        if step.loss is not None:
            resume.losses.append(step.loss)
        first = list(dict.fromkeys(each.fingerprint for each in state.first))[:_REPLAYED]
        if resume.is_judged or len(first) < _REPLAYED or resume.fingerprints != first or state.has_come_round:
            return None
        resume.is_judged = True
        return _replay(resume, step, batches)


def _chart(axis: str, places: Iterable[int | str], fingerprints: list[int]) -> Chart:
    """Which batch came in which place. A letter stands for each fingerprint, which could confirm a guess at data."""
    letters = zip(ascii_uppercase, dict.fromkeys(fingerprints), strict=False)
    rows = {f"batch {letter}": [each == own for each in fingerprints] for letter, own in letters}
    return Chart(evidence=grid("which batch came when", axis, places, rows))


def _found(message: str, advice: str, value: float, *, is_sure: bool) -> Detection:
    return Detection(message, advice=advice, value=value, is_note=not is_sure)


def _one_batch(first: list[_Seen], batches: Batches) -> Detection | None:
    """A full batch is the same in each step on purpose, but it isn't one of many that a loader has collated."""
    loader = batches.loader
    epochs = len({each.epoch for each in first})
    message = f"The run's first {len(first)} batches are all the same"
    if epochs == len(first) and (batches.feeding.is_loaded or not loader.length > 1):
        return None
    if epochs == len(first):
        message += f": the loop begins its loader of {loader.length:.0f} batches anew in each step."
        advice = "Iterate over the loader once for each epoch, in place of next(iter(loader))."
        return _found(message, advice, len(first), is_sure=loader.batch_size > 1)
    advice = "See that __getitem__ uses its index, and that no seed is set anew for each step or example."
    if loader.workers >= len(first):
        advice = f"{_SEEDS} {advice}"
    if loader.batch_size > 1 and batches.feeding.is_loaded:
        message += f", though the loader collates {loader.batch_size:.0f} examples anew for each."
        return _found(message, advice, len(first), is_sure=True)
    return _found(f"{message}.", f"That is right for a full batch. Otherwise: {advice}", len(first), is_sure=False)


def _in_runs(first: list[_Seen], batches: Batches) -> Detection | None:
    """A, A, B, B, C, C: a loader takes one batch from each worker in turn."""
    *lengths, last = (len(list(run)) for _, run in groupby(first))
    times = lengths[0]
    if times < max(2, last) or set(lengths) != {times} or len(set(first)) <= len(lengths):
        return None
    message = f"Each of the run's first batches comes {times} times in a row: {_distinct(first)}."
    if times == batches.loader.workers:
        return _found(f"{message} The loader's {times} workers all yield the same.", _SEEDS, times, is_sure=True)
    if len(lengths) < 2 and not batches.loader.batch_size >= _TOO_MANY_FOR_CHANCE:
        return None
    is_collated = batches.feeding.is_loaded and batches.loader.batch_size > 1
    advice = f"Unless that is meant, look for sources of data that share a seed or aren't split. {_SEEDS}"
    return _found(message, advice, times, is_sure=bool(is_collated or not batches.feeding.may_be_copy))


def _beyond_chance(first: list[_Seen], batches: Batches) -> Detection | None:
    """Repeats within an epoch in any other order than a cycle's, of batches too large to be drawn twice."""
    distinct = len(set(first))
    epochs = [list(seen) for _, seen in groupby(first, lambda each: each.epoch)]
    if not _has_large_batches(batches) or len(first) - distinct < _REPLAYED or all(map(_is_cycle, epochs)):
        return None
    return _found(
        f"Batches of {batches.loader.batch_size:.0f} examples come again within an epoch: {_distinct(first)}.",
        _SHARED_SEED,
        distinct,
        is_sure=True,
    )


def _has_large_batches(batches: Batches) -> bool:
    return bool(batches.feeding.is_loaded and batches.loader.batch_size >= _TOO_MANY_FOR_CHANCE)


def _is_cycle(seen: list[_Seen]) -> bool:
    period = len(set(seen))
    return seen[period:] == seen[:-period]


def _distinct(first: list[_Seen]) -> str:
    return f"only {len({each.fingerprint for each in first})} of the first {len(first)} differ"


def _replay(resume: _Resume, step: SampledStep, batches: Batches) -> Detection | None:
    epoch, index = step.position
    length = batches.loader.length
    done = (resume.step - step.first_step) * batches.feeding.batches
    rise = _rise_of_loss(resume)
    # Lightning may count an epoch as over when `max_steps` ends the fit, and yet go on with its next batch.
    is_first_pass = done < length if index is None else (epoch == 0 or index >= done)
    if is_first_pass:
        circumstance = ", though its first pass hadn't ended"
        is_sure = True
    elif index is None:
        if done % length == 0:
            return None
        circumstance = ""
        is_sure = math.isnan(length) and rise > _STANDARD_ERRORS
    elif index >= resume.batches:
        circumstance = f", in the middle of epoch {epoch}"
        is_sure = False
    elif batches.feeding.reloads_loader and batches.loader.is_shuffled != 1:
        circumstance = ", though the loader is made anew for each epoch"
        is_first_reload = epoch == 1 or done <= length
        is_sure = rise > (0 if is_first_reload else _STANDARD_ERRORS)
    else:
        return None
    message = f"After the resume at step {resume.step}, the run's very first batches come again{circumstance}."
    if rise > 0:
        before = np.mean(resume.losses_before)
        message += f" The loss has risen from {before:.3g} to {np.mean(resume.losses):.3g}."
    places = [f"{when} {place}" for when in ("start", "resume") for place in range(1, _REPLAYED + 1)]
    chart = _chart("place after the run's start, and after the resume", places, 2 * resume.fingerprints)
    return Detection(message, advice=_RESTORE, began=resume.step, is_note=not is_sure, chart=chart)


def _rise_of_loss(resume: _Resume) -> float:
    """In standard errors; NaN with too few losses."""
    before = resume.losses_before
    if len(before) < _FEWEST_BATCHES or not resume.losses:
        return math.nan
    error = np.std(before, ddof=1) * math.sqrt(1 / len(before) + 1 / len(resume.losses))
    return float((np.mean(resume.losses) - np.mean(before)) / error)
