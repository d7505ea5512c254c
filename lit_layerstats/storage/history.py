"""Loads a run's history as a DataFrame."""

import os
from typing import TYPE_CHECKING

from lit_layerstats._warnings import warn

if TYPE_CHECKING:
    import pandas as pd

    from lit_layerstats.storage.folder import Folder


def load_history(path: str | os.PathLike[str]) -> "pd.DataFrame":
    """Load what `LayerStatsMonitor` recorded, also while the run is going or after it crashed.

    Args:
        path: The history's folder or a folder above it; a local path or an fsspec URL.

    Returns:
        A row per step, source and scope, sorted by step. The columns are `step`, `source`, `scope`, `stack`, `layer`,
        `component` and one per statistic. What doesn't apply to a row, or wasn't measured, is missing (NaN or NA).
        A damaged part is named in a warning and skipped.

    Raises:
        FileNotFoundError: There is no history in or below `path`.
        ValueError: There are several, which it lists; or a later release wrote it in a newer format.
    """
    import pandas as pd

    from lit_layerstats.storage.reader import read_table

    frame: pd.DataFrame = read_table(_the_run(path)).to_pandas(split_blocks=True, self_destruct=True)
    frame = frame.drop_duplicates(["step", "source", "scope"], keep="last")
    frame = frame.sort_values("step", kind="stable", ignore_index=True)
    # Categories would surprise: grouping by them yields empty groups, and assigning a new label raises.
    text = pd.Series([""]).dtype
    return frame.astype({"layer": "Int64", "source": text, "scope": text, "stack": text, "component": text}).copy()


def _the_run(path: str | os.PathLike[str]) -> "Folder":
    from lit_layerstats.storage.folder import Folder
    from lit_layerstats.storage.runs import find_runs

    first, *others = runs = find_runs(path)
    if others and first.identity != Folder.at(path).identity:
        listing = "".join(f"\n  {run.url}" for run in runs)
        raise ValueError(f"{os.fspath(path)} holds {len(runs)} runs; pass one of them to load_history:{listing}")
    if others:
        listing = ", ".join(run.url for run in others)
        warn(f"loaded the first run that was written to {first.url}. Other runs are inside that folder: {listing}")
    return first
