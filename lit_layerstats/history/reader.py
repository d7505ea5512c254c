"""Reads one history, a few parts at a time, and works out which rows its resumes have replaced."""

import json
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lit_layerstats._failures import warn
from lit_layerstats.history.format import (
    DETAILS,
    FINDINGS,
    FORMAT_KEY,
    GROUPS_KEY,
    LABELS,
    About,
    Kind,
    Marker,
    NewerFormatError,
    StoredFinding,
    about_name,
    attempts_in,
    check_format,
    decode_about,
    decode_findings,
    decode_marker,
    detail_of,
    findings_name,
    marker_name,
    parts_by_attempt,
)
from lit_layerstats.history.runs import StoredRun

Notify = Callable[[str], None]
Steps = tuple[float, float]
"""A first and a last step, both included."""
ALL_STEPS: Steps = (-math.inf, math.inf)

_TEXT = pa.dictionary(pa.int32(), pa.string())
LABEL_TYPES = {
    Kind.STATISTICS: {name: pa.int64() if name in ("step", "layer") else _TEXT for name in LABELS},
    Kind.SCALARS: {"step": pa.int64(), "name": _TEXT},
    Kind.HISTOGRAMS: {"step": pa.int64(), "source": _TEXT, "scope": _TEXT, "bucket": pa.int16()},
}
"""Every other column of a part is a float64."""
_THREADS = 4
_MOST_NAMED_PARTS = 10


@dataclass(frozen=True)
class Part:
    name: str
    end: float = math.inf
    """A resume has replaced its rows from this step on."""


@dataclass(frozen=True)
class Abandoned:
    """Steps that an attempt took, and that a resume from an earlier checkpoint has left behind."""

    attempt: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Selection:
    """Which rows and columns to read. None stands for all."""

    kind: Kind = Kind.STATISTICS
    steps: Steps = ALL_STEPS
    sources: Collection[str] | None = None
    details: Collection[str] = DETAILS
    statistics: Collection[str] | None = None


class Reader:
    """Reads a run's attempt, with those that it continues. It tells `notify` of each damaged file once."""

    def __init__(self, run: StoredRun, notify: Notify = warn) -> None:
        self.run = run
        self.folder = run.folder
        self.spans: dict[str, Steps] = {}
        """The steps of each part that has been opened so far."""
        self._notify = notify
        self._damaged: set[str] = set()
        self._told: set[str] = set()

    def tables(self, selection: Selection) -> Iterator[pa.Table]:
        """The rows that no resume has replaced, in the order of writing. Of two with equal labels, the later holds."""
        return (table for _, table in self.parts_and_tables(selection))

    def parts_and_tables(self, selection: Selection) -> Iterator[tuple[Part, pa.Table]]:
        waiting = deque(self.parts(selection.kind))
        listed = {part.name for part in waiting}
        with ThreadPoolExecutor(_THREADS) as pool:
            while waiting:
                parts = [waiting.popleft() for _ in range(min(_THREADS, len(waiting)))]
                tables = pool.map(partial(self._read, selection), parts)
                for part, table in zip(parts, tables, strict=True):
                    if table is None:  # The run has just joined this part with others, into a later one.
                        waiting.extend(new for new in self.parts(selection.kind) if new.name not in listed)
                        listed.update(new.name for new in waiting)
                    elif table.num_rows:
                        yield part, table
        self._tell_of_damaged_parts()

    def parts(self, kind: Kind) -> list[Part]:
        """In the order of writing."""
        files = self.folder.files()
        names = parts_by_attempt(files, kind)
        ends = self._lineage(files, self.run.attempt)
        return [Part(name, ends[attempt]) for attempt in reversed(ends) for name in names[attempt]]

    def attempts(self) -> list[int]:
        """The numbers of all of the history's attempts, whichever one is read."""
        return attempts_in(self.folder.files())

    def resumes(self) -> list[int]:
        """The first step of each resume that the attempt being read goes back to, in ascending order."""
        ends = self._lineage(self.folder.files(), self.run.attempt)
        steps = {int(end) for end in ends.values() if math.isfinite(end)}
        # A history that began with a copy of another's steps has no marker of that resume.
        steps |= {about.resumed_at for about, end in self.abouts() if about.resumed_at and about.resumed_at < end}
        return sorted(steps)

    def abandoned(self) -> list[Abandoned]:
        """The steps of earlier attempts that the one being read doesn't have. `run.at(attempt)` opens them."""
        files = self.folder.files()
        ends = self._lineage(files, self.run.attempt)
        earlier = [attempt for attempt in attempts_in(files) if attempt < max(ends, default=0)]
        found = (self._own_steps(files, attempt, ends.get(attempt, -math.inf), math.inf) for attempt in earlier)
        return [steps for steps in found if steps is not None]

    def abandoned_by_resume(self, parent: int | None, first_step: int) -> list[Abandoned]:
        """The steps that are read now, and that a resume of `parent` at `first_step` would leave behind."""
        files = self.folder.files()
        new_ends = {attempt: min(end, first_step) for attempt, end in self._lineage(files, parent).items()}
        ends = self._lineage(files, self.run.attempt)
        found = (
            self._own_steps(files, attempt, new_ends.get(attempt, -math.inf), ends[attempt])
            for attempt in reversed(ends)
        )
        return [steps for steps in found if steps is not None]

    def findings(self) -> list[StoredFinding]:
        """By step."""
        files = self.folder.files()
        latest = max(attempts_in(files), default=0)
        attempt = latest if self.run.attempt is None else self.run.attempt
        name = findings_name(attempt)
        if name not in files and attempt == latest:  # Earlier releases made an attempt's own file only at a resume.
            name = FINDINGS
        if name not in files:
            return []
        findings, damaged = decode_findings(self.folder.read(name))
        if damaged:
            self._tell(f"skipped damaged lines of {self.folder.child(name).url}: {', '.join(map(str, damaged))}")
        return sorted(findings, key=lambda finding: finding["step"])

    def about(self) -> About:
        """That of the latest attempt that has one."""
        return next((about for about, _ in self.abouts()), About())

    def abouts(self) -> Iterator[tuple[About, float]]:
        """That of each attempt that has one, the latest first, with the step at which the attempt was replaced."""
        files = self.folder.files()
        for attempt, end in self._lineage(files, self.run.attempt).items():
            name = about_name(attempt)
            if name not in files:
                continue
            about = decode_about(self.folder.read(name), self.folder.url)
            if about is None:
                self._tell(f"skipped {self.folder.child(name).url}, which is damaged")
            else:
                yield about, end

    def _lineage(self, files: Sequence[str], last: int | None) -> dict[int, float]:
        """The attempt and those that it continues, the latest first, each with the step at which it was replaced."""
        parts = parts_by_attempt(files)
        ends = {}
        attempt = last if last in parts else max(parts, default=None)
        end = math.inf
        while attempt is not None:
            ends[attempt] = end
            marker = self._marker(files, attempt)
            earlier = [other for other in parts if other < attempt]
            if marker is not None:
                end = min(end, marker.first_step)
            elif earlier:
                where = self.folder.child(marker_name(attempt)).url
                self._tell(f"{where} is missing or damaged: that resume is taken to begin at its first sample")
                tables = (self._read(Selection(statistics=()), Part(name)) for name in parts[attempt])
                first_samples = [pc.min(table["step"]).as_py() for table in tables if table]
                end = min([end, *first_samples])
            attempt = marker.parent if marker and marker.parent in earlier else max(earlier, default=None)
        return ends

    def _marker(self, files: Sequence[str], attempt: int) -> Marker | None:
        name = marker_name(attempt)
        return decode_marker(self.folder.read(name), self.folder.url) if name in files else None

    def _own_steps(self, files: Sequence[str], attempt: int, start: float, end: float) -> Abandoned | None:
        """The steps that an attempt itself took from `start` to just before `end`, if there are any."""
        if start >= end:
            return None
        spans = []
        for kind in (Kind.STATISTICS, Kind.SCALARS):
            names = parts_by_attempt(files, kind)[attempt]
            # With no step selected, only a part's footer is read.
            read_footer = partial(self._read, Selection(kind, steps=(-math.inf, -1), statistics=()))
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(read_footer, [Part(name) for name in names if name not in self.spans]))
            spans += [self.spans[name] for name in names if name in self.spans]
        spans = [span for span in spans if all(map(math.isfinite, span))]
        if not spans:
            return None
        first_stored, last_stored = _enclosing(spans)
        marker = self._marker(files, attempt)
        first = max(start, marker.first_step if marker else 0, first_stored)
        last = min(end - 1, last_stored)
        return Abandoned(attempt, first_step=int(first), last_step=int(last)) if first <= last else None

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._notify(message)

    def _tell_of_damaged_parts(self) -> None:
        damaged = sorted(self._damaged - self._told)
        if not damaged:
            return
        self._told.update(damaged)
        listing = ", ".join(damaged[:_MOST_NAMED_PARTS])
        if len(damaged) > _MOST_NAMED_PARTS:
            listing += f" and {len(damaged) - _MOST_NAMED_PARTS} more"
        self._notify(f"skipped damaged parts of {self.folder.url}: {listing}")

    def _read(self, selection: Selection, part: Part) -> pa.Table | None:
        """None if the part is gone; no rows if it is damaged."""
        first, last = selection.steps
        steps = first, min(last, part.end - 1)
        if part.name in self._damaged or not _overlap(steps, self.spans.get(part.name, ALL_STEPS)):
            return pa.table({})
        try:
            with self.folder.open(part.name) as stream:
                file = pq.ParquetFile(stream, page_checksum_verification=True)
                table = self._decode(file, part, selection, steps)
        except FileNotFoundError:
            return None
        except NewerFormatError:
            raise
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            # A failure of the file system is no damage. Arrow's own errors have no number and no narrower class.
            if isinstance(error, OSError) and (type(error) is not OSError or error.errno is not None):
                raise
            self._damaged.add(part.name)
            return pa.table({})
        return _filtered(table, selection, steps) if table.num_rows else table

    def _decode(self, file: Any, part: Part, selection: Selection, steps: Steps) -> pa.Table:
        """The row groups that may hold something of the selection. It notes the part's span on the way."""
        schema = file.schema_arrow
        metadata = schema.metadata or {}
        check_format(int(metadata[FORMAT_KEY]), self.folder.child(part.name).url)
        labels = LABEL_TYPES[selection.kind]
        if any(schema.field(name).type != labels.get(name, pa.float64()) for name in {*labels, *schema.names}):
            raise ValueError("a column has another type")

        step_column = schema.names.index("step")
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        spans = [_span(group.column(step_column).statistics) for group in groups]
        self.spans[part.name] = _enclosing(spans)
        chosen = [index for index, span in enumerate(spans) if _overlap(steps, span)]
        if contents := json.loads(metadata.get(GROUPS_KEY, "null")):
            chosen = [index for index in chosen if _is_wanted(selection, *contents[index])]

        wanted = schema.names if selection.statistics is None else [*labels, *selection.statistics]
        table = file.read_row_groups(chosen, [name for name in schema.names if name in wanted], use_threads=False)
        table.validate(full=True)
        return table.replace_schema_metadata(None)


def factorize(table: pa.Table, column: str) -> tuple[list[str], NDArray[np.int32]]:
    """The distinct texts of a column that has no nulls, and each row's code: its index among them."""
    array = table.select([column]).unify_dictionaries().combine_chunks()[column].chunk(0)
    return array.dictionary.to_pylist(), array.indices.to_numpy()


def _span(statistics: Any) -> Steps:
    return (statistics.min, statistics.max) if statistics is not None and statistics.has_min_max else ALL_STEPS


def _enclosing(spans: Sequence[Steps]) -> Steps:
    first = min((first for first, _ in spans), default=math.inf)
    last = max((last for _, last in spans), default=-math.inf)
    return first, last


def _overlap(one: Steps, other: Steps) -> bool:
    return max(one[0], other[0]) <= min(one[1], other[1])


def _is_wanted(selection: Selection, source: str, holds_tensors: bool) -> bool:
    has_detail = any((detail == "tensor") == holds_tensors for detail in selection.details)
    return has_detail and (selection.sources is None or source in selection.sources)


def _filtered(table: pa.Table, selection: Selection, steps: Steps) -> pa.Table:
    first, last = steps
    step = table["step"].to_numpy()
    is_kept = (step >= first) & (step <= last)
    if selection.sources is not None:
        sources, codes = factorize(table, "source")
        is_kept &= np.array([source in selection.sources for source in sources])[codes]
    if len(selection.details) < len(DETAILS):
        scopes, codes = factorize(table, "scope")
        has_layer = table["layer"].is_valid().to_numpy().astype(np.intp)
        # For each scope, whether it is selected without a layer and with one.
        is_selected = [[detail_of(scope, layer) in selection.details for layer in (None, 0)] for scope in scopes]
        is_kept &= np.array(is_selected)[codes, has_layer]
    return table if is_kept.all() else table.filter(is_kept)
