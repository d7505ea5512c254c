"""Folders of what was worked out from a data file, which all cells and jobs share."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from lit_layerstats.experiment.errors import ExperimentError

# A part of every entry's name, so an entry of another format is made anew and never read.
_FORMAT = 1
_CONTENTS = "contents.json"

Facts = dict[str, Any]
Fill = Callable[[Path], Facts]


def digest_of(path: str) -> str:
    digest = hashlib.sha256()
    try:
        with Path(path).expanduser().open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise ExperimentError(f"{path} can't be read: {error.strerror}. Check the path") from None
    return digest.hexdigest()[:16]


def entry_for(path: str, root: str, options: object, fill: Fill) -> tuple[Path, Facts]:
    """The entry for the file as it is now, read with these options. Those for its earlier contents are deleted."""
    digest = digest_of(path)
    key = json.dumps([_FORMAT, os.path.realpath(os.path.expanduser(path)), options])
    entry = Path(root, hashlib.sha256(key.encode()).hexdigest()[:16], digest).absolute()

    def renew(folder: Path) -> Facts:
        for stale in entry.parent.glob("?" * len(digest)):
            shutil.rmtree(stale, ignore_errors=True)
        facts = fill(folder)
        if digest_of(path) != digest:
            raise ExperimentError(f"{path} changed while it was read: run the command again once it is complete")
        return facts

    return entry, filled(entry, renew)


def filled(entry: Path, fill: Fill) -> Facts:
    """What `fill` returned when it wrote the entry's files. One job writes them while the others wait."""
    try:
        if (facts := _facts_if_whole(entry)) is not None:
            return facts
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.parent / ".lock"):
            return _facts_if_whole(entry) or _write(entry, fill)
    except OSError as error:
        raise ExperimentError(
            f"the token cache in {entry.parent} can't be written: {error.strerror or error}. Make room, or set "
            "token_cache to another folder"
        ) from None


def _facts_if_whole(entry: Path) -> Facts | None:
    try:
        contents = json.loads((entry / _CONTENTS).read_bytes())
        is_whole = all((entry / name).stat().st_size == size for name, size in contents["sizes"].items())
    except (FileNotFoundError, ValueError):
        return None
    return dict(contents["facts"]) if is_whole else None


def _write(entry: Path, fill: Fill) -> Facts:
    """The entry gets its name only once all of it is on the disk."""
    partial = entry.with_name(".partial")
    for folder in (partial, entry):
        shutil.rmtree(folder, ignore_errors=True)
    partial.mkdir()
    try:
        facts, sizes = fill(partial), {}
        for path in partial.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())
            sizes[path.name] = path.stat().st_size
        (partial / _CONTENTS).write_text(json.dumps({"sizes": sizes, "facts": facts}))
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return facts
