"""The sink that feeds the history: what goes into it, and when. The writing itself runs on a thread of its own."""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_layerstats.checks import Finding
from lit_layerstats.engine.pipeline import Run, Sink
from lit_layerstats.history.format import OWN_SCALARS, About, merge_orders
from lit_layerstats.history.parts import HistogramRows, ScalarRows
from lit_layerstats.history.writer import HistoryWriter, open_history
from lit_layerstats.layout import Detail, Layout
from lit_layerstats.sinks.about import describe, paths_of
from lit_layerstats.stats.snapshot import Snapshot, SourceStats, StepScalars
from lit_layerstats.tensors.shards import local_part

STEPS_BEFORE_A_FINDING = 20
STEPS_AFTER_A_FINDING = 10
MOST_WAITING_BYTES = 32 << 20
"""Once the jobs in the queue hold this much memory, training waits for them."""
# What a waiting sample takes besides its numbers.
_JOB_BYTES = 8 << 10
# Each tensor takes a block of the device's memory, however small it is.
_MOST_ON_DEVICE = 100_000
_READINGS_KEPT = 20

T = TypeVar("T")
Job = Callable[[], None]
_Number = tuple[int, str, Any]
"""What the user has logged: its step, its column and its value."""


class History(Sink):
    """Hands samples, scalars and findings to the history's writer.

    Whatever it is given is written within a few seconds, whether or not more follows. Training waits for the thread
    only at a finding, at a flush, and while the queue is full. A sample that the schedule didn't ask for is kept only
    if it is near a finding.
    """

    work = "writing the history"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._writer: HistoryWriter | None = None
        self._has_started = False
        self._background = Background()
        self._scalars = WaitingScalars()
        self._about = About()
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._recent: deque[Snapshot] = deque(maxlen=STEPS_BEFORE_A_FINDING)
        self._collected = CollectedReadings()
        self._layout: Layout | None = None
        self._keep_until = -1

    def start(self, step: int) -> None:
        if self._writer is not None:  # The loop has gone back to a checkpoint, and this is the next attempt.
            self._end_attempt(self._writer)
        self._has_started = True
        settings = self.run.settings
        if not settings.history:
            return
        adapter = self.run.adapter
        root = settings.dirpath or adapter.folder()
        if root is None:
            return
        results = self.run.results
        import_module("pyarrow.parquet")  # Not on the thread: a fork during an import could leave a lock held.
        if results.history:
            import_module("lit_layerstats.history.reader")
        self._about = replace(describe(self.run), resumed_at=step if step > adapter.first_step else None)
        writer = open_history(settings.dirpath, root, results.history, step, version_depth=adapter.version_depth())
        self._writer = writer
        # A resume has the earlier findings already. Its checkpoint may be from the end of a step whose number is now
        # used again.
        writer.add_findings([each for each in results.findings if each.step >= step or not writer.is_resumed])
        writer.describe(self._about)
        self._background.add(writer.flush, _JOB_BYTES)

    def add_scalars(self, step: int, values: Mapping[str, Any]) -> None:
        if self._writer is not None or (self.run.settings.history and not self._has_started):
            self._scalars.add_numbers(step, values)
            self._flush_soon()

    def follow(self, scalars: StepScalars) -> None:
        """It touches no device, and may be called from any thread."""
        if self._writer is not None:
            self._scalars.add_step_scalars(scalars)
            self._flush_soon()

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        writer = self._writer
        if writer is None:
            return
        if snapshot.scalars is not None:
            self.follow(snapshot.scalars)
        self._scalars.bring_to_host()
        self._collected.note(snapshot)
        self._note_order(snapshot)
        if findings:
            self._keep_until = snapshot.step + STEPS_AFTER_A_FINDING
        if not snapshot.is_scheduled and snapshot.step > self._keep_until:
            self._recent.append(snapshot)
            return

        histograms = list(_histograms(snapshot, self.run.settings.detail))
        sources = {name: replace(stats, histograms=None) for name, stats in snapshot.sources.items()}
        job = self._job(writer, Snapshot(snapshot.step, sources), histograms)
        if findings:
            earlier = [*self._take_recent(), *self._collected.cited_by(findings)]
            appends = [partial(writer.append, sample) for sample in earlier]
            self._background.finish(*appends, job, partial(writer.add_findings, findings))
            return
        nbytes = _JOB_BYTES + sum(3 * rows.counts.nbytes for rows in histograms)
        nbytes += sum(column.nbytes for stats in sources.values() for column in stats.values.values())
        try:
            self._background.add(job, nbytes)
        finally:
            self._flush_soon()

    def flush(self, *, after_exception: bool) -> None:
        writer = self._writer
        if writer is None:
            return
        appends: list[Job] = []
        if after_exception:
            self._about = replace(self._about, state="failed")
            appends = [partial(writer.append, sample) for sample in self._take_recent()]
        try:
            self._scalars.bring_to_host()
        finally:  # A device that has failed must not cost what is on the host.
            self._finish(writer, *appends, self._job(writer), writer.flush)

    def close(self) -> None:
        writer = self._writer
        if writer is not None:
            self._about = replace(self._about, state="finished")
            self._finish(writer, self._job(writer), writer.close)

    def _end_attempt(self, writer: HistoryWriter) -> None:
        self._writer = None
        with self.run.guard(self.work):
            self._background.finish(self._job(writer), writer.close)
        self._scalars = WaitingScalars()
        self._forget_steps()

    def _finish(self, writer: HistoryWriter, *jobs: Job) -> None:
        try:
            self._background.finish(*jobs)
        finally:
            self.run.results.history = {"path": writer.path, "attempt": writer.attempt, "id": writer.run_id}

    def _flush_soon(self) -> None:
        writer = self._writer
        if writer is not None:
            self._background.add_later(partial(_flush_with, writer, self._scalars), writer.seconds_to_flush)

    def _note_order(self, snapshot: Snapshot) -> None:
        """A scope that runs for the first time, as under LayerDrop, goes after the one that it followed."""
        ran = snapshot.run_order
        if not set(ran) <= set(self._about.order):
            self._about = replace(self._about, order=merge_orders(self._about.order, ran))

    def _take_recent(self) -> list[Snapshot]:
        return [self._recent.popleft() for _ in range(len(self._recent))]

    def _job(
        self, writer: HistoryWriter, sample: Snapshot | None = None, histograms: Sequence[HistogramRows] = ()
    ) -> Job:
        """It gives the writer a sample, the scalars that are waiting, and what is now known of the run."""
        results = self.run.results
        if results.layout is not self._layout and results.layout is not None:
            self._layout = results.layout
            self._about = replace(self._about, paths=paths_of(results.layout))
        about = replace(
            self._about,
            checks_that_ran=results.checks_that_ran,
            checks_that_failed=results.checks_that_failed,
            notes=results.notes,
        )
        scalars = self._scalars

        def job() -> None:
            writer.describe(about)
            writer.add_scalars(scalars.take())
            writer.add_histograms(histograms)
            if sample is not None:
                writer.append(sample)

        return job


class Background:
    """Runs jobs one after another, on a thread that lives while there are any.

    A job's exception is raised by a later call of `add` or `finish`. It takes no lock that isn't reentrant: a signal
    handler or the garbage collector may flush a history at any point.
    """

    def __init__(self) -> None:
        self._jobs: deque[tuple[Job, int]] = deque()
        self._errors: list[Exception] = []
        self._timer: threading.Timer | None
        self._start_in_this_process()

    def add(self, job: Job, nbytes: int = 0) -> None:
        """`nbytes` is the memory that the job holds. If the queue is full this waits, so that no job is dropped."""
        self._jobs.append((job, nbytes))
        if len(self._jobs) == 1:
            with suppress(RuntimeError):  # No thread starts while Python exits. The job then waits for `finish`.
                threading.Thread(target=self._work, name="lit_layerstats-history", daemon=False).start()
        if sum(size for _, size in self._jobs.copy()) > MOST_WAITING_BYTES:
            self._work()
        self._raise_first_error()

    def add_later(self, job: Job, seconds: float) -> None:
        """Run a job after some seconds, unless one is already waiting for its time. `finish` calls it off."""
        if self._timer is None:
            self._timer = timer = threading.Timer(seconds, self._on_time, [job])
            timer.name = "lit_layerstats-history-timer"
            timer.daemon = True  # Python doesn't wait for it at exit, where `finish` does its work.
            with suppress(RuntimeError):  # As in `add`.
                timer.start()

    def finish(self, *jobs: Job) -> None:
        """Add these jobs, and return once all are done. One that fails doesn't keep the later ones from running."""
        timer = self._timer
        self._timer = None
        if timer is not None and self._process == os.getpid():
            timer.cancel()
        self._jobs.extend((job, 0) for job in jobs)
        self._work()
        self._raise_first_error()

    def _start_in_this_process(self) -> None:
        self._lock = threading.RLock()
        self._is_in_job = False
        self._process = os.getpid()
        self._timer = None

    def _on_time(self, job: Job) -> None:
        def start() -> None:
            # Only now may the next timer begin, so that they don't pile up behind a disk that stands still. The job
            # goes behind all that were added while this timer stood for them.
            self._timer = None
            self._jobs.append((job, 0))

        self._jobs.append((start, 0))
        self._work()

    def _work(self) -> None:
        if self._process != os.getpid():  # A forked child has the lock, but not the thread that may be holding it.
            self._start_in_this_process()
        with self._lock:
            # A call from inside a job leaves the rest to the loop that is running that job.
            while self._jobs and not self._is_in_job:
                self._is_in_job = True
                try:
                    job, _ = self._jobs.popleft()
                    job()
                except Exception as error:  # noqa: BLE001  It is raised on the training thread.
                    self._errors.append(error)
                finally:
                    self._is_in_job = False

    def _raise_first_error(self) -> None:
        errors = self._errors
        self._errors = []
        if errors:
            raise errors[0]


class WaitingScalars:
    """Holds the steps' own scalars and the user's numbers until the writer takes them.

    The training thread adds them, and the writer's thread takes them. Only the training thread reads a device: a copy
    from another thread would be on another stream, and would break the capture of a CUDA graph.
    """

    def __init__(self) -> None:
        self._step_scalars: deque[StepScalars] = deque()
        self._on_host: deque[_Number] = deque()
        self._on_device: deque[_Number] = deque()
        self._last_taken: StepScalars | None = None

    def add_step_scalars(self, scalars: StepScalars) -> None:
        self._step_scalars.append(scalars)

    def add_numbers(self, step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if not is_number(value):
                continue
            column = f"logged_{name}" if name in (*OWN_SCALARS, "step") else str(name)
            if isinstance(value, Tensor) and not value.is_cpu:
                self._on_device.append((step, column, value))
            else:
                self._on_host.append((step, column, value))
        if len(self._on_device) >= _MOST_ON_DEVICE:
            self.bring_to_host()

    def bring_to_host(self) -> None:
        """It waits for the device, if the user has logged a tensor that is there."""
        if entries := _take_all(self._on_device):
            values = _floats(entries).tolist()
            self._on_host.extend((step, name, value) for (step, name, _), value in zip(entries, values, strict=True))

    def take(self) -> Iterator[ScalarRows]:
        """What is on the host."""
        for scalars in _take_all(self._step_scalars):
            yield _new_rows(scalars, self._last_taken)
            self._last_taken = scalars
        if entries := _take_all(self._on_host):
            code_of: dict[str, int] = {}
            codes = np.array([code_of.setdefault(name, len(code_of)) for _, name, _ in entries], np.int64)
            steps = np.array([step for step, _, _ in entries], np.int64)
            yield ScalarRows(list(code_of), codes, steps, _floats(entries))


class CollectedReadings:
    """Keeps the latest readings of each source that only the checks have asked for, in case a finding cites them."""

    def __init__(self) -> None:
        self._readings: dict[str, deque[tuple[int, SourceStats]]] = defaultdict(lambda: deque(maxlen=_READINGS_KEPT))

    def note(self, snapshot: Snapshot) -> None:
        for source, stats in snapshot.unlogged.items():
            self._readings[source].append((snapshot.step, stats))

    def cited_by(self, findings: Sequence[Finding]) -> Iterator[Snapshot]:
        for source in dict.fromkeys(map(self._source_of, findings)):
            for step, stats in self._readings.get(source, ()):
                yield Snapshot(step, {source: stats})

    def _source_of(self, finding: Finding) -> str:
        """That of its chart, which may show what a collector read for it."""
        charted = finding.chart.source if finding.chart else None
        return charted if charted is not None and charted in self._readings else finding.source


def is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex())


def _take_all(waiting: deque[T]) -> list[T]:
    """Another thread may add to it meanwhile, and a signal handler may empty it."""
    taken = []
    with suppress(IndexError):
        for _ in range(len(waiting)):
            taken.append(waiting.popleft())
    return taken


def _floats(entries: list[_Number]) -> NDArray[np.float64]:
    """The tensors of one device and dtype come in one copy."""
    values = np.empty(len(entries))
    alike: dict[object, dict[int, Tensor]] = {}
    for index, (_, _, value) in enumerate(entries):
        if isinstance(value, Tensor):
            alike.setdefault((value.device, value.dtype), {})[index] = local_part(value).reshape(())
        else:
            values[index] = value
    for tensors in alike.values():
        values[list(tensors)] = torch.stack(list(tensors.values())).detach().cpu().double().numpy()
    return values


def _flush_with(writer: HistoryWriter, scalars: WaitingScalars) -> None:
    writer.add_scalars(scalars.take())
    writer.flush()


def _new_rows(scalars: StepScalars, earlier: StepScalars | None) -> ScalarRows:
    """The known numbers, but for those that the `earlier` scalars have given already."""
    values, is_new = _values_of(scalars)
    start = scalars.steps.start
    if earlier is not None:
        first = max(start, earlier.steps.start)
        end = max(first, min(scalars.steps.stop, earlier.steps.stop))
        here = slice(first - start, end - start)
        there = slice(first - earlier.steps.start, end - earlier.steps.start)
        old_values, was_known = _values_of(earlier)
        is_new[:, here] &= ~(was_known[:, there] & (values[:, here] == old_values[:, there]))
    codes, offsets = np.nonzero(is_new)
    return ScalarRows(OWN_SCALARS, codes.astype(np.int64), offsets.astype(np.int64) + start, values[is_new])


def _values_of(scalars: StepScalars) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """A row for each of `OWN_SCALARS`, and which of its numbers are known."""
    values = np.stack([scalars.epoch, scalars.batch_idx, scalars.loss, scalars.lr, scalars.scale])
    is_known = ~np.isnan(values)
    is_known[OWN_SCALARS.index("loss")] |= scalars.is_nonfinite
    return values, is_known


def _histograms(snapshot: Snapshot, detail: Detail) -> Iterator[HistogramRows]:
    """Those that the loggers get."""
    for source, stats in snapshot.sources.items():
        if stats.histograms is not None:
            rows, names = stats.shown_at(detail)
            codes, buckets, counts = stats.histograms[rows].nonzero()
            if len(codes):
                yield HistogramRows(snapshot.step, source, names, codes, buckets.astype(np.int16), counts)
