"""Runs one cell: trains what is left of it, evaluates it and writes its results."""

import platform
import re
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from inspect import signature
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_layerstats import __version__
from lit_layerstats.experiment import building, start, trainers
from lit_layerstats.experiment.attr_dict import AttrDict
from lit_layerstats.experiment.cell import Cell, identity_of
from lit_layerstats.experiment.checkpoints import Resumable, checkpoints_in
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.paths import get_output_path
from lit_layerstats.storage.results import FAILURE, RESULTS, write_record


@dataclass(frozen=True)
class Launch:
    """How Hydra started the job."""

    overrides: list[str]
    launcher: str | None
    """The class of a sweep's launcher; None outside a sweep."""
    files: dict[str, str]
    """What Hydra would have written to `.hydra`."""


def check(settings: AttrDict, launch: Launch) -> Path | None:
    """Raises for what is wrong before any data is loaded. Returns the starting checkpoint."""
    trainers.check_trainer(settings, launch.launcher)
    building.check_targets(settings)
    return start.find_start(settings, launch.overrides)


class Job:
    def __init__(self, settings: AttrDict, launch: Launch) -> None:
        self._settings, self._launch, self._cell = settings, launch, Cell(settings)
        self._start = check(settings, launch)
        seed_everything(building.training_seed(settings), workers=True, verbose=False)
        self._data = building.build_data(settings)
        start.check_against_base(settings, self._data, self._start)
        start_fingerprint = start.fingerprint(self._start) if self._start else None
        self._identity = identity_of(settings, getattr(self._data, "fingerprint", None), start_fingerprint)

    def run(self) -> None:
        settings, cell, is_first = self._settings, self._cell, trainers.is_first_rank()
        if self._is_done():
            return
        model = building.build_model(settings, self._data)
        _check_is_testable(model, self._data)
        replaced = getattr(model, "replaced_in_novel_phase", ()) if settings.phase == "novel" else ()
        start_weights = start.load_weights(model, self._start, replaced) if self._start else {}
        trainer = self._trainer() if settings.mode == "train" else None
        if trainer is None:
            self._step_to_evaluate()
        with cell.locked() if is_first else nullcontext():
            if self._is_done():  # Another job may have got here first.
                return
            try:
                if trainer is not None:
                    self._train(trainer, model)
                if is_first:
                    self._evaluate(model, start_weights)
            except Exception as error:
                if is_first and trainer is not None:
                    write_record(cell.output / FAILURE, {"error": f"{type(error).__name__}: {error}"})
                raise

    def _is_done(self) -> bool:
        self._cell.check_is(self._identity)
        if is_done := self._settings.mode == "train" and self._cell.is_finished:
            print(f"{self._cell.output / RESULTS} is finished; skipped")
        return is_done

    def _trainer(self) -> Trainer:
        settings, folder = AttrDict(self._settings.to_dict()), self._cell.folder
        if self._launch.launcher:  # A sweep prints one line a cell.
            settings.trainer.enable_progress_bar = False
            for config in (settings.get("callbacks") or {}).values():
                if config and config.get("verbose"):
                    config.verbose = False
        resumable = Resumable(folder, settings.checkpoint_every_n_steps, building.training_seed(settings))
        callbacks = [*building.build_callbacks(settings, self._data), resumable]
        return trainers.fitting_trainer(settings, str(folder), building.build_logger(settings, str(folder)), callbacks)

    def _train(self, trainer: Trainer, model: LightningModule) -> None:
        cell, is_first = self._cell, trainers.is_first_rank()
        if is_first:
            cell.claim(self._identity, self._launch.files)
        saved = checkpoints_in(cell.folder)
        if not cell.has_last_checkpoint and max(saved, default=0) < trainer.max_steps:
            if saved:
                print(f"{cell.folder} resumes from step {max(saved)}")
            elif self._settings.phase == "novel" and hasattr(model, "start_novel_phase"):
                model.start_novel_phase(self._data)  # type: ignore[operator]
            try:
                trainer.fit(model, datamodule=self._data, **_resuming(saved[max(saved)]) if saved else {})
            finally:
                _end_logging(trainer)
        step = max(checkpoints_in(cell.folder), default=0)
        may_stop_early = any(isinstance(callback, EarlyStopping) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        if is_first and not (step >= trainer.max_steps or (step and may_stop_early) or cell.has_last_checkpoint):
            raise ExperimentError(
                f"{cell.folder} stopped at step {step} of {trainer.max_steps}: the same command resumes it"
            )
        if is_first:
            cell.note(final_step=step)

    def _step_to_evaluate(self) -> int:
        cell, asked = self._cell, self._settings.inference.ckpt_steps
        step, saved = cell.final_step if asked is None else asked, checkpoints_in(cell.folder)
        if step is None or step not in saved:
            wanted = "finished run" if asked is None else f"checkpoint of step {asked}"
            others = f", or set inference.ckpt_steps to one of {list(saved)}" if saved else ""
            raise ExperimentError(f"{cell.folder} has no {wanted}: run it with mode=train{others}")
        return step

    def _evaluate(self, model: LightningModule, start_weights: dict[str, Any]) -> None:
        settings, step = self._settings, self._step_to_evaluate()
        start.load_weights(model, checkpoints_in(self._cell.folder)[step])
        scores = _scores(trainers.testing_trainer(settings), model, self._data)
        novel = settings.dataset.novel_settings if settings.phase == "novel" else {}
        record = {name: settings[name] for name in ("task_name", "phase", "init", "run")}
        record |= {name: novel.get(name) for name in ("k_shot", "shuffle_seed")}
        record |= {"steps": step, **scores, "shots": getattr(self._data, "shots", None)}
        record["drift"] = start.drift(model, start_weights) if start_weights else {}
        record["versions"] = {"lit_layerstats": __version__, "python": platform.python_version()}
        record["versions"] |= {name: version(name) for name in ("torch", "lightning")}
        path = Path(get_output_path(settings, settings.inference.ckpt_steps)) / RESULTS
        write_record(path, record | {"identity": self._identity})
        print(f"{path}: {', '.join(f'{name} {value:.4g}' for name, value in scores.items())}")


def _resuming(path: Path) -> dict[str, Any]:
    """The cell wrote this checkpoint itself, with whatever objects the model keeps among its hyperparameters."""
    return {"ckpt_path": path} | (
        {"weights_only": False} if "weights_only" in signature(Trainer.fit).parameters else {}
    )


def _check_is_testable(model: LightningModule, data: LightningDataModule) -> None:
    if not isinstance(model, LightningModule):
        raise ExperimentError(
            f"model._target_ must make a lightning.pytorch.LightningModule; got {type(model).__name__}"
        )
    if not (is_overridden("test_step", model) or is_overridden("validation_step", model)):
        raise ExperimentError(
            f"{type(model).__name__} needs a test_step that logs `loss`, so that the cell has a result"
        )
    loader = "test_dataloader" if is_overridden("test_step", model) else "val_dataloader"
    if not (is_overridden(loader, data, LightningDataModule) or is_overridden(loader, model)):
        raise ExperimentError(f"{type(data).__name__} needs a {loader}, so that the cell has a result")


def _scores(trainer: Trainer, model: LightningModule, data: LightningDataModule) -> dict[str, float]:
    evaluate = trainer.test if is_overridden("test_step", model) else trainer.validate
    logged = {name: value for part in evaluate(model, datamodule=data, verbose=False) for name, value in part.items()}
    scores = {re.sub(r"^(test|val)[_/]", "", name): float(value) for name, value in logged.items()}
    if not scores:
        raise ExperimentError(f"{type(model).__name__} logged no score: call self.log('loss', ...) in its test_step")
    return {"accuracy" if name == "acc" else name: value for name, value in scores.items()}


def _end_logging(trainer: Trainer) -> None:
    """W&B would put a sweep's next cell into the same run."""
    for logger in trainer.loggers:
        if type(logger).__name__ == "WandbLogger":
            logger.experiment.finish()  # type: ignore[attr-defined]
