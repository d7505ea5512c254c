"""The DataFrame that `load_history` returns, whose pivots have their scopes in depth order.

Pandas sorts a pivot's labels as text: 1, 10, 11, 2. A categorical column would give it the order too, but can't be
joined to a string or given a new label, and differs between two selections of one history.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lit_layerstats._scopes import OUTER_DEPTHS


class HistoryFrame(pd.DataFrame):
    """A plain DataFrame in all else, and in a pickle."""

    @property
    def _constructor(self) -> type["HistoryFrame"]:
        return HistoryFrame

    def __reduce__(self) -> tuple[Any, ...]:
        return pd.DataFrame, (), self.__getstate__()

    def pivot(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_depth_order(super().pivot(*args, **kwargs))

    def pivot_table(self, *args: Any, **kwargs: Any) -> Any:
        table = super().pivot_table(*args, **kwargs)
        return self._in_depth_order(table) if kwargs.get("sort", True) else table

    def _in_depth_order(self, table: pd.DataFrame) -> pd.DataFrame:
        """Other levels keep their order. A label that is no scope, such as that of the margins, comes last."""
        for axis, labels in enumerate(table.axes):
            if "scope" not in labels.names or isinstance(self["scope"].dtype, pd.CategoricalDtype):
                continue
            places = {scope: place for place, scope in enumerate(_by_depth(self["scope"].unique()))}
            keys = [pd.factorize(labels.get_level_values(level))[0] for level in range(labels.names.index("scope"))]
            keys.append(np.array([places.get(scope, len(places)) for scope in labels.get_level_values("scope")]))
            table = table.take(np.lexsort(keys[::-1]), axis="columns" if axis else "index")
        return table


def _by_depth(scopes: Iterable[object]) -> list[object]:
    """The global scopes, then from the input to the output, then the rest. Stacks come in the order of their rows."""
    stacks: dict[str, int] = {}

    def depth_of(scope: object) -> tuple[float, int, int]:
        top = str(scope).partition("/")[0]
        if layer := re.fullmatch(r"(.+)_(\d+)", top):
            return 0, stacks.setdefault(layer[1], len(stacks)), int(layer[2])
        is_global = top == "model" or top.startswith("global_")
        return OUTER_DEPTHS.get(top, -np.inf if is_global else np.inf), 0, 0

    return sorted(scopes, key=depth_of)
