"""The order in which a step computes things."""

import math
from collections.abc import Collection, Mapping, Sequence

from lit_layerstats.layout.types import MODULE, OUTER_DEPTHS, is_within
from lit_layerstats.storage.about import About
from lit_layerstats.storage.series import Catalog, Series

_FORWARD, _LOSS, _BACKWARD, _STATE, _UPDATE, _AFTER = range(6)
_PHASES = {
    **dict.fromkeys(("attn", "routing", "act", "logits", "recorded"), _FORWARD),
    "loss": _LOSS,
    **dict.fromkeys(("act_grad", "grad"), _BACKWARD),
    "update": _UPDATE,
    **dict.fromkeys(("weight", "effective", "spectrum", "drift"), _AFTER),
    "lr": _AFTER + 1,
}


def phase_of(source: str) -> int:
    """Any other source is a state of the optimizer."""
    return _PHASES.get(source, _STATE)


def paths_of(abouts: Sequence[About]) -> dict[str, str]:
    """The parameter or module behind each scope, as the first run that has the scope calls it."""
    return {scope: path for about in reversed(abouts) for scope, path in about.paths.items()}


class ForwardOrder:
    """Where each series stands in the forward pass.

    Layers, sublayers and modules stand in the order in which they gave their outputs, so each comes after all that is
    inside it. A layer that no run was seen to call stands after the one that is registered before it.
    """

    def __init__(self, catalog: Catalog, abouts: Sequence[About]) -> None:
        self._series = catalog.series
        self._paths = paths_of(abouts)
        self._registered = catalog.depths()
        sequence: list[str] = []
        for about in abouts:
            sequence = _merged(sequence, about.order)
        sequence = _merged(sequence, [part for part in self._registered if part not in OUTER_DEPTHS])
        self._ranks = {scope: rank for rank, scope in enumerate(sequence)}

    def depths(self) -> dict[str, int]:
        """Each layer's and outer scope's place, from the input to the output."""
        parts = sorted(self._registered, key=lambda part: (OUTER_DEPTHS.get(part, 0), self._ranks.get(part, 0)))
        return {part: depth for depth, part in enumerate(parts)}

    def earliest(self, gaps: Mapping[int, float], alone: Collection[int]) -> int:
        """Of the series that differ at one step, the finest of those that were computed first.

        `gaps` is by place in the catalog. `alone` are the places of those that only one run has.
        """
        series = self._series
        phase = min(phase_of(series[place].source) for place in gaps)
        places = [place for place in gaps if phase_of(series[place].source) == phase]
        if phase == _FORWARD:
            return self._first_in_forward(places, gaps)
        if phase == _BACKWARD:
            return self._first_in_backward(places, alone)
        # All tensors are stepped at once.
        return max(places, key=lambda p: (series[p].source != "spectrum", _fineness(series[p]), gaps[p]))

    def _first_in_forward(self, places: list[int], gaps: Mapping[int, float]) -> int:
        series = self._series
        if positions := {place: own for place in places if (own := self._position(series[place])) is not None}:
            part = _part_of(series[min(positions, key=positions.__getitem__)])
            places = [place for place in places if _part_of(series[place]) == part]

        def rank(place: int) -> tuple[float, ...]:
            own = series[place]
            # Attention and routing come before the output of their own sublayer, and not of another.
            if own.source in ("attn", "routing"):
                is_first = own.source == "attn" or not any(series[p].component == "attention" for p in places)
                return (0 if is_first else 2), -_fineness(own), -gaps[place]
            return 1, -_fineness(own), positions.get(place, math.inf), place

        return min(places, key=rank)

    def _first_in_backward(self, places: list[int], alone: Collection[int]) -> int:
        series = self._series
        # A pool of gradients may reach over the whole pass, so its tensors stand for it.
        places = [p for p in places if series[p].source != "grad" or series[p].detail == "tensor"] or places
        if positions := {p: own for p in places if (own := self._position_of_part(series[p])) is not None}:
            last = max(positions.values())
            places = [place for place, position in positions.items() if position == last]

        def rank(place: int) -> tuple[float, ...]:
            own = series[place]
            # Where a gradient is missing the graph was cut, which explains the layer's other differences.
            return place not in alone, own.source == "grad", -_fineness(own), -self._ranks.get(own.scope, 0), -place

        return min(places, key=rank)

    def _position(self, series: Series) -> float | None:
        sublayer = "/".join(series.scope.split("/")[:2])
        return self._ranks[sublayer] if sublayer in self._ranks else self._position_of_part(series)

    def _position_of_part(self, series: Series) -> float | None:
        """None for a pool of several layers, and for a tensor of which nothing says when it is used."""
        part = _part_of(series)
        if part not in OUTER_DEPTHS:
            return self._ranks.get(part)
        start, end = self._network_around(self._paths.get(series.scope))
        if part == "embedding":
            return start - 0.5
        if part == "other" and start != end:
            return None
        # After the layers of its network, and before that network's own output.
        return end - 0.5 / OUTER_DEPTHS[part]

    def _network_around(self, path: str | None) -> tuple[int, int]:
        """The first and the last rank of the innermost module with a scope that holds a parameter, or of the model."""
        paths = {scope: self._paths[scope] for scope in self._ranks if scope in self._paths}
        for scope, module in paths.items():
            if path is not None and scope.startswith(MODULE) and is_within(path, module):
                first = next(inner for inner in paths if is_within(paths[inner], module))
                return self._ranks[first], self._ranks[scope]
        return 0, len(self._ranks)


def _merged(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """`first`, with each name that only `second` has after the name that it follows there."""
    merged = list(first)
    place = 0
    for name in second:
        if name not in merged:
            merged.insert(place, name)
        place = merged.index(name) + 1
    return merged


def _part_of(series: Series) -> str:
    return series.scope if series.scope.startswith(MODULE) else series.part


def _fineness(series: Series) -> int:
    return {"global": int(series.scope != "model"), "layer": 2, "tensor": 2 + series.scope.count("/")}[series.detail]
