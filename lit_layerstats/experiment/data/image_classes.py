"""Which classes of a tree of images are the base phase's, and which are novel."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from lit_layerstats.experiment.data.splitting import held_out_of

Classes = dict[str, list[Path]]

_SPLIT = re.compile(r"(.*[ _-])?(train(ing)?|val(id|idation)?|test(ing)?|dev|eval(uation)?)([ _-]?(set|data|\d+))?")


def merged(classes: Classes) -> Classes:
    """`train/cat` and `val/cat` are one class. Where such folders share no class, they stay groups of classes."""
    joined: Classes = defaultdict(list)
    for name, files in classes.items():
        parts = name.split("/")
        place = next((place for place, part in enumerate(parts) if _SPLIT.fullmatch(part.lower())), None)
        joined[name if place is None or len(parts) == 1 else "/".join(parts[:place] + parts[place + 1 :])] += files
    return classes if len(joined) == len(classes) else dict(sorted(joined.items()))


def base_and_novel(classes: Classes, held_out: float | Sequence[str]) -> tuple[Classes, Classes]:
    """Whole top-level folders are held out, such as Omniglot's alphabets."""
    depth = len(Path(os.path.commonpath(list(classes))).parts) if len(classes) > 1 else 0
    group = {name: (*Path(name).parts[depth:], name)[0] for name in classes}
    chosen = set(held_out_of(list(dict.fromkeys(group.values())), held_out))
    novel = {name: files for name, files in classes.items() if group[name] in chosen}
    return {name: files for name, files in classes.items() if name not in novel}, novel


def in_both(base: Classes, novel: Classes, among: Classes) -> list[str]:
    """The pairs of a base folder and a novel one of `among` that go by one class's name."""
    known = {own: name for name, own in _own_names(base).items()}
    return [f"{known[own]} and {name}" for name, own in _own_names(novel).items() if own in known and name in among]


def _own_names(classes: Classes) -> dict[str, str]:
    """A class goes by its folder's name, with its parent's where that alone says nothing, as in `Greek/character01`."""
    paths = {name: PurePosixPath(name.casefold()) for name in classes}
    stems: dict[PurePosixPath, set[str]] = defaultdict(set)
    for path in paths.values():
        stems[path.parent].add(path.name.rstrip("0123456789"))
    return {
        name: str(path) if len(stems[path.parent]) == 1 and "" not in stems[path.parent] else path.name
        for name, path in paths.items()
    }
