"""The function that Hydra runs for each cell."""

import logging
import sys
import warnings

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.job import Job, Launch
from lit_layerstats.experiment.settings import settings_of


def run_cell(config: DictConfig) -> None:
    quieten_lightning()
    launch = current_launch(config)
    try:
        Job(settings_of(config), launch).run()
    except ExperimentError as error:
        if launch.launcher:  # Of a sweep's errors Hydra raises only the first, at the end.
            print(f"Not finished: {error}", file=sys.stderr)
        raise


def current_launch(config: DictConfig) -> Launch:
    hydra = HydraConfig.get()
    overrides = list(hydra.overrides.task)
    files = {"config.yaml": config, "hydra.yaml": {"hydra": hydra}, "overrides.yaml": overrides}
    launcher = hydra.launcher["_target_"] if hydra.mode == RunMode.MULTIRUN else None
    return Launch(overrides, launcher, {name: OmegaConf.to_yaml(value) for name, value in files.items()})


def quieten_lightning() -> None:
    """Its notes on hardware and its tips would be repeated for every Trainer."""
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (".*does not have many workers", ".*LeafSpec"):
        warnings.filterwarnings("ignore", message)
