"""Takes samples to the host, makes snapshots of them, and passes those through the checks to the sinks."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from lit_layerstats._failures import Guard, WarnOnce, warn_again
from lit_layerstats._pages import with_pointer
from lit_layerstats.checks import Finding
from lit_layerstats.checks.runner import CheckRunner
from lit_layerstats.checks.step import RunContext
from lit_layerstats.engine.adapter import LoopAdapter
from lit_layerstats.engine.early_findings import EarlyFindings, Held
from lit_layerstats.engine.planning import Planner
from lit_layerstats.engine.rank_merge import (
    FAILURES,
    HAS_CHANGED,
    IS_LOST,
    IS_UNFINISHED,
    SCALARS,
    RankMerge,
    Values,
    move_to_host,
)
from lit_layerstats.engine.replay import likely_setting
from lit_layerstats.engine.results import Results
from lit_layerstats.engine.schedule import Schedule
from lit_layerstats.engine.settings import Settings
from lit_layerstats.engine.step_scalars import Backup, Entry, ScalarKeeper, unpack
from lit_layerstats.layout import take_inventory
from lit_layerstats.stats.base import Channel, Merge, Plan, Source
from lit_layerstats.stats.parameters import StepInfoSource
from lit_layerstats.stats.snapshot import (
    Flags,
    Floats,
    Snapshot,
    SourceStats,
    StepScalars,
    flatten,
    roll_up_many,
    without_scopes_of,
)
from lit_layerstats.summary import WIDTH, Column, empty
from lit_layerstats.tensors.distributed import Turns

# With record_every_step, samples stay on the device until a logged step, or until there are this many or they take
# this much memory. The smaller count applies when a finding may stop the run.
MOST_QUEUED = 100
MOST_QUEUED_TO_STOP = 20
MOST_QUEUED_BYTES = 64 << 20

RolledUp = dict[Channel, SourceStats]


@dataclass(frozen=True)
class Sample:
    """A sampled step's channels, merged over the ranks and perhaps still on the device."""

    step: int
    plan: Plan
    values: Values
    may_log: bool
    has_raised: bool = False
    merge: RankMerge | None = None
    """On several ranks. Until the host has finished it, `values` are the results of its collectives."""


@dataclass(frozen=True)
class Outcome:
    """What the end of a step brings. It is the same on every rank."""

    values: dict[str, float] | None = None
    """None unless the step is logged."""
    findings: list[Finding] = field(default_factory=list)
    should_stop: bool = False
    has_model_changed: bool = False
    """Whether some rank's model is no longer the one that the ranks agreed on."""


@dataclass(frozen=True)
class Run:
    """What every sink is given."""

    adapter: LoopAdapter
    settings: Settings
    results: Results
    guard: Guard


class Sink:
    """Lives for one run, on rank 0 unless it says otherwise. An exception in a method is one warning."""

    work = "writing the statistics"
    """What has failed, in the words of that warning."""
    is_on_every_rank = False

    def __init__(self, run: Run) -> None:
        self.run = run

    def start(self, step: int) -> None:
        """`step` is the first one that this run takes."""

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        """Called for each sampled step, in order. If it is logged, `run.results.latest` has its keys and values."""
        raise NotImplementedError

    def follow(self, scalars: StepScalars) -> None:
        """Called from any thread, with steps since the last sample. A later call or sample may repeat them."""

    def add_scalars(self, step: int, values: Mapping[str, Any]) -> None:
        """Called with what the user has logged, on any step. The tensors among it may be on the device."""

    def conclude(self) -> None:
        """Called once the checks have said all, while the loggers are still open."""

    def flush(self, *, after_exception: bool) -> None:
        """Called for each checkpoint, and at the end."""

    def close(self) -> None:
        """Called after the last flush of a run that ended without an exception."""


class Pipeline:
    """Owns a run's checks and sinks, and the samples that the host has yet to look at. It runs no collective."""

    def __init__(
        self, run: Run, sinks: Sequence[type[Sink]], planner: Planner, schedule: Schedule, warn_once: WarnOnce
    ) -> None:
        self._adapter = run.adapter
        self._settings = run.settings
        self._results = run.results
        self._guard = run.guard
        self._schedule = schedule
        self._warn_once = warn_once
        self._sinks = [kind(run) for kind in sinks if run.adapter.is_global_zero or kind.is_on_every_rank]
        self._planner = planner
        self._early = EarlyFindings(run.settings.prefix, planner.plan.ranks)
        self._checks: CheckRunner | None = None
        self._backup: Backup | None = None
        self._queue: deque[Sample] = deque()
        # Counted apart from the queue, which a checkpoint may empty on one rank alone.
        self._queued = 0
        self._queued_bytes = 0
        self._must_stop = False
        self._has_model_changed = False
        self._ended_step = -1
        self._flushed_step = -1

    @property
    def has_started(self) -> bool:
        return self._checks is not None

    @property
    def ended_step(self) -> int:
        return self._ended_step

    def start(self, step: int) -> None:
        """Only once a step has run is it certain that a checkpoint, if there is one, has been loaded."""
        if self.has_started:
            return
        settings = self._settings
        planner = self._planner
        self._checks = CheckRunner(
            settings.known_checks,
            settings.thresholds,
            self._guard,
            RunContext(
                first_step=self._adapter.first_step,
                prefix=settings.prefix,
                words=self._adapter.words,
                world_size=planner.plan.ranks.world_size,
                resumed_at=step if step > self._adapter.first_step else None,
            ),
            memory=self._results.memory,
            findings=self._results.findings,
            never_silenced=settings.stop_on,
            on_note=self._results.set_note,
        )
        self._tell_sinks(lambda sink: sink.start(step))
        if settings.history:
            self._backup = Backup(
                partial(_follow, self._sinks), lambda: planner.plan.ranks, f"{settings.prefix}/{step}"
            )

    def end_step(self, step: int) -> None:
        self.start(step)
        self._ended_step = step

    def _tell_sinks(self, event: Callable[[Sink], None]) -> None:
        for sink in self._sinks:
            with self._guard(sink.work):
                event(sink)

    @property
    def must_stop(self) -> bool:
        return self._must_stop

    def stop(self) -> None:
        """All ranks call this in the same step."""
        self._must_stop = True

    def announce(self, finding: Finding, step: int, *, is_on_every_rank: bool = False) -> None:
        """Report at once what this rank has found in `step`, between two samples."""
        self.start(step)
        self._early.cover(finding.name, step)
        is_first = True
        if not is_on_every_rank:
            with self._guard("telling the other ranks of a finding"):
                news, is_first = self._early.post(finding, self._results.findings)
                self._take_up(news)
        if not is_first:
            return
        self._results.findings.append(finding)
        if self._planner.plan.ranks.world_size == 1:
            self._must_stop |= self._settings.stops_at(finding)
        if self._adapter.is_global_zero or not is_on_every_rank:
            self._alert([finding])
        self._tell_sinks(partial(_write, Snapshot(finding.step), [finding]))

    def turns(self, step: int, *, is_suspect: bool) -> Turns:
        """For a rank that has just noticed that `step` is bad, and may have something to announce."""
        self.start(step)
        return self._early.turns(step, is_suspect=is_suspect)

    def hear_other_ranks(self) -> None:
        """Take up what they have announced so far."""
        with self._guard("hearing the other ranks' findings"):
            self._take_up(self._early.from_other_ranks(self._results.findings))

    def _take_up(self, findings: list[Finding]) -> None:
        self._results.findings += findings
        for finding in findings:
            self._tell_sinks(partial(_write, Snapshot(finding.step), [finding]))

    def hold(self, held: Held, step: int) -> None:
        """Keep what this rank has found in `step` until the checks have seen that step."""
        self.start(step)
        self._early.hold(held)

    def cover(self, name: str, step: int) -> None:
        """A finding of this name has been made that accounts for `step`, so the checks' own would repeat it."""
        self._early.cover(name, step)

    def _reconciled(self, found: list[Finding], step: float, *, asks_other_ranks: bool) -> list[Finding]:
        """What to report in place of the checks' findings. Those that other ranks have announced are taken up first."""
        if asks_other_ranks or found or self._early.is_waiting:
            self.hear_other_ranks()
        return self._early.reconciled(found, step)

    def add_scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self._tell_sinks(lambda sink: sink.add_scalars(step, values))
        if step <= self._flushed_step:  # A run that resumes from that checkpoint won't log them again.
            self._tell_sinks(lambda sink: sink.flush(after_exception=False))

    def back_up(self, entry: Entry | None) -> None:
        """Of a step whose scalars won't reach the history with a sample just now."""
        if self._backup is not None and entry is not None:
            with self._guard("keeping the loss"):
                self._backup.add(entry)

    def add(self, sample: Sample) -> bool:
        """Queue a sample, and say whether the queue is due to be read."""
        self._queue.append(sample)
        self._queued += 1
        self._queued_bytes += sum(value.nbytes for value in sample.values.values())
        most = MOST_QUEUED_TO_STOP if self._settings.stop_on else MOST_QUEUED
        has_room = self._queued < most and self._queued_bytes <= MOST_QUEUED_BYTES
        is_awaited = self._early.is_waiting and sample.merge is None
        return sample.may_log or is_awaited or not (self._settings.record_every_step and has_room)

    def take_outcome(self) -> Outcome:
        """Read the queue. All ranks do so after the same step."""
        self._queued = 0
        self._queued_bytes = 0
        known = len(self._results.findings)
        latest = self._results.latest
        self._drain()
        outcome = Outcome(
            values=None if self._results.latest is latest else self._results.latest,
            findings=self._results.findings[known:],
            should_stop=self._must_stop,
            has_model_changed=self._has_model_changed,
        )
        self._has_model_changed = False
        return outcome

    def _drain(self) -> None:
        with self._guard("reading the summaries") as attempt:
            move_to_host([sample.values for sample in self._queue])
            for sample in list(self._queue):
                if sample.merge is not None:
                    sample.merge.finish()
        if attempt.failed:
            self._queue.clear()
        samples = list(self._queue)
        rolled_up = {}
        with self._guard("reading the summaries"):
            found = roll_up_steps([(sample.values, sample.plan) for sample in samples])
            rolled_up = dict(zip(map(id, samples), found, strict=True))
        while self._queue:  # A signal handler that saves a checkpoint may empty it at any point.
            sample = self._queue.popleft()
            with self._guard("reading the summaries"):
                # If they failed together, each is tried alone, so that only the step at fault is lost.
                self._read(sample, rolled_up.get(id(sample)) or roll_up_steps([(sample.values, sample.plan)])[0])

    def _read(self, sample: Sample, rolled_up: RolledUp) -> None:
        step = sample.step
        if is_set(sample.values, IS_LOST):
            self._warn_once("lost", f"step {step} has no statistics, since a rank failed to merge its own")
            return
        self._has_model_changed |= is_set(sample.values, HAS_CHANGED)
        snapshot = assemble(step, sample.values, rolled_up, sample.plan)
        if self._backup is not None and snapshot.scalars is not None:
            self._backup.skip_to(step)
        is_logged = sample.may_log and self._schedule.settle(step, snapshot.info)
        is_scheduled = is_logged or self._schedule.is_early(step)
        snapshot = replace(snapshot, is_logged=is_logged, is_scheduled=is_scheduled, has_raised=sample.has_raised)
        self._results.layout = sample.plan.layout
        self._results.last_step = step
        findings = self._check(snapshot, sample.plan)
        shown = snapshot
        if is_set(sample.values, IS_UNFINISHED) and not findings:  # They are shown once they cover a whole step.
            unfinished = {source.name for source in sample.plan.sources if source.follows_data}
            finished = {name: stats for name, stats in snapshot.sources.items() if name not in unfinished}
            shown = replace(snapshot, sources=finished)
        if is_logged:
            self._results.latest = self._keys_of(shown, sample.plan)
        self._write(shown, findings)
        if is_logged:
            self._explain_absences(sample, snapshot)

    def _check(self, snapshot: Snapshot, plan: Plan) -> list[Finding]:
        if self._checks is None:
            return []
        findings: list[Finding] = []
        with self._guard("checking the layers"):
            findings = self._checks.examine(snapshot)
        # Only what all ranks have found may stop them.
        self._must_stop |= any(self._settings.stops_at(finding) for finding in findings)
        with self._guard("checking the layers"):
            has_nan = snapshot.scalars is not None and bool(snapshot.scalars.is_nonfinite.any())
            findings = [self._with_likely_setting(finding) for finding in findings]
            findings = self._reconciled(findings, snapshot.step, asks_other_ranks=has_nan)
        self._results.findings += findings
        if snapshot.is_scheduled or findings:
            self._results.checks_that_ran = self._checks.checks_that_ran()
            self._results.checks_that_failed = self._checks.checks_that_failed()
        if plan.ranks.world_size == 1:
            self._must_stop |= any(self._settings.stops_at(finding) for finding in findings)
        return findings

    def _with_likely_setting(self, finding: Finding) -> Finding:
        """For a NaN that was born in the optimizer's step, which the checks can't ask for its settings."""
        if finding.name != "nonfinite" or finding.source != "update":
            return finding
        weight = take_inventory(self._adapter.model()).parameters.get(finding.tensor or "")
        setting = None if weight is None else likely_setting(weight, self._adapter.optimizers())
        return replace(finding, advice=setting) if setting else finding

    def _write(self, snapshot: Snapshot, findings: list[Finding]) -> None:
        """A check of the user's may find something on one rank alone, which then raises the alert itself."""
        alerts = findings if self._adapter.is_global_zero else []
        own_checks = self._settings.extra_checks or ()
        if any(finding.name in own_checks for finding in findings):
            with self._guard("telling the other ranks of a finding"):
                claimed = [each for each in findings if each.name in own_checks and self._early.claims(each)]
                alerts = [each for each in alerts if each.name not in own_checks] + claimed
        self._alert(alerts)
        self._tell_sinks(partial(_write, snapshot, findings))

    def _alert(self, findings: list[Finding]) -> None:
        """On one rank for each finding. Rank 0 has its console to warn for it."""
        for finding in findings:
            for number, function in enumerate(self._settings.on_finding or (), start=1):
                with self._guard(f"on_finding's function {number}"):
                    function(finding)
            if not self._adapter.is_global_zero:
                warn_again(with_pointer(str(finding), finding.name))

    def _keys_of(self, snapshot: Snapshot, plan: Plan) -> dict[str, float]:
        settings = self._settings
        values = flatten(
            snapshot.sources,
            detail=settings.detail,
            stats=settings.stats,
            prefix=settings.prefix,
            taken=plan.layout.scope_names,
        )
        if settings.skip_on:
            values[f"{settings.prefix}findings/skipped_steps"] = float(self._results.bad_steps.get("skipped", 0))
        if self._results.findings:
            values[f"{settings.prefix}findings/count"] = float(len(self._results.findings))
        return values

    def _explain_absences(self, sample: Sample, snapshot: Snapshot) -> None:
        plan = sample.plan
        usable = usable_sources(sample.values, plan)
        asked_for = [source for source in plan.sources if source.is_public and not source.is_for_checks]
        failed = [source.name for source in asked_for if source not in usable]
        if failed and plan.ranks.world_size > 1:
            message = f"step {sample.step} has no {failed} keys, since a rank failed to read them"
            self._warn_once("failed elsewhere", message)
        if plan.layout.tensors:
            for source in usable:
                source.explain(snapshot)

    def conclude(self, scalars: ScalarKeeper, *, is_complete: bool) -> None:
        if self._checks is None:
            return
        self._drain()
        own = None
        with self._guard("keeping the loss"):
            self._hand_over(scalars, is_last=is_complete)
            own = scalars.take_own(self._planner.plan)
        late = self._late_results() if is_complete and self._planner.plan.ranks.world_size == 1 else {}
        with self._guard("checking the layers"):
            findings = self._checks.conclude(own, is_complete=is_complete, late=late)
            self._early.wait_for_other_ranks()
            findings = self._reconciled(findings, math.inf, asks_other_ranks=True)
            if findings:
                self._results.findings += findings
                self._write(Snapshot(findings[-1].step), findings)
        self._tell_sinks(lambda sink: sink.conclude())

    def _late_results(self) -> dict[type, Any]:
        results: dict[type, Any] = {}
        for source in self._planner.plan.sources:
            with self._guard(f"reading `{source.name}`"):
                if (result := source.late_result()) is not None:
                    results[type(source)] = result
        return results

    def flush(self, scalars: ScalarKeeper, *, after_exception: bool) -> None:
        if self._checks is None:
            return
        self._drain()
        self.hear_other_ranks()
        self._results.memory = self._checks.memory()
        self._results.checks_that_ran = self._checks.checks_that_ran()
        self._results.checks_that_failed = self._checks.checks_that_failed()
        with self._guard("keeping the loss"):
            self._hand_over(scalars, is_last=False)
        self._flushed_step = self._ended_step
        self._tell_sinks(lambda sink: sink.flush(after_exception=after_exception))

    def _hand_over(self, scalars: ScalarKeeper, *, is_last: bool) -> None:
        """The scalars of the steps since the last sample. The losses of several ranks come apart from the rest."""
        if self._backup is None:
            return
        so_far = scalars.so_far(self._planner.plan) if self._adapter.is_global_zero else None
        if so_far:
            self._tell_sinks(lambda sink: sink.follow(so_far))
        self._backup.pool_now(is_last=is_last)

    def stop_backup(self) -> None:
        if self._backup is not None:
            self._backup.close()
            self._backup = None

    def restart(self) -> None:
        self.stop_backup()
        self._checks = None
        self._early.restart()
        self._must_stop = False
        self._ended_step = -1
        self._flushed_step = -1

    def close(self) -> None:
        self._tell_sinks(lambda sink: sink.close())


def is_set(values: Values, flags: Channel, index: int = 0) -> bool:
    return flags in values and bool(values[flags][index] > 0)


def usable_sources(values: Values, plan: Plan) -> list[Source]:
    """A source that failed on any rank is left out on all of them. So is a collector that wasn't read."""
    if is_set(values, IS_LOST):
        return []
    flags = values[FAILURES].tolist() if FAILURES in values else [0] * len(plan.sources)
    return [
        source
        for source, flag in zip(plan.sources, flags, strict=True)
        if not flag > 0 and (not source.is_for_checks or any(map(values.__contains__, source.channels)))
    ]


def roll_up_steps(steps: Sequence[tuple[Values, Plan]]) -> list[RolledUp]:
    """The statistics of each step's summaries. All tables that have the same scopes are rolled up together."""
    rolled_up: list[RolledUp] = [{} for _ in steps]
    alike: dict[int, list[tuple[RolledUp, Channel, Floats, Flags | None]]] = defaultdict(list)
    for own, (values, plan) in zip(rolled_up, steps, strict=True):
        for source in usable_sources(values, plan):
            for channel in source.channels:
                if channel.merge is not Merge.SUMMARIES or channel not in values:
                    continue
                table = np.asarray(values[channel])
                if table[:, Column.SIZE].any():
                    alike[id(channel.scopes)].append((own, channel, table, _unusable_rows(source, channel, table)))
    for entries in alike.values():
        found = roll_up_many([table for _, _, table, _ in entries], entries[0][1].scopes)
        for (own, channel, _, wrong), stats in zip(entries, found, strict=True):
            own[channel] = stats if wrong is None else without_scopes_of(wrong, stats)
    return rolled_up


def assemble(step: int, values: Values, rolled_up: RolledUp, plan: Plan) -> Snapshot:
    logged: dict[str, SourceStats] = {}
    unlogged: dict[str, SourceStats] = {}
    results: dict[type, Any] = {}
    inexact: set[str] = set()
    for source in usable_sources(values, plan):
        merged: dict[Channel, Any] = {}
        for channel in source.channels:
            if channel.merge is not Merge.SUMMARIES:
                merged[channel] = values[channel] if channel in values else channel.blank()
            elif channel in rolled_up:
                merged[channel] = rolled_up[channel]
        results[type(source)] = source.result(merged)
        reading = source.interpret(merged)
        for name, stats in reading.stats.items():
            if stats.values["size"].any():
                owner = unlogged if source.is_for_checks else logged
                owner[name] = stats
        unlogged.update(reading.unlogged)
        inexact.update(reading.inexact)
        if source.adds_to in logged and reading.additions:  # It comes after that source.
            logged[source.adds_to] = _with_additions(logged[source.adds_to], reading.additions)
    unlogged |= {name: logged.pop(name) for name in inexact & logged.keys()}
    totals, counts, maxima = (np.asarray(values.get(channel, ())) for channel in SCALARS)
    scalars = unpack(step, totals, counts, maxima, plan.ranks.world_size) if len(totals) else None
    return Snapshot(step, logged, results.get(StepInfoSource), unlogged=unlogged, results=results, scalars=scalars)


def _with_additions(stats: SourceStats, additions: Mapping[str, Mapping[str, float]]) -> SourceStats:
    added = {name: np.array([found.get(s.name, np.nan) for s in stats.scopes]) for name, found in additions.items()}
    return replace(stats, values={**stats.values, **added})


def _unusable_rows(source: Source, channel: Channel, table: Floats) -> Flags | None:
    """Those that are unknown, or hold more or less than their tensor. They are emptied."""
    layout = source.plan.layout
    sizes = table[:, Column.SIZE]
    rows: Flags = np.isnan(sizes)
    if channel.holds_parameters and (wrong := (sizes > 0) & (np.abs(sizes - layout.sizes) > 0)).any():
        row = int(wrong.argmax())
        tensor = layout.tensors[row]
        source.plan.warn_once(
            f"partial {source.name}",
            f"`{source.name}` leaves out {wrong.sum()} tensors, and their scopes: {tensor.path} should have "
            f"{tensor.size:,} elements, and {sizes[row]:,.0f} were found. It was resized, or is sharded in an unknown "
            "way",
        )
        rows |= wrong
    if not rows.any():
        return None
    table[rows] = empty(1, histograms=table.shape[1] > WIDTH).numpy()
    return rows


def _write(snapshot: Snapshot, findings: list[Finding], sink: Sink) -> None:
    sink.write(snapshot, findings)


def _follow(sinks: list[Sink], scalars: StepScalars) -> None:
    for sink in sinks:
        sink.follow(scalars)
