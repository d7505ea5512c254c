"""Which values that only one run has are differences between the runs, and which come from how they were watched."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from lit_layerstats.comparison.pairs import Flags, Pairing, Pairs, Rows
from lit_layerstats.layout.types import MODULE
from lit_layerstats.storage.series import OUTPUT_SOURCES, Series

# These are worked out from the weights, and are left out for a large matrix or after a resume.
_FROM_THE_WEIGHTS = ("spectrum", "drift")


def unsampled(pairs: Pairs, side: int, pairing: Pairing) -> Flags:
    """Of the rows that only `side` has, those of a source that the other run didn't read at their step."""
    rows = pairs.alone[side]
    sources = np.array([each.source for each in pairing.catalog.series])[rows.series]
    found = np.zeros(len(sources), np.bool_)
    for source in np.unique(sources).tolist():
        found[sources == source] = ~pairing.runs[1 - side].has_sampled(source, rows.steps[sources == source])
    return found


def excuses(pairs: Pairs, side: int, pairing: Pairing) -> Iterator[tuple[str, Flags]]:
    """Each reason for which rows that only `side` has are no difference, with the rows that it holds for."""
    series = pairing.catalog.series
    rows = pairs.alone[side]
    other = "AB"[1 - side]
    is_new = [_is_unknown_to(1 - own, pairs.alone[own], pairing) for own in (0, 1)]
    is_module = np.array([each.scope.startswith(MODULE) for each in series])[rows.series]
    is_derived = np.array([each.source in _FROM_THE_WEIGHTS for each in series])[rows.series]
    yield f"modules that {other} gives no scope", is_new[side] & is_module
    yield f"values that couldn't be read in {other}", (is_derived & ~is_new[side]) | _ran_unseen(pairs, side, series)

    new = [pairs.alone[own].take(is_new[own]) for own in (0, 1)]
    is_renamed = np.zeros(len(rows.steps), np.bool_)
    is_renamed[is_new[side]] = _has_as_many_tensor_elements(new[side], new[1 - side], series)
    yield f"scopes that {other} has under other names", is_renamed


def _is_unknown_to(side: int, rows: Rows, pairing: Pairing) -> Flags:
    """The rows whose scopes that run doesn't have for any source."""
    series = pairing.catalog.series
    known = {*pairing.runs[side].about.paths, *(series[place].scope for place in pairing.seen[side])}
    known |= {scope.partition("/")[0] for scope in known}
    found: Flags = np.array([each.scope not in known for each in series])[rows.series]
    return found


def _ran_unseen(pairs: Pairs, side: int, series: list[Series]) -> Flags:
    """The outputs of modules that have a gradient in the other run: they ran there too, as in compiled code."""
    rows = pairs.alone[side]
    steps = np.concatenate([pairs.steps, pairs.alone[1 - side].steps])
    places = np.concatenate([pairs.series, pairs.alone[1 - side].series])
    gradients = {place: f"{each.scope}/" for place, each in enumerate(series) if each.source == "grad"}
    found = np.zeros(len(rows.steps), np.bool_)
    for place in np.unique(rows.series).tolist():
        own = series[place]
        if own.source not in OUTPUT_SOURCES or own.source == "recorded":
            continue
        # A head or an expert has no tensors under its own name, so those of its sublayer count.
        module = "model" if own.scope.startswith("global_") else "/".join(own.scope.split("/")[:2])
        inside = [other for other, scope in gradients.items() if scope.startswith(f"{module}/")]
        is_own = rows.series == place
        found[is_own] = np.isin(rows.steps[is_own], steps[np.isin(places, inside)])
    return found


def _has_as_many_tensor_elements(rows: Rows, others: Rows, series: list[Series]) -> Flags:
    """Whether the single tensors among `others` are as large in all as those among `rows`, at a row's step and source.

    That is what a renamed, fused or split parameter leaves. Its values still count in its layer and in the model.
    """
    sources = np.array([each.source for each in series])
    is_tensor = np.array([each.detail == "tensor" for each in series])
    totals = [
        pd.Series(own.values["size"] * is_tensor[own.series]).groupby([own.steps, sources[own.series]]).sum()
        for own in (rows, others)
    ]
    keys = pd.MultiIndex.from_arrays([rows.steps, sources[rows.series]])
    own_total, others_total = (total.reindex(keys).to_numpy() for total in totals)
    found: Flags = (own_total == others_total) & (own_total > 0)
    return found
