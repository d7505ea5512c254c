"""Looks at a whole sweep before its first cell runs."""

from itertools import product
from typing import Any

from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from lit_layerstats.experiment.app import current_launch
from lit_layerstats.experiment.attr_dict import AttrDict
from lit_layerstats.experiment.cell import identity_of
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.job import check
from lit_layerstats.experiment.paths import get_output_path
from lit_layerstats.experiment.settings import settings_of


class PlanSweep(Callback):
    """Stops a sweep that has a typo in any cell, and makes each cell's output folder, so that it can be missed."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if not config.hydra.sweeper["_target_"].endswith("BasicSweeper"):
            return
        fixed = [override for override in config.hydra.overrides.hydra if "hydra.mode" not in override]
        swept = [f"{key}={values}" for key, values in (config.hydra.sweeper.params or {}).items()]
        cells: list[AttrDict] = []
        try:
            for overrides in _cells([*swept, *config.hydra.overrides.task]):
                cell = compose(
                    kwargs["config_name"], [*fixed, "hydra.mode=MULTIRUN", *overrides], return_hydra_config=True
                )
                HydraConfig.instance().set_config(cell)
                launch, settings = current_launch(cell), settings_of(cell)
                # A sweep over both phases makes its own base checkpoint.
                is_promised = any(c.phase == "base" and c.task_name == settings.task_name for c in cells)
                check(settings | {"init": "scratch"} if is_promised else settings, launch)
                cells.append(settings)
            _check_folders_are_distinct(cells)
        except ExperimentError as error:
            raise SystemExit(f"Error: {' '.join(str(error).split())}") from None  # Hydra ignores any other exception.
        except HydraException:
            return  # The sweeper is about to raise it.
        finally:
            HydraConfig.instance().cfg = None
        for settings in cells:
            get_output_path(settings, create=settings.mode == "train")


def _check_folders_are_distinct(cells: list[AttrDict]) -> None:
    identities: dict[str, dict[str, Any]] = {}
    for settings in cells:
        folder, own = get_output_path(settings, create=False), identity_of(settings, None, settings.init)
        first = identities.setdefault(folder, own)
        for key in (key for key in own if own[key] != first.get(key)):
            raise ExperimentError(
                f"cells with different {key} would share {folder}: give each its own task, as in "
                f"'task_name=try-${{{key}}}'"
            )


def _cells(arguments: list[str]) -> list[list[str]]:
    choices = {}
    for override in OverridesParser.create().parse_overrides(arguments):
        key = override.get_key_element()
        is_swept = override.is_sweep_override()
        choices[key] = [f"{key}={v}" for v in override.sweep_string_iterator()] if is_swept else [override.input_line]
    return [list(map(str, overrides)) for overrides in product(*choices.values())]
