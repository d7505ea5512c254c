"""What goes into the history, and when."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from lit_layerstats.engine.schedule import FIRST_STEPS
from lit_layerstats.engine.sinks import scalars
from lit_layerstats.engine.sinks.base import Run, Sink
from lit_layerstats.engine.sinks.describing import describe, paths_of
from lit_layerstats.engine.sinks.evidence import Evidence
from lit_layerstats.health import Finding
from lit_layerstats.layout import Detail, Layout
from lit_layerstats.snapshot import Snapshot, SourceStats
from lit_layerstats.snapshot.evidence import Trail
from lit_layerstats.storage.about import About
from lit_layerstats.storage.background import Background
from lit_layerstats.storage.opening import open_history
from lit_layerstats.storage.side_parts import Counts
from lit_layerstats.storage.writer import HistoryWriter

STEPS_BEFORE_A_FINDING, STEPS_AFTER_A_FINDING = 20, 10
# What a waiting sample takes besides its numbers.
_JOB_BYTES = 8 << 10
# The scalars of samples that aren't kept wait for the next one that is, or until there are this many.
_MOST_TRAILS = 100

Job = Callable[[], None]


class History(Sink):
    """Owns the history's writer and its thread, and the latest unscheduled samples and evidence, kept for a finding.

    Training waits for the thread only at a finding, at a flush, and while the queue is full.
    """

    work = "writing the history"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._writer: HistoryWriter | None = None
        self._recent: deque[Snapshot] = deque(maxlen=STEPS_BEFORE_A_FINDING)
        self._evidence = Evidence()
        self._keep_until, self._background = -1, Background()
        self._trails, self._numbers = list[Trail](), scalars.LoggedNumbers()
        self._about = About()
        self._layout: Layout | None = None

    def start(self, step: int) -> None:
        settings, results, loop = self.run.settings, self.run.results, self.run.loop
        if settings.history and (root := settings.dirpath or loop.folder()) is not None:
            import_module("pyarrow.parquet")  # Not on the thread: a fork during an import could leave a lock held.
            if results.history:
                import_module("lit_layerstats.storage.reader")
            self._about, self._layout = describe(self.run), None
            writer = open_history(settings.dirpath, root, results.history, step, version_depth=loop.version_depth())
            self._writer = writer
            # A resume has the earlier findings already. Its checkpoint may be from the end of a step whose number is
            # now used again.
            writer.add_findings([each for each in results.findings if each.step >= step or not writer.is_resumed])
            writer.describe(self._about)
            self._background.add(writer.flush, _JOB_BYTES)

    def add_scalars(self, step: int, values: Mapping[str, Any]) -> None:
        if self.run.settings.history:
            self._numbers.add(step, values)

    def follow(self, trail: Trail) -> None:
        if self._writer is not None:
            self._trails.append(trail)

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        if (writer := self._writer) is None:
            return
        if snapshot.trail is not None:
            self.follow(snapshot.trail)
        self._evidence.note(snapshot)
        if findings:
            self._keep_until = snapshot.step + STEPS_AFTER_A_FINDING
        kept = snapshot.sources
        if not snapshot.is_scheduled and snapshot.step > self._keep_until:
            self._recent.append(snapshot)
            if len(self._trails) < _MOST_TRAILS:
                return
            kept = {}
        counts = list(_counts(kept, snapshot.step, self.run.settings.detail))
        sample = Snapshot(snapshot.step, {name: replace(stats, histograms=None) for name, stats in kept.items()})
        job = self._job(writer, sample, counts)
        if findings:
            earlier = [*self._take_recent(), *self._evidence.cited_by(findings)]
            jobs = [partial(writer.append, each) for each in earlier]
            self._background.finish(*jobs, job, partial(writer.add_findings, findings))
        else:
            nbytes = sum(column.nbytes for stats in kept.values() for column in stats.values.values())
            self._background.add(job, nbytes + sum(3 * each.counts.nbytes for each in counts) + _JOB_BYTES)
            if snapshot.step - self.run.loop.first_step == FIRST_STEPS - 1:  # The next sample may be a long way off.
                self._background.add(writer.flush, _JOB_BYTES)

    def flush(self, *, after_exception: bool) -> None:
        if (writer := self._writer) is not None:
            self._about = replace(self._about, state="failed") if after_exception else self._about
            jobs = [partial(writer.append, each) for each in (self._take_recent() if after_exception else ())]
            try:
                self._background.finish(*jobs, self._job(writer), writer.flush)
            finally:
                self.run.results.history = {"path": writer.path, "attempt": writer.attempt, "id": writer.run_id}

    def close(self) -> None:
        self._about = replace(self._about, state="finished")
        self.flush(after_exception=False)

    def _take_recent(self) -> list[Snapshot]:
        return [self._recent.popleft() for _ in range(len(self._recent))]

    def _job(self, writer: HistoryWriter, sample: Snapshot | None = None, counts: Sequence[Counts] = ()) -> Job:
        """It gives the writer a sample, the scalars that are waiting, and what is now known of the run."""
        results, trails, numbers = self.run.results, self._trails, self._numbers.take()
        if results.layout is not self._layout and results.layout is not None:
            self._about, self._layout = replace(self._about, paths=paths_of(results.layout)), results.layout
        about, self._trails = replace(self._about, checks_that_ran=results.checks_that_ran), []

        def job() -> None:
            writer.describe(about)
            writer.add_scalars([*map(scalars.of_trail, trails), numbers])
            writer.add_histograms(counts)
            if sample is not None:
                writer.append(sample)

        return job


def _counts(sources: Mapping[str, SourceStats], step: int, detail: Detail) -> Iterator[Counts]:
    """The histograms that the loggers get."""
    for source, stats in sources.items():
        if stats.histograms is not None:
            rows, names = stats.shown_at(detail)
            picks, buckets, counts = stats.histograms[rows].nonzero()
            if len(picks):
                yield Counts(step, source, names, picks, buckets.astype(np.int16), counts)
