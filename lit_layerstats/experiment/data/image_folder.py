"""Any tree of images with a folder for each class."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from lit_layerstats.experiment.data.classes import ClassData
from lit_layerstats.experiment.data.image_classes import Classes, base_and_novel, in_both, merged
from lit_layerstats.experiment.data.image_files import find_classes, read_bytes, read_image
from lit_layerstats.experiment.data.notes import counted, some_of
from lit_layerstats.experiment.data.splitting import check_n_way
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.shots import shuffled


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
        same_names_differ: bool = False,
        *,
        phase: str,
        novel_settings: Mapping[str, Any],
        batch_size: int,
        seed: int,
        every_class_is_novel: bool = False,
        is_tuning: bool = False,
    ) -> None:
        if size < 2:
            raise ExperimentError(f"dataset.size must be 2 or more; got {size}")
        is_novel, whole = phase == "novel", merged(find_classes(path))
        base, pool = ({}, whole) if every_class_is_novel else base_and_novel(whole, held_out)
        if is_novel and novel_path is not None:
            path = novel_path
            pool = whole = merged(find_classes(path))
        root, reader = Path(path).expanduser(), _Reader(base if is_novel else {})
        classes = _draw(pool, base, novel_settings, reader.is_of_the_base) if is_novel else base
        named, numbered = list[str](), list[str]()
        if not same_names_differ and (is_novel or novel_path is None):
            named, numbered = in_both(base, pool, among=classes if is_novel else pool)
        if named and is_novel:
            raise ExperimentError(f"a class can't be in both phases, and {_as_one_class(named)}")
        files = [(name, file) for name, members in classes.items() for file in members]
        if not files:
            raise ExperimentError(f"dataset.held_out={held_out} leaves the {phase} phase no class")
        images = torch.stack([read_image(file, reader.take(file), size, colour=colour, crop=crop) for _, file in files])
        labels: list[Hashable] = [name for name, _ in files]
        if rotations and not is_novel:
            images = torch.cat([images.rot90(turns, (2, 3)) for turns in range(4)])
            labels = [(label, turns) for turns in range(4) for label in labels]
        names = [_inside(root, file) for _, file in files]
        copies = {index: reader.copies[file] for index, (_, file) in enumerate(files) if file in reader.copies}
        novel = novel_settings if is_novel else None
        super().__init__(
            images, labels, names, novel, batch_size=batch_size, seed=seed, is_tuning=is_tuning, known=list(copies)
        )
        if seen := [f"{names[index]} and {copy}" for index, copy in copies.items()]:
            self.notes.append(f"no score counts {counted(len(seen), 'novel image')} of a base class: {some_of(seen)}")
        if named:
            self.notes.append(f"the novel phase will be refused, since {_as_one_class(named)}")
        if numbered:
            self.notes.append(
                f"numbered folders such as {numbered[0]} count as different classes. If they are one class, it is in "
                "both phases: put it in one folder"
            )
        listing = [(_inside(root, file), file.stat().st_size) for members in whole.values() for file in members]
        self.made_from = {os.path.realpath(root): hashlib.sha256(ascii(listing).encode()).hexdigest()[:16]}


class _Reader:
    """Reads each file once, and the base phase's only where a novel one has their size. It lives for one loading."""

    def __init__(self, base: Classes) -> None:
        self.copies: dict[Path, Path] = {}
        """For each file read so far that the base phase has, the base phase's."""
        self._ahead: dict[Path, bytes] = {}
        by_size: dict[int, list[Path]] = defaultdict(list)
        for file in (file for files in base.values() for file in files):
            by_size[file.stat().st_size].append(file)
        self._base = cache(lambda size: {hashlib.sha256(read_bytes(file)).digest(): file for file in by_size[size]})

    def take(self, file: Path) -> bytes:
        data = self._ahead.pop(file, None) or read_bytes(file)
        if (copy := self._base(len(data)).get(hashlib.sha256(data).digest())) is not None:
            self.copies[file] = copy
        return data

    def is_of_the_base(self, file: Path) -> bool:
        data = self.take(file)
        if file not in self.copies:
            self._ahead[file] = data
        return file in self.copies


def _draw(pool: Classes, base: Classes, settings: Mapping[str, Any], is_of_the_base: Callable[[Path], bool]) -> Classes:
    """A class whose files the base phase has is not novel, whatever it is called here."""
    n_way = settings.get("n_way")
    check_n_way(n_way, len(pool))
    unseen = (name for name in shuffled(pool, settings["shuffle_seed"]) if not all(map(is_of_the_base, pool[name][:3])))
    chosen = {name: pool[name] for name in sorted(islice(unseen, n_way))}
    check_n_way(n_way, len(chosen))
    return chosen


def _as_one_class(pairs: list[str]) -> str:
    return (
        f"these base and novel folders have one class's name: {some_of(pairs)}. Put each class in one folder, or "
        "if they are different classes pass dataset.same_names_differ=true"
    )


def _inside(root: Path, file: Path) -> str:
    return f"{unicodedata.normalize('NFC', file.parent.relative_to(root).as_posix())}/{file.name}"
