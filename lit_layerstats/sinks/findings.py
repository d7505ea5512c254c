"""What the loggers' services get of the findings: an alert at once, a text for each, and at the end the report."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lit_layerstats._failures import warn_again
from lit_layerstats.checks import Finding
from lit_layerstats.engine.pipeline import Run, Sink
from lit_layerstats.history.folder import with_credentials_of
from lit_layerstats.layout.keys import legal_name
from lit_layerstats.report import make_report
from lit_layerstats.sinks.loggers import log_to
from lit_layerstats.sinks.services import MlflowRun, active_wandb_runs, is_wandb_run, services_of, wandb_runs_of
from lit_layerstats.stats.snapshot import Snapshot

# W&B refuses an alert with more.
_LONGEST_TITLE = 63
_LONGEST_TEXT = 4095


class Alerts(Sink):
    """W&B passes an alert on by mail or Slack, as the user has set it up.

    A run that the script has started gets it even if it is no logger of ours, as it gets the console's warning.
    """

    work = "sending an alert to W&B"

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        for finding in findings:
            # W&B drops an alert whose title it has just seen.
            title = f"{self.run.settings.prefix}{finding.name} at step {finding.step}"
            if finding.scope:
                title += f" in {finding.scope}"
            level = "ERROR" if self.run.settings.stops_at(finding) else "WARN"
            for run in wandb_runs_of(self.run.adapter.loggers()) or active_wandb_runs():
                with self.run.guard(self.work):
                    run.alert(title=title[:_LONGEST_TITLE], text=str(finding)[:_LONGEST_TEXT], level=level)


class Texts(Sink):
    """Owns the findings that wait for the next logged step, or for the end of the run."""

    work = "logging the findings"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._waiting: list[Finding] = []
        self._step = 0

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        self._waiting += findings
        self._step = max(self._step, snapshot.step)
        if snapshot.is_logged:
            self._send({})

    def conclude(self) -> None:
        self._send({f"{self.run.settings.prefix}findings/count": float(len(self.run.results.findings))})

    def _send(self, values: dict[str, float]) -> None:
        waiting = self._waiting
        self._waiting = []
        if not waiting:
            return
        for logger in self.run.adapter.loggers():
            with self.run.guard(self.work):
                for service, finding in product(services_of(logger), waiting):
                    _log_text(service, f"{self.run.settings.prefix}findings/{finding.name}", str(finding), finding.step)
                if values and is_wandb_run(logger):
                    logger.summary.update(values)
                elif values:
                    log_to(logger, values, self._step)


def _log_text(service: Any, key: str, text: str, step: int) -> None:
    if hasattr(service, "add_text"):
        service.add_text(key, f"    {text}", step)  # The indent keeps TensorBoard from reading names as Markdown.
    elif is_wandb_run(service):
        service.summary[key] = text  # A row of its own would move the run's step counter.
    elif isinstance(service, MlflowRun):
        service.log_text(text, f"{key}-{step}.txt")


class ReportUpload(Sink):
    """Owns the runs that get the report. It notes them during training, since a logger may close before we do."""

    work = "uploading the report"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._targets: list[Any] = []

    def write(self, snapshot: Snapshot, findings: Sequence[Finding]) -> None:
        if self.run.settings.upload_report:
            self._targets = self._present_targets() or self._targets

    def _present_targets(self) -> list[Any]:
        """The loggers' runs, or else those that the user's script has started."""
        loggers = self.run.adapter.loggers()
        services = (service for logger in loggers for service in services_of(logger))
        targets = [*wandb_runs_of(loggers), *(service for service in services if isinstance(service, MlflowRun))]
        return targets or [*active_wandb_runs(), *filter(None, [MlflowRun.active()])]

    def flush(self, *, after_exception: bool) -> None:
        if after_exception:
            self.close()

    def close(self) -> None:
        settings = self.run.settings
        history = self.run.results.history
        if not (settings.upload_report and history):
            return
        path = history["path"]
        targets = self._targets or self._present_targets()
        if not targets:
            warn_again(
                "upload_report=True, but this run has no W&B or MLflow run to upload to: add such a logger, or write "
                f"the report with `lit-layerstats report {path}`"
            )
            return
        path = with_credentials_of(settings.dirpath or "", path)  # The results hold no URL's password.
        name = legal_name(f"{settings.prefix}layerstats-report")
        with TemporaryDirectory() as folder:
            file = Path(folder, f"{name}.html")
            make_report(path).save(file)
            for target in targets:
                with self.run.guard(self.work):
                    if isinstance(target, MlflowRun):
                        target.log_file(str(file))
                    else:
                        target.log_artifact(str(file), name=f"{name}-{legal_name(target.id)}", type="report")
