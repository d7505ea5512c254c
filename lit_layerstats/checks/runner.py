"""Runs the checks over a run's sampled steps, turns their detections into one finding for each cause, and keeps their
states for checkpoints.
"""

import math
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from numbers import Real
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch
from torch import Tensor

from lit_layerstats._failures import Guard, warn
from lit_layerstats.checks.base import Check, Detection
from lit_layerstats.checks.default_chart import default_chart, own_collectors
from lit_layerstats.checks.evidence import Readings
from lit_layerstats.checks.finding import Chart, Finding
from lit_layerstats.checks.step import Parts, Progress, RunContext, RunEnd, SampledStep
from lit_layerstats.stats.snapshot import Snapshot, StepScalars

_T = TypeVar("_T")

# How a plain PyTorch loop writes the fixes. Each other loop replaces those that it has its own way for.
_WORDS = {
    "clip": "torch.nn.utils.clip_grad_norm_",
    "mixed": "torch.autocast",
    "zero_grad": "optimizer.zero_grad()",
    "backward": "loss.backward()",
    "train": "model.train() before training, and again after each evaluation",
    "schedule": "call scheduler.step() after every optimizer step, and not once an epoch",
    "sampler": "a DistributedSampler, or split the data by rank",
}
# A check that a cause has silenced may speak again after this many clean samples.
_RECOVERY = 10
# A check that first sees a run after this many steps has missed its start.
_START = 10
# After this many logged steps, keys that none has had are taken for a mistake. A loss scaler skips fewer at the start.
_MOST_STEPS_WITHOUT_KEYS = 20
# The checks' memory has an entry for each check, and this one for the progress of the loss.
PROGRESS_KEY = "loss"


@dataclass
class _Record:
    """How one check's detections have gone. Checkpoints hold it, beside the check's own state."""

    has_run: bool = False
    """Whether it has had enough samples to make a finding."""
    samples: int = 0
    first_step: int = 0
    """How many samples it has judged, and the step of the first."""
    streak: int = 0
    """How many samples in a row have had a detection."""
    clean: int = 0
    """How many in a row have had none."""
    since: int = 0
    """The step of the streak's first sign."""
    step: float = -math.inf
    """That of the last detection."""
    place: int = 0
    """How deep in the model that reached."""
    settled: bool = False
    """Whether the fault has been reported, or put down to a cause."""
    has_note: bool = False
    scopes: list[str] = field(default_factory=list)
    """Those of its findings."""
    readings: dict[str, Readings] = field(default_factory=dict)
    """Of each collector of the user's that gives one number, for a finding's chart."""


class _Running:
    """One check in one run. It owns the state, since the user's instance may serve other runs too."""

    def __init__(self, name: str, check: Check, threshold: float, stored: object) -> None:
        kind = getattr(check, "State", None)
        self.name = name
        self.check = check
        self.threshold = None if check.threshold is None else threshold
        self.state = _restored_or_none(kind, stored) if kind and stored else None
        self.is_new = self.state is None
        if kind and self.is_new:
            self.state = kind()
        self.has_failed = False
        self.charted_collectors = [each for each in own_collectors(check) if each.size == 1]
        self._absent_key: str | None = None
        self._steps_without_keys = 0
        self._are_keys_settled = False

    def note_lookups(self, step: SampledStep) -> None:
        """`step.get` hides a misspelt key, and the check would then pass for one that has found nothing."""
        if self._are_keys_settled:
            return
        self._are_keys_settled = any(step.lookups.values())
        self._absent_key = next(iter(step.lookups))
        self._steps_without_keys += step.is_logged
        if self._steps_without_keys == _MOST_STEPS_WITHOUT_KEYS:
            self.warn_of_absent_keys()

    def warn_of_absent_keys(self) -> None:
        if self._are_keys_settled or self._absent_key is None:
            return
        self._are_keys_settled = True
        warn(
            f"the check `{self.name}` has asked only for keys that no step so far has had, such as "
            f"{self._absent_key!r}. Compare them with list(step), and see that `sources` names their source"
        )

    def call(self, work: Callable[..., _T], *arguments: object) -> _T:
        """Call `work` while the check has this run's state and threshold."""
        check = self.check
        default = check.threshold
        check.state = self.state
        check.threshold = self.threshold
        try:
            return work(*arguments)
        finally:
            self.state = check.state
            check.threshold = default


class CheckRunner:
    """Owns one run's checks, and shows them its snapshots in order. It gives the same findings on every rank.

    Args:
        checks: All that are known, by name, in the order in which they run.
        thresholds: Of those that are on.
        guard: Turns a check's exception into a warning.
        context: Its `words` need hold only those that differ from plain PyTorch's.
        memory: What `memory()` gave before a resume. A state that doesn't fit its check starts afresh.
        findings: Those from before a resume, which aren't made again.
        never_silenced: The checks that no cause silences.
        on_note: Is called with a check's name and the message of its note, or None once a finding has replaced that.
    """

    def __init__(
        self,
        checks: Mapping[str, Check],
        thresholds: Mapping[str, float],
        guard: Guard,
        context: RunContext,
        *,
        memory: Mapping[str, Any],
        findings: Iterable[Finding] = (),
        never_silenced: Collection[str] = (),
        on_note: Callable[[str, str | None], None] = lambda name, message: None,
    ) -> None:
        self._guard = guard
        self._on_note = on_note
        self._context = replace(context, words={**_WORDS, **context.words})
        self._never_silenced = never_silenced
        self._progress = _restored_or_none(Progress, memory.get(PROGRESS_KEY)) or Progress()
        self._last: SampledStep | None = None
        self._records: dict[str, _Record] = defaultdict(_Record)
        self._running: list[_Running] = []
        for name, check in checks.items():
            stored = dict(memory.get(name, {}))
            own = stored.pop("own", None)
            record = self._records[name] = _restored_or_none(_Record, stored) or _Record()
            if name in thresholds:
                self._running.append(_Running(name, check, thresholds[name], own))
            else:
                record.streak = 0
        for finding in findings:
            record = self._records[finding.name]
            if finding.scope not in record.scopes:
                record.scopes.append(finding.scope)
                record.settled = True

    def checks_that_ran(self) -> list[str]:
        """Those that could have made a finding, and haven't failed."""
        return [each.name for each in self._running if self._records[each.name].has_run and not each.has_failed]

    def checks_that_failed(self) -> list[str]:
        return [each.name for each in self._running if each.has_failed]

    def memory(self) -> dict[str, Any]:
        """In built-in types alone, since a checkpoint that held one of NumPy's could no longer be loaded safely."""
        memory = {name: _plain(record) for name, record in self._records.items()}
        for running in self._running:
            with self._guard(f"saving the state of the check `{running.name}`"):
                memory[running.name]["own"] = _plain(running.state)
        return memory | {PROGRESS_KEY: _plain(self._progress)}

    def examine(self, snapshot: Snapshot) -> list[Finding]:
        info = snapshot.info
        if info is None or not info.layout.tensors or not self._running:
            return []
        self._progress.follow(snapshot.scalars)
        is_same_model = self._last is not None and self._last.layout is info.layout
        parts = self._last.parts if self._last is not None and is_same_model else Parts(info.layout)
        step = self._last = SampledStep(snapshot, info, parts, self._progress, self._context)
        detected: set[str] = set()
        return self._ask_each(lambda running: self._examine(running, step, detected))

    def conclude(
        self, scalars: StepScalars | None, *, is_complete: bool, late: Mapping[type, Any] | None = None
    ) -> list[Finding]:
        """`scalars` are of the steps after the last sample."""
        last = self._last
        if last is None:
            return []
        self._progress.follow(scalars)
        completes = {each.name: is_complete and not self._has_found(each.check.skips_after) for each in self._running}
        step = scalars.steps[-1] if scalars else last.step
        end = RunEnd(last, scalars, step, is_complete, late or {})
        return self._ask_each(lambda each: self._conclude(each, replace(end, is_complete=completes[each.name])))

    def _ask_each(self, ask: Callable[[_Running], Finding | None]) -> list[Finding]:
        """A check that raises is turned off. Its collectors go on, so that all ranks still merge the same numbers."""
        findings = []
        with np.errstate(all="ignore"):
            for running in self._running:
                if running.has_failed:
                    continue
                try:
                    finding = running.call(ask, running)
                except Exception as error:  # noqa: BLE001  The guard reports it.
                    running.has_failed = True
                    self._records[running.name].streak = 0  # Others would wait for ever to see it confirmed.
                    self._guard.report(f"the check `{running.name}`", error, outcome="It is turned off. ")
                    continue
                if finding is not None:
                    findings.append(finding)
        return findings

    def _examine(self, running: _Running, step: SampledStep, detected: set[str]) -> Finding | None:
        """`detected` has the checks that have seen something in this step so far."""
        check = running.check
        record = self._records[running.name]
        if running.is_new:
            running.is_new = False
            if step.age >= _START:
                check.start_midway()
        if not detected.isdisjoint(check.skips_after) or not check.can_judge(step):
            return None
        for collector in running.charted_collectors:
            if (reading := step.find(collector)) is not None:
                record.readings.setdefault(collector.name, Readings()).add(step.step, reading)
        step.lookups.clear()
        returned = check.examine(step)
        if step.lookups:
            running.note_lookups(step)
        if not record.samples:
            record.first_step = step.step
        record.samples += 1
        self._note_if_run(running, step)
        found = None if returned is None else self._unless_note(running, _as_detection(returned, step))
        if found is None:
            record.streak = 0
            record.clean += 1
            record.settled &= record.clean < (check.cooldown if record.scopes else _RECOVERY)
            return None
        detected.add(running.name)
        if not self._is_news(running, found, step):
            return None
        finding = self._report(running, found, step, step.step, step.scalars)
        if finding.chart is not None and record.since < finding.step:
            return replace(finding, chart=replace(finding.chart, since=record.since))
        return finding

    def _conclude(self, running: _Running, end: RunEnd) -> Finding | None:
        if self._records[running.name].scopes:
            return None
        if end.is_complete:
            running.warn_of_absent_keys()
        end.last.lookups.clear()
        found = self._unless_note(running, _as_detection(running.check.conclude(end), end.last))
        self._note_if_run(running, end.last)
        if found is None or self._has_found(self._causes(running, found)) or self._is_noted(running):
            return None
        return self._report(running, found, end.last, end.step, end.scalars or end.last.scalars)

    def _note_if_run(self, running: _Running, step: SampledStep) -> None:
        check = running.check
        record = self._records[running.name]
        is_long_enough = record.samples >= max(1, check.patience) and step.step - record.first_step >= check.min_steps
        record.has_run = record.has_run or (is_long_enough and bool(check.has_seen_enough(step)))

    def _unless_note(self, running: _Running, found: Detection | None) -> Detection | None:
        if found is None or not found.is_note:
            return found
        self._records[running.name].has_note = True
        self._on_note(running.name, f"{found.message} {found.advice}".rstrip())
        return None

    def _has_found(self, names: Iterable[str]) -> bool:
        return any(self._records[name].scopes for name in names)

    def _is_noted(self, running: _Running) -> bool:
        causes = () if running.name in self._never_silenced else running.check.noted_causes
        return any(self._records[name].has_note for name in causes)

    def _causes(self, running: _Running, found: Detection) -> tuple[str, ...]:
        if running.name in self._never_silenced:
            return ()
        return running.check.causes if found.causes is None else found.causes

    def _is_news(self, running: _Running, found: Detection, step: SampledStep) -> bool:
        """Add a detection to its check's record, and say whether it makes a finding."""
        check = running.check
        record = self._records[running.name]
        if found.began is not None:
            record.since = found.began
        elif not record.streak:
            record.since = step.step
        record.streak += 1
        record.clean = 0
        record.step = step.step
        record.place = step.places.get(found.reach or str(found.scope), len(step.places))
        is_proven = record.streak >= check.patience and step.step - record.since >= check.min_steps
        if record.settled or found.is_suspicion or self._is_noted(running) or not (is_proven or found.is_certain):
            return False
        causes = [
            self._records[name]
            for name in self._causes(running, found)
            if name not in check.local_causes or self._records[name].place + 1 >= record.place
        ]
        for cause in causes:
            if cause.scopes and (not cause.clean or record.since - cause.step <= check.suppress_steps):
                record.settled = True
                return False
        if any(cause.streak and not cause.settled and cause.since <= record.since for cause in causes):
            return False  # A possible cause showed first, and is about to be confirmed or cleared.
        record.settled = True
        return found.scope not in record.scopes

    def _report(
        self, running: _Running, found: Detection, last: SampledStep, step: int, scalars: StepScalars | None
    ) -> Finding:
        step = step if found.step is None else int(found.step)
        epoch, batch = found.position or (scalars.position(step) if scalars else (None, None))
        found = replace(found, step=step, position=None if epoch is None or batch is None else (epoch, batch))
        check = running.check
        record = self._records[running.name]
        chart = found.chart or check.chart(found) or default_chart(check, found, last, record.readings)
        finding = Finding(
            name=running.name,
            step=step,
            scope=str(found.scope),
            source=str(found.source),
            value=_number(found.value),
            reference=_number(found.reference),
            message=check.describe(found),
            advice=found.advice or "",
            tensor=found.tensor,
            epoch=epoch,
            batch_idx=batch,
            rank=None if found.rank is None else int(found.rank),
            chart=_storable(chart),
        )
        record.scopes.append(finding.scope)
        record.has_run = True
        self._on_note(running.name, None)
        return finding


def _as_detection(returned: object, step: SampledStep) -> Detection | None:
    """What a check returned, with all that its key implies filled in."""
    if returned is True or returned is np.True_:  # As from `value > limit`, which shows only once the fault is there.
        returned = "The check's condition holds."
    if isinstance(returned, str):
        returned = Detection(returned) if returned else None
    if returned is None or returned is False or returned is np.False_:  # As from `value > limit and "message"`.
        return None
    if not isinstance(returned, Detection):
        raise TypeError(f"a check returns None, a message or a Detection; got {type(returned).__name__}")
    key = returned.key
    parsed = step.parse(key) if key else None
    value = returned.value
    if value is None and key:
        value = step.get(key)
    return replace(
        returned,
        scope=returned.scope or (parsed.scope if parsed else "model"),
        source=returned.source or (parsed.source if parsed else "check"),
        value=value,
        reference=returned.limit if returned.reference is None else returned.reference,
    )


def _storable(chart: Chart) -> Chart:
    """With Python's own floats, and only finite ones, which JSON can hold."""
    limit = _number(chart.limit)
    return replace(
        chart,
        limit=limit if math.isfinite(limit) else None,
        marks=tuple((label, float(level)) for label, level in chart.marks if math.isfinite(level)),
        otherwise=chart.otherwise and _storable(chart.otherwise),
    )


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)


def _plain(value: Any) -> Any:
    """A state in the types that JSON has. A mapping with other keys than strings becomes a list of pairs."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if is_dataclass(value):
        return {each.name: _plain(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, Mapping):
        if all(type(key) is str for key in value):
            return {key: _plain(item) for key, item in value.items()}
        return _plain(list(value.items()))
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [_plain(item) for item in value]
    raise TypeError(f"a State holds numbers, strings, arrays, containers and dataclasses; got {type(value).__name__}")


def _restored_or_none(kind: type[_T], stored: object) -> _T | None:
    """None unless what was stored fits the dataclass."""
    with suppress(TypeError, ValueError, KeyError, AttributeError):
        restored: _T = _restored(kind, stored)
        return restored
    return None


def _restored(annotation: Any, stored: Any) -> Any:
    """The inverse of `_plain`, which goes by annotations. It raises where `stored` doesn't fit them."""
    kind = get_origin(annotation) or annotation
    arguments = get_args(annotation)
    if stored is None:
        return None
    if kind in (Union, types.UnionType):
        for option in arguments:
            with suppress(TypeError, ValueError, KeyError, AttributeError):
                return _restored(option, stored)
        raise TypeError(f"{stored!r} is no {annotation}")
    if kind is Any or not isinstance(kind, type):
        return _plain(stored)
    if is_dataclass(kind):
        return _restored_dataclass(kind, stored)
    if kind in (np.ndarray, Tensor):
        return np.array(stored) if kind is np.ndarray else torch.tensor(stored)
    if issubclass(kind, Mapping):
        key_type, item_type = (*arguments, Any, Any)[:2]
        pairs = stored.items() if isinstance(stored, dict) else stored
        items = {_restored(key_type, key): _restored(item_type, item) for key, item in pairs}
        return kind(items) if issubclass(kind, dict) and kind is not defaultdict else items
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind(*_plain(stored))
    if kind is tuple and arguments and arguments[-1] is not Ellipsis:
        return tuple(_restored(each, item) for each, item in zip(arguments, stored, strict=True))
    if kind in (list, tuple, set, frozenset, deque) and isinstance(stored, list):
        return kind(_restored(arguments[0] if arguments else Any, item) for item in stored)
    if not isinstance(stored, Real if issubclass(kind, Real) else kind):
        raise TypeError(f"{stored!r} is no {annotation}")
    return stored


def _restored_dataclass(kind: Any, stored: Mapping[str, Any]) -> Any:
    try:
        annotations = get_type_hints(kind)
    except NameError:  # Postponed annotations may name what is local to a function.
        annotations = {each.name: Any for each in fields(kind)}
    values = {name: _restored(annotations[name], value) for name, value in stored.items()}
    for each in fields(kind):
        # Only the default knows a deque's `maxlen`, or a defaultdict's factory.
        default = None if each.default_factory is MISSING or each.name not in values else each.default_factory()
        if isinstance(default, deque):
            values[each.name] = deque(values[each.name], default.maxlen)
        elif isinstance(default, defaultdict):
            values[each.name] = defaultdict(default.default_factory, values[each.name])
    return kind(**values)
