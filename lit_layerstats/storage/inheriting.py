"""Copies the steps before a checkpoint into the history of a run that starts from it elsewhere."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from lit_layerstats.storage.arrays import to_parquet
from lit_layerstats.storage.folder import Folder
from lit_layerstats.storage.history_format import Kind
from lit_layerstats.storage.runs import StoredRun


@dataclass(frozen=True)
class Parent:
    folder: Folder
    attempt: int | None
    end: int
    """The first step that isn't inherited."""


def inherited_parts(parent: Parent, kind: Kind) -> Iterator[bytes]:
    """They are copies, so the child stays whole when its parent is deleted."""
    from lit_layerstats.storage.reader import Reader, Selection

    reader = Reader(StoredRun(parent.folder, parent.attempt))
    for part, table in reader.parts_and_tables(Selection(kind, (-math.inf, parent.end - 1))):
        data = None
        if reader.spans[part.name][1] < min(part.end, parent.end):
            with suppress(FileNotFoundError):  # A parent that is still training may have joined it with others.
                data = reader.folder.read(part.name)
        yield data or to_parquet(dict(zip(table.column_names, table.columns, strict=True)))
