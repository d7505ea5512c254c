"""Which classes of a tree of images are the base phase's, and which are novel."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from lit_layerstats.experiment.data.splitting import held_out_of

Classes = dict[str, list[Path]]

_SPLIT = re.compile(
    r"(?<![a-z])((train(ing)?|val(id|idation)?|test(ing)?|dev|eval(uation)?)([ _-]?(set|data|\d+))?"
    r"|(fold|split)[ _-]?\d+)(?![a-z])"
)
# A greater number, such as a WordNet id, names a class wherever it stands.
_COUNTER = re.compile(r"(\D*)0*\d{1,3}")


def merged(classes: Classes) -> Classes:
    """`train/cat` and `val/cat` are one class. Where such folders share no class, they stay groups of classes."""
    alike = defaultdict(list)
    for name in classes:
        if "/" in name:
            alike[_SPLIT.sub("*", name.lower()) if _SPLIT.search(name.lower()) else name].append(name.split("/"))
    splits = {
        (place, part)
        for paths in alike.values()
        for place, parts in enumerate(zip(*paths, strict=True))
        for part in parts
        if len(set(parts)) > 1 and _SPLIT.search(part.lower())
    }
    if not splits:
        return classes
    joined: Classes = defaultdict(list)
    for name, files in classes.items():
        # Images that lie loose in a folder such as `test` have no class.
        if not _SPLIT.fullmatch(name.lower()):
            kept = [part for place, part in enumerate(name.split("/")) if (place, part) not in splits]
            joined["/".join(kept)] += files
    return {name: joined[name] for name in sorted(joined) if name}


def base_and_novel(classes: Classes, held_out: float | Sequence[str]) -> tuple[Classes, Classes]:
    """Whole top-level folders are held out, such as Omniglot's alphabets."""
    depth = len(Path(os.path.commonpath(list(classes))).parts) if len(classes) > 1 else 0
    group = {name: (*Path(name).parts[depth:], name)[0] for name in classes}
    chosen = set(held_out_of(list(dict.fromkeys(group.values())), held_out))
    novel = {name: files for name, files in classes.items() if group[name] in chosen}
    return {name: files for name, files in classes.items() if name not in novel}, novel


def in_both(base: Classes, novel: Classes, among: Classes) -> tuple[list[str], list[str]]:
    """The pairs of a base folder and a novel one of `among` with one name: those that name a class, and the others.

    The others only count off their siblings, as `Greek/character01` and `Latin/character01` do.
    """
    known = {PurePosixPath(name).name.casefold(): name for name in base}
    stems: dict[PurePosixPath, set[str | None]] = defaultdict(set)
    for path in map(PurePosixPath, novel):
        stems[path.parent].add(match[1] if (match := _COUNTER.fullmatch(path.name)) else None)
    named, numbered = list[str](), list[str]()
    for path in map(PurePosixPath, among):
        if (twin := known.get(path.name.casefold())) is not None:
            is_counter = len(stems[path.parent]) == 1 and None not in stems[path.parent] and str(path) not in base
            (numbered if is_counter else named).append(f"{twin} and {path}")
    return named, numbered
