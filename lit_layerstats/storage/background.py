"""Runs writes one after another, on a thread that lives while there are any.

It takes no lock that isn't reentrant: a signal handler or the garbage collector may flush a history at any point.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

MOST_WAITING_BYTES = 32 << 20


class Background:
    """Owns a queue of jobs. A job's exception is raised by a later call of `add` or `finish`."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._errors: list[Exception] = []
        self._timer: threading.Timer | None
        self._start_in_this_process()

    def add(self, job: Callable[[], None], nbytes: int = 0) -> None:
        """`nbytes` is the memory that the job holds. If the queue is full this waits, so that no job is dropped."""
        self._jobs.append((job, nbytes))
        if len(self._jobs) == 1:
            with suppress(RuntimeError):  # No thread starts while Python exits. The job then waits for `finish`.
                threading.Thread(target=self._work, name="lit_layerstats-history", daemon=False).start()
        if sum(size for _, size in self._jobs.copy()) > MOST_WAITING_BYTES:
            self._work()
        self._raise()

    def add_later(self, job: Callable[[], None], seconds: float) -> None:
        """Run a job after some seconds, unless one is already waiting for its time. `finish` calls it off."""
        if self._timer is None:
            self._timer = timer = threading.Timer(seconds, self._on_time, [job])
            timer.name = "lit_layerstats-history-timer"
            timer.daemon = True  # Python doesn't wait for it at exit, where `finish` does its work.
            with suppress(RuntimeError):  # As in `add`.
                timer.start()

    def finish(self, *jobs: Callable[[], None]) -> None:
        """Add these jobs, and return once all are done. One that fails doesn't keep the later ones from running."""
        timer, self._timer = self._timer, None
        if timer is not None and self._process == os.getpid():
            timer.cancel()
        self._jobs.extend((job, 0) for job in jobs)
        self._work()
        self._raise()

    def _start_in_this_process(self) -> None:
        self._turn = threading.RLock()
        self._is_in_job = False
        self._process = os.getpid()
        self._timer = None

    def _on_time(self, job: Callable[[], None]) -> None:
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
        with self._turn:
            # A call from inside a job leaves the rest to the loop that is running that job.
            while self._jobs and not self._is_in_job:
                self._is_in_job = True
                try:
                    self._jobs.popleft()[0]()
                except Exception as error:  # noqa: BLE001  It is raised on the training thread.
                    self._errors.append(error)
                finally:
                    self._is_in_job = False

    def _raise(self) -> None:
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]
