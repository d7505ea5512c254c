"""Reads one history's parts and findings."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lit_layerstats._warnings import warn
from lit_layerstats.storage import history_format as files
from lit_layerstats.storage.findings import Record, decode_findings
from lit_layerstats.storage.folder import Folder

_LABEL = pa.dictionary(pa.int32(), pa.string())
_SCHEMA = pa.schema(
    [(name, pa.int64() if name in ("step", "layer") else _LABEL) for name in files.LABELS]
    + [(name, pa.float64()) for name in files.STATISTICS]
)
_THREADS = 4
_NAMED_PARTS = 10

Notify = Callable[[str], None]


@dataclass(frozen=True)
class Part:
    name: str
    end: float = math.inf
    """A resume has replaced its rows from this step on."""


@dataclass(frozen=True)
class Rows:
    """What still holds of one part."""

    table: pa.Table
    statistics: tuple[str, ...]
    """Those that the part has, whether or not they were read."""


def read_table(run: Folder) -> pa.Table:
    """The rows that no resume has replaced, in the order of writing: of two with equal labels, the later one holds."""
    tables = [rows.table for rows in read_parts(run, list_parts(run))]
    return pa.concat_tables([_SCHEMA.empty_table(), *tables], promote_options="default").unify_dictionaries()


def list_parts(run: Folder, notify: Notify = warn) -> list[Part]:
    """The parts of the latest attempt and of those that it continues, in the order of writing."""
    names, _ = run.entries()
    attempts = files.parts_by_attempt(names)
    parts: list[Part] = []
    attempt, end = max(attempts, default=None), math.inf
    while attempt is not None:
        own = [Part(name, end) for name in attempts[attempt]]
        parts[:0] = own
        name = files.marker_name(attempt)
        marker = files.decode_marker(run.read(name), run.url) if name in names else None
        earlier = [other for other in attempts if other < attempt]
        if marker is not None:
            end = min(end, marker.first_step)
        elif earlier:
            notify(f"{run.child(name).url} is missing or damaged: that resume is taken to begin at its first sample")
            end = min([end, *(pc.min(rows.table["step"]).as_py() for rows in read_labels(run, own))])
        attempt = marker.parent if marker and marker.parent in earlier else max(earlier, default=None)
    return parts


def read_parts(run: Folder, parts: Sequence[Part], notify: Notify = warn) -> Iterator[Rows]:
    """Each part that has rows left, a few in memory at a time. Damaged ones are named and skipped."""
    damaged = []
    for part, rows in zip(parts, _read_ahead(run, parts, None), strict=True):
        if rows is None:
            damaged.append(part.name)
        elif rows.table.num_rows:
            yield rows
    if damaged:
        more = f" and {len(damaged) - _NAMED_PARTS} more" if len(damaged) > _NAMED_PARTS else ""
        notify(f"skipped damaged parts of {run.url}: {', '.join(sorted(damaged)[:_NAMED_PARTS])}{more}")


def read_labels(run: Folder, parts: Sequence[Part]) -> Iterator[Rows]:
    """A first look at the parts: no statistic is decoded, and damage is left for `read_parts` to name."""
    return (rows for rows in _read_ahead(run, parts, list(files.LABELS)) if rows and rows.table.num_rows)


def read_findings(run: Folder, notify: Notify = warn) -> list[Record]:
    """By step."""
    try:
        records, damaged = decode_findings(run.read(files.FINDINGS))
    except FileNotFoundError:
        return []
    if damaged:
        notify(f"skipped damaged lines of {run.child(files.FINDINGS).url}: {', '.join(map(str, damaged))}")
    return sorted(records, key=lambda record: record["step"])


def _read_ahead(run: Folder, parts: Sequence[Part], columns: list[str] | None) -> Iterator[Rows | None]:
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(parts), _THREADS):
            yield from pool.map(partial(_read_part, run, columns), parts[start : start + _THREADS])


def _read_part(run: Folder, columns: list[str] | None, part: Part) -> Rows | None:
    """None if it is damaged."""
    data = run.read(part.name)  # A failure of the file system is no damage, and is raised.
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        schema = file.schema_arrow
        files.check_format(int((schema.metadata or {})[files.FORMAT_KEY]), run.child(part.name).url)
        statistics = tuple(name for name in schema.names if name not in files.LABELS)
        expected = {name: _SCHEMA.field(name).type for name in files.LABELS} | dict.fromkeys(statistics, pa.float64())
        if any(schema.field(name).type != kind for name, kind in expected.items()):
            return None
        table = file.read(columns, use_threads=False)
        table.validate(full=True)
    except files.NewerFormatError:
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError):
        return None
    if part.end < math.inf:
        table = table.filter(pc.less(table["step"], part.end))
    return Rows(table, statistics)
