"""A cell's scores on its test examples, and those on its validation examples, which a tuning sweeper is given."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_layerstats.experiment.attr_dict import AttrDict
from lit_layerstats.experiment.building import target_of
from lit_layerstats.experiment.data.base import StepData
from lit_layerstats.experiment.errors import ExperimentError

# The score that each of Optuna's directions goes with.
_USUAL = {"minimize": "loss", "maximize": "accuracy"}


def check_is_testable(model: LightningModule, data: LightningDataModule) -> None:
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


def check_has_validation(data: LightningDataModule, model: LightningModule | None = None) -> None:
    why = "A tuning sweep scores its trials on validation examples, so that the test examples stay unseen"
    if isinstance(data, StepData):
        if data.validation is None:
            raise ExperimentError(f"{why}, and none is left beside the others: lower k_shot, or add examples")
    elif not (is_overridden("val_dataloader", data, LightningDataModule) or is_overridden("val_dataloader", model)):
        raise ExperimentError(f"{why}: give {type(data).__name__} a val_dataloader")


def evaluate(trainer: Trainer, model: LightningModule, data: LightningDataModule) -> dict[str, float]:
    run = trainer.test if is_overridden("test_step", model) else trainer.validate
    logged = {name: value for part in run(model, datamodule=data, verbose=False) for name, value in part.items()}
    scores = {re.sub(r"^(test|val)[_/]", "", name): float(value) for name, value in logged.items()}
    if not scores:
        raise ExperimentError(f"{type(model).__name__} logged no score: call self.log('loss', ...) in its test_step")
    return {"accuracy" if name == "acc" else name: value for name, value in scores.items()}


def validate(trainer: Trainer, model: LightningModule, data: LightningDataModule) -> dict[str, float]:
    """The test step is run on the validation examples, so that both have the same scores."""
    if not is_overridden("test_step", model):
        return evaluate(trainer, model, data)
    if isinstance(data, StepData) and data.validation is not None:
        loader = data.loader_of(data.validation)
    else:
        data.prepare_data()
        data.setup("validate")
        loader = (data if is_overridden("val_dataloader", data, LightningDataModule) else model).val_dataloader()
    # The copy keeps the data's own hooks, such as those that move a batch to the device.
    stand_in = copy.copy(data)
    stand_in.test_dataloader = lambda: loader  # type: ignore[method-assign]
    return evaluate(trainer, model, stand_in)


def objectives(settings: AttrDict, directions: Sequence[str]) -> list[str]:
    """The names of the scores that a job returns. `directions` are Optuna's, and empty under any other sweeper."""
    if unknown := set(directions) - _USUAL.keys():
        raise ExperimentError(f"hydra.sweeper.direction must be minimize or maximize; got {unknown.pop()!r}")
    given = settings.get("score")
    names = list(map(str, given if isinstance(given, list) else [given])) if given else [_USUAL[d] for d in directions]
    if directions and len(names) != len(directions):
        raise ExperimentError(f"score must name one score for each of hydra.sweeper.direction; got {names}")
    for name, direction in zip(names, directions, strict=False):
        if name in _USUAL.values() and name != _USUAL[direction]:
            raise ExperimentError(f"this would {direction} the {name}: change hydra.sweeper.direction or score")
    if settings.model["_target_"].startswith("lit_layerstats."):
        _check_are_among(names, target_of("model", settings.model).scores)
    return names


def returned(settings: AttrDict, directions: Sequence[str], results: Mapping[str, Any]) -> float | list[float] | None:
    """By default the loss. A score that isn't finite is the worst there is, so a diverged trial ends no study."""
    if not (names := objectives(settings, directions)):
        return results.get("loss")
    _check_are_among(names, [name for name, value in results.items() if value is None or isinstance(value, float)])
    worst = [-math.inf if direction == "maximize" else math.inf for direction in directions] or [math.nan] * len(names)
    values = [own if results[name] is None else results[name] for name, own in zip(names, worst, strict=True)]
    return values if len(values) > 1 else values[0]


def _check_are_among(names: Sequence[str], known: Sequence[str]) -> None:
    if absent := [name for name in names if name not in known]:
        raise ExperimentError(f"this model has no score {absent[0]!r}: set score to one of {', '.join(known)}")
