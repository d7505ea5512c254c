"""The sink through which `run` hears of every monitor in a process, the user's own among them."""

import os
from collections.abc import Sequence
from typing import ClassVar

from lit_layerstats.checks import Finding
from lit_layerstats.engine.pipeline import Run, Sink
from lit_layerstats.launch.termination import Termination
from lit_layerstats.launch.verdict import RunRecord, add_to_ledger
from lit_layerstats.stats.snapshot import Snapshot


class LedgerSink(Sink):
    """Notes in the ledger how its run stands: at its start, at each finding and checkpoint, and at its end."""

    work = "noting the run for the verdict"
    is_on_every_rank = True
    ledger: ClassVar[str]
    termination: ClassVar[Termination]

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._id = os.urandom(8).hex()
        self._first_step: int | None = None

    def start(self, step: int) -> None:
        self._first_step = step
        self.termination.put_on()
        self._note()

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        if findings:
            self._note()

    def flush(self, *, after_exception: bool) -> None:
        self._note()

    def close(self) -> None:
        if self._first_step is not None:
            self._note(is_printed=self.run.settings.verbose)

    def _note(self, *, is_printed: bool = False) -> None:
        results = self.run.results
        settings = self.run.settings
        new = [finding for finding in results.findings if finding.step >= (self._first_step or 0)]
        record = RunRecord(
            id=self._id,
            is_global_zero=self.run.adapter.is_global_zero,
            history=results.history["path"] if settings.history and results.history else None,
            findings=[f"{finding.name} at step {finding.step}" for finding in results.findings],
            messages=[] if is_printed else [(finding.name, str(finding)) for finding in results.findings],
            checks=list(results.checks_that_ran),
            stopped_by=next((finding.name for finding in new if settings.stops_at(finding)), None),
        )
        add_to_ledger(self.ledger, record)
