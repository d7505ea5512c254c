"""From a history's parts to its series, each one source in one scope, and to DataFrames."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from lit_layerstats._scopes import OUTER_DEPTHS
from lit_layerstats.history.format import LABELS, OWN_SCALARS, STATISTICS, Kind, detail_of
from lit_layerstats.history.pivoting import HistoryFrame
from lit_layerstats.history.reader import ALL_STEPS, LABEL_TYPES, Reader, Selection, Steps, factorize

OUTPUT_SOURCES = ("act", "act_grad", "attn", "routing", "logits", "recorded", "spread")
"""Those that describe the passes, and not parameters."""

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Scalars = dict[str, tuple[Ints, Floats]]
"""The steps and values of each scalar. Here a NaN is one that was measured."""


@dataclass(frozen=True)
class Series:
    """One source in one scope, over all steps."""

    source: str
    scope: str
    stack: str | None
    layer: int | None
    component: str | None
    detail: str

    @property
    def top_scope(self) -> str:
        """The layer or outer scope that it stands in, such as `layer_3` or `embedding`."""
        return self.scope.partition("/")[0]


class Catalog:
    """Gives each series that it is shown an index, in the order of their first rows."""

    def __init__(self) -> None:
        self.series: list[Series] = []
        self._indices: dict[tuple[str, str], int] = {}

    def indices(self, table: pa.Table) -> Ints:
        """The index of each row's series."""
        if not table.num_rows:
            return np.zeros(0, np.int64)
        sources, source_codes = factorize(table, "source")
        scopes, scope_codes = factorize(table, "scope")
        keys = source_codes.astype(np.int64) * len(scopes) + scope_codes
        # Of several writes to one entry the last holds, so they go from the last row to the first.
        first_rows = np.full(len(sources) * len(scopes), -1)
        first_rows[keys[::-1]] = np.arange(len(keys))[::-1]
        index_of_key = np.zeros(len(first_rows), np.int64)
        for row in np.sort(first_rows[first_rows >= 0]).tolist():
            source = sources[source_codes[row]]
            scope = scopes[scope_codes[row]]
            if (source, scope) not in self._indices:
                stack, layer, component = (table[label][row].as_py() for label in ("stack", "layer", "component"))
                self._indices[source, scope] = len(self.series)
                self.series.append(Series(source, scope, stack, layer, component, detail_of(scope, layer)))
            index_of_key[keys[row]] = self._indices[source, scope]
        return np.take(index_of_key, keys)

    def top_scopes(self) -> list[str]:
        """The layers and outer scopes, from the input to the output as the model registers them."""
        stacks = list(dict.fromkeys(series.stack for series in self.series))
        names = (series.top_scope for series in self.series)
        sort_keys = {name: (OUTER_DEPTHS[name], 0, 0) for name in names if name in OUTER_DEPTHS}
        for series in self.series:
            if series.layer is not None and re.search(r"_\d+$", series.top_scope):
                sort_keys[series.top_scope] = 0, stacks.index(series.stack), series.layer
        return sorted(sort_keys, key=sort_keys.__getitem__)


def read_table(reader: Reader, selection: Selection, columns: Collection[str] = ()) -> pa.Table:
    """All of the selection at once. It has the labels and `columns`, even where no part has them."""
    schema = pa.schema([*LABEL_TYPES[selection.kind].items(), *((name, pa.float64()) for name in columns)])
    return pa.concat_tables([schema.empty_table(), *reader.tables(selection)], promote_options="default")


def latest_rows(table: pa.Table, labels: Collection[str]) -> NDArray[np.intp]:
    """The indices of the rows, by step. Of several with one step and equal `labels`, only the last is among them."""
    if not table.num_rows:
        return np.zeros(0, np.intp)
    steps = table["step"].to_numpy()
    order = np.argsort(steps, kind="stable")
    keys = np.cumsum(np.diff(steps[order], prepend=0) != 0)
    for label in labels:
        names, codes = factorize(table, label)
        keys = keys * len(names) + codes[order]
    return np.compress(~pd.Index(keys).duplicated(keep="last"), order)


def steps_by_source(tables: Iterable[pa.Table], catalog: Catalog | None = None) -> dict[str, Ints]:
    """The steps at which each source has a row, ascending. The `catalog` is shown each table on the way."""
    pieces = defaultdict(list)
    for table in tables:
        if catalog is not None:
            catalog.indices(table)
        sources, codes = factorize(table, "source")
        steps = table["step"].to_numpy()
        for code, source in enumerate(sources):
            pieces[source].append(np.unique(steps[codes == code]))
    found = {source: union(arrays) for source, arrays in pieces.items()}
    return {source: steps for source, steps in found.items() if len(steps)}


def union(arrays: Iterable[Ints]) -> Ints:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *arrays]))


def read_scalars(reader: Reader, steps: Steps = ALL_STEPS) -> Scalars:
    table = read_table(reader, Selection(Kind.SCALARS, steps), ["value"])
    rows = latest_rows(table, ["name"])
    if not len(rows):
        return {}
    names, codes = factorize(table, "name")
    step_column = table["step"].to_numpy()
    value_column = table["value"].to_numpy()
    rows = rows[np.argsort(codes[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(codes[rows])) + 1)
    return {names[codes[group[0]]]: (step_column[group], value_column[group]) for group in groups}


def first_nonfinite_loss(scalars: Scalars) -> int | None:
    """The first step whose loss is NaN or infinite."""
    if "loss" not in scalars:
        return None
    steps, losses = scalars["loss"]
    return min(steps[~np.isfinite(losses)].tolist(), default=None)


def scalars_frame(reader: Reader) -> pd.DataFrame:
    """What `load_scalars` returns."""
    found = {name: pd.Series(values, steps) for name, (steps, values) in read_scalars(reader).items()}
    frame = pd.DataFrame(found, columns=list(dict.fromkeys([*OWN_SCALARS, *found])), dtype=np.float64)
    frame = frame.sort_index().rename_axis("step").reset_index()
    return frame.astype({"step": np.int64, "epoch": "Int64", "batch_idx": "Int64"})


def statistics_frame(reader: Reader, selection: Selection) -> pd.DataFrame:
    """What `load_history` returns."""
    asked = selection.statistics
    table = read_table(reader, selection, [name for name in STATISTICS if asked is None or name in asked])
    _check_names(reader, selection, table)
    names = table.column_names if asked is None else [*LABELS, *asked]
    rows = latest_rows(table, ("source", "scope"))
    # Each column is let go once it has been converted, so that the history isn't in memory twice.
    columns = {name: table[name] if name in table.column_names else pa.nulls(len(table), "f8") for name in names}
    del table
    return HistoryFrame({name: _converted(name, columns.pop(name), rows) for name in names}, copy=False)


def _converted(name: str, column: Any, rows: NDArray[np.intp]) -> Any:
    if name == "layer":
        return column.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get).array[rows]
    if pa.types.is_dictionary(column.type):
        # Categories would surprise: grouping by them yields empty groups, and assigning a new label raises.
        text_dtype = pd.Series([""]).dtype
        return pd.Series(column.to_pandas().array[rows]).astype(text_dtype).array
    return column.to_numpy(zero_copy_only=False)[rows]


def _check_names(reader: Reader, selection: Selection, table: pa.Table) -> None:
    """A name that the selected rows lack may still be right, so the rest of the history is searched for it."""
    loaded_sources = factorize(table, "source")[0] if table.num_rows else []
    sources = set(selection.sources or ()) - set(loaded_sources)
    statistics = set(selection.statistics or ()) - _statistics_in(table)
    if not sources and not statistics:
        return
    known_sources: set[str] = set()
    known_statistics = set(STATISTICS)
    for other in reader.tables(Selection(statistics=None if statistics else ())):
        known_sources.update(factorize(other, "source")[0])
        known_statistics.update(_statistics_in(other))
        if sources <= known_sources and statistics <= known_statistics:
            return
    if not known_sources:  # The run has no sample yet.
        return
    for noun, names, known in (("source", sources, known_sources), ("statistic", statistics, known_statistics)):
        if unknown := sorted(names - known):
            raise ValueError(f"{reader.folder.url} has no {noun} {unknown[0]!r}; it has {', '.join(sorted(known))}")


def _statistics_in(table: pa.Table) -> set[str]:
    return set(table.column_names) - set(LABELS)
