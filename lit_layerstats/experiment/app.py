"""The function that Hydra runs for each cell."""

import codecs
import logging
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
    for source in hydra.runtime.config_sources:
        if source.provider == "command-line":
            _check_headers(Path(source.path), hydra.runtime.choices)
            overrides = [f"--config-dir={source.path}", *overrides]
    return Launch(overrides, launcher, {name: OmegaConf.to_yaml(value) for name, value in files.items()})


def _check_headers(folder: Path, choices: Mapping[str, Any]) -> None:
    for path in (folder / group / f"{choice}.yaml" for group, choice in choices.items()):
        if path.is_file() and (text := path.read_bytes()).startswith(codecs.BOM_UTF8) and b"@package" in text:
            raise ExperimentError(f"a byte order mark hides {path}'s @package line from Hydra: save it as plain UTF-8")


def quieten_lightning() -> None:
    """Its notes on hardware and its tips would be repeated for every Trainer."""
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (".*does not have many workers", ".*LeafSpec"):
        warnings.filterwarnings("ignore", message)
