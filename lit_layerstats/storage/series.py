"""The series of a history: one source in one scope, over the steps."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_layerstats.layout.types import OUTER_DEPTHS
from lit_layerstats.storage.history_format import detail_of
from lit_layerstats.storage.reader import codes

OUTPUT_SOURCES = ("act", "act_grad", "attn", "routing", "logits", "recorded", "spread")
"""Those that describe the passes, and not parameters."""


@dataclass(frozen=True)
class Series:
    source: str
    scope: str
    stack: str | None
    layer: int | None
    component: str | None
    detail: str

    @property
    def part(self) -> str:
        """The layer or outer scope that it stands in."""
        return self.scope.partition("/")[0]


class Catalog:
    """Owns a number for each series that it has been shown. They are in the order of their first rows."""

    def __init__(self) -> None:
        self.series: list[Series] = []
        self._places: dict[tuple[str, str], int] = {}

    def places(self, table: pa.Table) -> NDArray[np.int64]:
        """The number of each row's series."""
        if not table.num_rows:
            return np.zeros(0, np.int64)
        (sources, source_picks), (scopes, scope_picks) = codes(table, "source"), codes(table, "scope")
        keys = source_picks.astype(np.int64) * len(scopes) + scope_picks
        first_rows = np.full(len(sources) * len(scopes), -1)
        first_rows[keys[::-1]] = np.arange(len(keys))[::-1]
        places = np.zeros(len(first_rows), np.int64)
        for row in np.sort(first_rows[first_rows >= 0]).tolist():
            name = sources[source_picks[row]], scopes[scope_picks[row]]
            if name not in self._places:
                stack, layer, component = (table[label][row].as_py() for label in ("stack", "layer", "component"))
                self._places[name] = len(self.series)
                self.series.append(Series(*name, stack, layer, component, detail_of(name[1], layer)))
            places[keys[row]] = self._places[name]
        return np.take(places, keys)

    def depths(self) -> dict[str, int]:
        """Each layer's and outer scope's place, from the input to the output."""
        stacks = list(dict.fromkeys(each.stack for each in self.series))
        keys = {s.part: (OUTER_DEPTHS[s.part], 0, 0) for s in self.series if s.part in OUTER_DEPTHS}
        for each in self.series:
            if each.layer is not None and re.search(r"_\d+$", each.part):
                keys[each.part] = 0, stacks.index(each.stack), each.layer
        return {part: depth for depth, part in enumerate(sorted(keys, key=keys.__getitem__))}
