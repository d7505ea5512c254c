"""From Hydra's config to checked, plain settings."""

import os
from difflib import get_close_matches
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lit_layerstats.experiment.attr_dict import AttrDict
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.paths import get_ckpt_path, get_output_path
from lit_layerstats.storage.results import SCRATCH_SUFFIX

# Each number's type and least value.
TRAINING = {
    "max_steps": (int, 1),
    "batch_size": (int, 1),
    "warmup_steps": (int, 0),
    "lr": (float, 0),
    "weight_decay": (float, 0),
}


def settings_of(config: DictConfig) -> AttrDict:
    try:
        plain = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        settings = AttrDict(OmegaConf.to_container(plain, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise ExperimentError(f"{error.full_key} has no value: pass {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise ExperimentError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    _choice("phase", settings.phase, list(settings.training))
    _choice("mode", settings.mode, ["train", "infer"])
    for name, (kind, least) in TRAINING.items():
        _number(f"training.{settings.phase}.{name}", settings.training[settings.phase].get(name), kind, least)
    _number("checkpoint_every_n_steps", settings.checkpoint_every_n_steps, int, 1)
    _number("k_shot", settings.dataset.novel_settings.k_shot, int, 1)
    _number("shuffle_seed", settings.dataset.novel_settings.shuffle_seed, int, 0)
    if settings.inference.ckpt_steps is not None:
        _number("inference.ckpt_steps", settings.inference.ckpt_steps, int, 0)
        if settings.mode != "infer":
            raise ExperimentError("inference.ckpt_steps picks the checkpoint for mode=infer: pass that too, or drop it")
    settings.init, settings.ckpt_dir = str(settings.init), str(settings.ckpt_dir)
    settings.inference.output_dir = str(settings.inference.output_dir)
    for root in (settings.ckpt_dir, settings.inference.output_dir):
        if os.path.isfile(root):
            raise ExperimentError(f"{root} is a file: ckpt_dir and inference.output_dir must be folders")
    if settings.phase == "novel" and settings.init == "scratch":
        settings.task_name = str(settings.task_name).removesuffix(SCRATCH_SUFFIX) + SCRATCH_SUFFIX
    try:
        get_ckpt_path(settings, create=False), get_output_path(settings, create=False)
    except ValueError as error:
        raise ExperimentError(str(error)) from None
    return settings


def _choice(key: str, value: object, choices: list[str]) -> None:
    if value not in choices:
        raise ExperimentError(f"{key}={value} is unknown; it can be {' or '.join(choices)}")


def _number(key: str, value: Any, kind: type, least: int) -> None:
    if type(value) not in (int, kind) or not least <= value < float("inf"):
        raise ExperimentError(f"{key} must be a {'whole ' * (kind is int)}number, {least} or more; got {value!r}")


def did_you_mean(name: str, known: list[str]) -> str:
    return "".join(f"; did you mean {match}?" for match in get_close_matches(name, known, 1))


def flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    if not isinstance(value, dict):
        return {prefix[:-1]: value}
    return {key: leaf for name, child in value.items() for key, leaf in flattened(child, f"{prefix}{name}.").items()}
