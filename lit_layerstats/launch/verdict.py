"""The ledger, in which all processes of a script note their runs, and the verdict and report that `run` makes of it."""

import json
import os
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from lit_layerstats._pages import where_to_read
from lit_layerstats._wording import counted
from lit_layerstats.launch.output import print_on_stderr

_REPORT = "report.html"
_REPORT_OF_A_REMOTE_RUN = "layerstats-report.html"


@dataclass(frozen=True)
class RunRecord:
    """How one monitor's run stands on one rank. A later record with the same `id` replaces it."""

    id: str
    is_global_zero: bool
    history: str | None
    findings: list[str]
    """The name and step of each."""
    messages: list[tuple[str, str]]
    """The name and the whole text of each, unless the monitor has printed them at its end."""
    checks: list[str]
    """Those that have run."""
    stopped_by: str | None


def add_to_ledger(ledger: str, record: RunRecord) -> None:
    """In one write, so that the lines of several processes don't mix."""
    with open(os.open(ledger, os.O_CREAT | os.O_APPEND | os.O_WRONLY, 0o600), "ab", buffering=0) as file:
        file.write(f"{json.dumps(asdict(record))}\n".encode())


class Verdict:
    """Owns the ledger, which the first record creates. It is made before the script can change its surroundings."""

    def __init__(self, dirpath: str | None) -> None:
        self.ledger = os.path.join(tempfile.gettempdir(), f"lit-layerstats-{os.urandom(16).hex()}.jsonl")
        tempfile.tempdir = None  # Python remembers that folder, and the script may yet set TMPDIR.
        self._dirpath = dirpath
        self._process = os.getpid()
        self._has_findings: bool | None = None
        self._directory = os.getcwd()
        self._is_global_zero = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"

    def give(self, *, if_untrained: str | None = None) -> bool:
        """Print it and write the report, on rank 0. Returns whether there is a finding, whatever fails meanwhile."""
        if os.getpid() != self._process:  # A forked child leaves it to its parent.
            return False
        if self._has_findings is None:  # An exit handler of the script's may call `os._exit` after the verdict.
            self._has_findings = self._announce(self._take_records(), if_untrained)
        return self._has_findings

    def _announce(self, records: Sequence[RunRecord], if_untrained: str | None) -> bool:
        if not records and if_untrained and self._is_global_zero:
            _say(if_untrained)
        runs = [record for record in records if record.is_global_zero]
        if runs:
            _say_findings(runs)
            try:
                with warnings.catch_warnings():  # The script may have turned them into errors.
                    warnings.simplefilter("ignore")
                    self._write_report(runs)
            except Exception as error:  # noqa: BLE001  The exit status stays the script's.
                _say(f"The report couldn't be written ({error!r}). `lit-layerstats report FOLDER` tries again.")
        return any(run.findings for run in runs)

    def _take_records(self) -> list[RunRecord]:
        """The last record of each run, in the order in which they started. The ledger is removed."""
        records = {}
        with suppress(OSError):
            with open(self.ledger, "rb") as file:
                for line in file:
                    with suppress(ValueError):  # A full disk cuts a line off.
                        record = RunRecord(**json.loads(line))
                        records[record.id] = record
            os.remove(self.ledger)
        return list(records.values())

    def _write_report(self, runs: Sequence[RunRecord]) -> None:
        """One of all runs, into the first history's folder unless that is remote."""
        histories = list(dict.fromkeys(run.history for run in runs if run.history))
        if not histories:
            _say("There is no report: the history is off, or the run was killed and needs `lit-layerstats report`.")
            return

        from lit_layerstats.history.folder import with_credentials_of
        from lit_layerstats.report import make_report

        if os.path.isdir(histories[0]):
            path = os.path.join(histories[0], _REPORT)
        else:
            path = os.path.join(self._directory, _REPORT_OF_A_REMOTE_RUN)
        make_report(*(with_credentials_of(self._dirpath or "", history) for history in histories)).save(path)
        _say(f"Report: {path}")


def _say(line: str) -> None:
    print_on_stderr(f"lit-layerstats: {line}")


def _say_findings(runs: Sequence[RunRecord]) -> None:
    for run in runs:
        for _, message in run.messages:
            _say(message)
        if run.stopped_by:
            _say(f"Stopped training at the finding {run.stopped_by}, as stop_on asks.")
    if pages := where_to_read(name for run in runs for name, _ in run.messages):
        _say(pages)
    # A run that resumes another has its findings too.
    distinct = dict.fromkeys((run.history, finding) for run in runs for finding in run.findings)
    found = [finding for _, finding in distinct]
    checks = {name for run in runs for name in run.checks}
    if found:
        _say(f"{counted(len(found), 'finding')}: {', '.join(found)}.")
    else:
        _say(f"No findings from {counted(len(checks), 'check')}.")
