"""Where a cell's checkpoints and outputs go."""

import os
import re
from collections.abc import Mapping
from typing import Any

_ABSENT = object()
_LONGEST_NAME = 255


def get_ckpt_path(config: Any, ckpt_steps: int | None = None, *, create: bool = True) -> str:
    """Find the folder in which `lit-layerstats-train` keeps the checkpoints of one job.

    The base phase and the novel phase have these folders::

        {ckpt_dir}/{task_name}/base
        {ckpt_dir}/{task_name}/novel/run-{run}/{k_shot}-shot/shuffle_seed-{shuffle_seed}

    Args:
        config: Anything that has those names as keys or attributes, and `phase`. `k_shot` and `shuffle_seed` are under
            `dataset.novel_settings`.
        ckpt_steps: A number of steps, to get the subfolder of that one checkpoint.
        create: Whether to make the folder.

    Example:
        >>> from lit_layerstats.experiment import get_ckpt_path
        >>> config = {"ckpt_dir": "checkpoints", "task_name": "digits", "phase": "base"}
        >>> get_ckpt_path(config, 250, create=False)
        'checkpoints/digits/base/checkpoint-250'
    """
    return _folder(config, "ckpt_dir", ckpt_steps, create)


def get_output_path(config: Any, ckpt_steps: int | None = None, *, create: bool = True) -> str:
    """Find the folder in which `lit-layerstats-train` keeps the results of one job.

    It is the path of `get_ckpt_path`, with `inference.output_dir` in place of `ckpt_dir`. The arguments are the same.

    Example:
        >>> from lit_layerstats.experiment import get_output_path
        >>> config = {"inference": {"output_dir": "outputs"}, "task_name": "digits", "phase": "base"}
        >>> get_output_path(config, create=False)
        'outputs/digits/base'
    """
    return _folder(config, "inference.output_dir", ckpt_steps, create)


def _folder(config: Any, root_key: str, steps: int | None, create: bool) -> str:
    def part(key: str, default: object = _ABSENT) -> str:
        return _plain_name(key, _read(config, key, default))

    parts = [os.path.expanduser(_read(config, root_key)), part("task_name"), part("phase")]
    if parts[-1] == "novel":
        k, seed = (part(f"dataset.novel_settings.{name}") for name in ("k_shot", "shuffle_seed"))
        parts += [f"run-{part('run', 'default')}", f"{k}-shot", f"shuffle_seed-{seed}"]
    if steps is not None:
        parts.append(f"checkpoint-{_plain_name('ckpt_steps', steps)}")
    path = os.path.join(*parts)
    if create:
        os.makedirs(path, exist_ok=True)
    return path


def _read(config: Any, key: str, default: object = _ABSENT) -> Any:
    value = config
    for name in key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    if value is None and default is _ABSENT:
        raise ValueError(f"the folder's name needs {key}, which the config doesn't set")
    return default if value is None else value


def _plain_name(key: str, value: object) -> str:
    """Only a task's name may have folders of its own, as in `org/model`."""
    text = str(value)
    pieces = re.split(r"[/\\]", text)
    drive, _ = os.path.splitdrive(text)
    is_nested = len(pieces) > 1 and key != "task_name"
    if drive or is_nested or "\0" in text or {"", ".", ".."} & set(pieces):
        raise ValueError(f"{key}={text!r} would leave its folder: give a plain name, with no '..' or '/'")
    if any(len(os.fsencode(piece)) > _LONGEST_NAME for piece in pieces):
        raise ValueError(f"{key}={text[:30]}... is too long for a folder's name: keep it to {_LONGEST_NAME} bytes")
    return text
