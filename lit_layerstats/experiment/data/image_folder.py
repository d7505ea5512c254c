"""Any tree of images with a folder for each class."""

import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lit_layerstats.experiment.data.classes import ClassData
from lit_layerstats.experiment.data.image_files import find_classes, read_image
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.shots import shuffled

Classes = dict[str, list[Path]]


class ImageFolderData(ClassData):
    """A shot's name is its path inside the tree. conf/dataset/image_folder.yaml describes the arguments."""

    split_keys = ("held_out",)

    def __init__(
        self,
        path: str,
        held_out: float | Sequence[str],
        novel_path: str | None,
        size: int,
        colour: bool,
        crop: bool,
        rotations: bool,
        *,
        phase: str,
        novel_settings: Mapping[str, Any],
        batch_size: int,
        seed: int,
    ) -> None:
        if size < 2:
            raise ExperimentError(f"dataset.size must be 2 or more; got {size}")
        classes, others = _split(find_classes(path), held_out)
        if phase == "novel":
            classes = _draw(others if novel_path is None else find_classes(novel_path), classes, novel_settings)
        files = [(name, file) for name, members in classes.items() for file in members]
        if not files:
            raise ExperimentError(f"dataset.held_out={held_out} leaves the {phase} phase no class")
        images = torch.stack([read_image(file, size, colour=colour, crop=crop) for _, file in files])
        labels: list[Hashable] = [name for name, _ in files]
        if rotations and phase != "novel":
            images = torch.cat([images.rot90(turns, (2, 3)) for turns in range(4)])
            labels = [(label, turns) for turns in range(4) for label in labels]
        names, novel = [f"{name}/{file.name}" for name, file in files], novel_settings if phase == "novel" else None
        super().__init__(images, labels, names, novel, batch_size=batch_size, seed=seed)


def _split(classes: Classes, held_out: float | Sequence[str]) -> tuple[Classes, Classes]:
    """The base and the novel classes. Whole top-level folders are held out, such as Omniglot's alphabets."""
    depth = len(Path(os.path.commonpath(list(classes))).parts) if len(classes) > 1 else 0
    group = {name: Path(name).parts[depth:][:1] or (name,) for name in classes}
    groups = list(dict.fromkeys(parts[0] for parts in group.values()))
    if isinstance(held_out, int | float) and 0 <= held_out < 1:
        chosen = groups[len(groups) - max(round(held_out * len(groups)), 1) :] if held_out else []
    elif isinstance(held_out, list | tuple) and set(map(str, held_out)) <= set(groups):
        chosen = list(map(str, held_out))
    else:
        raise ExperimentError(
            f"dataset.held_out must be a share under 1, or a list from {groups[:20]}; got {held_out!r}"
        )
    novel = {name: files for name, files in classes.items() if group[name][0] in chosen}
    return {name: files for name, files in classes.items() if name not in novel}, novel


def _draw(pool: Classes, base: Classes, settings: Mapping[str, Any]) -> Classes:
    """A class whose files the base phase has is not novel, whatever it is called here."""
    by_size: dict[int, list[Path]] = {}
    for file in (file for files in base.values() for file in files):
        by_size.setdefault(file.stat().st_size, []).append(file)

    def is_seen(files: list[Path]) -> bool:
        return all(
            any(other.read_bytes() == file.read_bytes() for other in by_size.get(file.stat().st_size, ()))
            for file in files[:3]
        )

    n_way, chosen = settings.get("n_way"), list[str]()
    for name in shuffled(pool, settings["shuffle_seed"]):
        if len(chosen) != n_way and not is_seen(pool[name]):
            chosen.append(name)
    if n_way is not None and len(chosen) != n_way:
        raise ExperimentError(
            f"there are {len(chosen)} novel classes, and dataset.novel_settings.n_way={n_way}: set it to that or to "
            "null, or hold out more with dataset.held_out"
        )
    return {name: pool[name] for name in sorted(chosen)}
