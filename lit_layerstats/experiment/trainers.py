"""Makes a cell's Trainers, in the one way of starting ranks that is safe for how the job was launched."""

import inspect
import os
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.strategies import DDPStrategy

from lit_layerstats.experiment.attr_dict import AttrDict
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.progress import StepBar
from lit_layerstats.experiment.settings import did_you_mean

_SET_BY_THE_APP = {
    "max_steps": "training.<phase>.max_steps",
    "max_epochs": "training.<phase>.max_steps",
    "default_root_dir": "ckpt_dir",
    "logger": "logger",
    "callbacks": "callbacks",
    "enable_checkpointing": "checkpoint_every_n_steps",
    "fast_dev_run": "training.<phase>.max_steps",
}


def outside_world_size() -> int:
    """How many ranks torchrun or srun has started."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def is_first_rank() -> bool:
    name = "RANK" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_PROCID"
    return outside_world_size() == 1 or os.environ.get(name, "0") == "0"


def check_trainer(settings: AttrDict, launcher: str | None) -> None:
    """`launcher` is the class of a sweep's launcher."""
    known = list(inspect.signature(Trainer).parameters)
    for name in settings.trainer:
        if name in _SET_BY_THE_APP:
            raise ExperimentError(f"trainer.{name} is set by the app: use {_SET_BY_THE_APP[name]}")
        if name not in known:
            raise ExperimentError(f"trainer.{name} is no argument of Trainer{did_you_mean(name, known)}")
    if launcher and outside_world_size() > 1 and "submitit" not in launcher:
        raise ExperimentError("each rank of torchrun or srun would run the sweep by itself: drop -m, or use submitit")
    if launcher and "joblib" in launcher and settings.trainer.get("devices") not in (1, [0]):
        raise ExperimentError(
            "joblib's jobs can't start ranks of their own: set trainer.devices=1, or drop the launcher"
        )


def fitting_trainer(settings: AttrDict, folder: str, logger: Any, callbacks: list[Any]) -> Trainer:
    options = settings.trainer.to_dict() | {"max_steps": settings.training[settings.phase].max_steps, "max_epochs": -1}
    options |= {"default_root_dir": folder, "logger": logger, "callbacks": callbacks, "enable_checkpointing": False}
    if options.get("enable_progress_bar", True) and not any(isinstance(own, ProgressBar) for own in callbacks):
        options["callbacks"] = [*callbacks, StepBar()]
    if outside_world_size() > 1:
        return _trainer(options)
    options["plugins"] = [LightningEnvironment()]
    trainer = _trainer(options)
    if trainer.world_size == 1 and not isinstance(trainer.strategy, DDPStrategy):
        return trainer
    # Lightning's default re-runs the command for each rank, and so a whole sweep, in another folder.
    name = options.get("strategy", "auto")
    if type(trainer.strategy) is not DDPStrategy or trainer.num_nodes > 1:
        raise ExperimentError(f"trainer.strategy={name} on these devices needs its ranks started by torchrun or srun")
    strategy = DDPStrategy(start_method="spawn", find_unused_parameters=str(name).endswith("unused_parameters_true"))
    return _trainer(options | {"strategy": strategy})


def testing_trainer(settings: AttrDict) -> Trainer:
    """On one device, so that no example is repeated to fill a rank's batch."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    kept = {
        name: settings.trainer[name]
        for name in ("accelerator", "precision", "limit_test_batches")
        if name in settings.trainer
    }
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    devices = settings.trainer.get("devices")
    return _trainer(
        kept | quiet | {"devices": devices[:1] if isinstance(devices, list) else 1, "plugins": [LightningEnvironment()]}
    )


def _trainer(options: dict[str, Any]) -> Trainer:
    try:
        return Trainer(**options)
    except (ValueError, TypeError, MisconfigurationException) as error:
        raise ExperimentError(f"trainer: {error}") from None
