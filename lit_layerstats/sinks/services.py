"""Finds what stands behind a loop's logger: a SummaryWriter, a run of W&B or MLflow, or Comet.

Values go through the logger. Texts, charts, alerts and files need the service's own interface, which is the same in
every loop. None of these libraries is imported here.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MlflowRun:
    """Through a client, a run takes files even after it has ended."""

    client: Any
    run_id: str
    flush: Callable[[], None] = lambda: None
    """Waits for values that are logged on a thread. A file store fails to look a run up while it writes one."""

    @classmethod
    def active(cls) -> "MlflowRun | None":
        mlflow = sys.modules.get("mlflow")
        if mlflow is None or (run := mlflow.active_run()) is None:
            return None
        return cls(mlflow.MlflowClient(), run.info.run_id, mlflow.flush_async_logging)

    def log_text(self, text: str, name: str) -> None:
        self.flush()
        self.client.log_text(self.run_id, text, name)

    def log_file(self, path: str) -> None:
        self.flush()
        self.client.log_artifact(self.run_id, path)


def is_a(value: object, name: str) -> bool:
    """By the name of a class, since each of Lightning's two packages has its own, and neither may be imported here."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def is_wandb_run(value: object) -> bool:
    return hasattr(value, "define_metric") and hasattr(value, "log")


def is_comet(value: object) -> bool:
    """An experiment of Comet's, or a framework's wrapper around one."""
    is_wrapper = any(is_a(value, name) for name in ("CometLogger", "CometCallback"))
    return is_wrapper or any(kind.__module__.startswith("comet_ml") for kind in type(value).__mro__)


def services_of(logger: Any) -> list[Any]:
    """On the rank that logs. A logger that wraps nothing known is its own service."""
    if is_a(logger, "DummyLogger"):  # That of `fast_dev_run`, which pretends to have every method.
        return []
    if is_a(logger, "TensorBoardLogger") or is_a(logger, "WandbLogger"):
        return [logger.experiment]
    if is_a(logger, "MLFlowLogger"):
        return [MlflowRun(logger.experiment, logger.run_id)]
    if is_a(logger, "Reporter") and hasattr(logger, "service"):
        return [logger.service()]
    owner: Any = getattr(logger, "__self__", None)  # Of a method such as `fabric.log_dict` or `wandb.log`.
    if is_a(owner, "Fabric"):
        return [service for each in owner.loggers for service in services_of(each)]
    if is_a(owner, "Accelerator"):
        return [MlflowRun.active() if each.name == "mlflow" else each.tracker for each in owner.trackers]
    return [owner if is_wandb_run(owner) or is_comet(owner) else logger]


def sets_wandb_step(logger: Any) -> bool:
    """Whether it passes its step on as W&B's own, as `accelerator.log` does. Other loggers store it under a key."""
    owner = getattr(logger, "__self__", None)
    return is_a(owner, "Accelerator") or is_wandb_run(owner)


def active_wandb_runs() -> list[Any]:
    """That of `wandb.init`, if the script has called it."""
    return wandb_runs_of([getattr(sys.modules.get("wandb"), "run", None)])


def wandb_runs_of(loggers: Iterable[Any]) -> list[Any]:
    """Each once, though two loggers may share a run."""
    services = (service for logger in loggers for service in services_of(logger))
    return list({id(service): service for service in services if is_wandb_run(service)}.values())
