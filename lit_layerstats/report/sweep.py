"""A sweep's scores by task and k."""

import statistics
from dataclasses import dataclass
from itertools import groupby

from lit_layerstats._warnings import warn
from lit_layerstats.report.cells import CellResult
from lit_layerstats.report.intervals import Estimate, estimate
from lit_layerstats.storage.results import SCRATCH_SUFFIX

_NO_SCORES = {"format", "run", "k_shot", "shuffle_seed", "steps"}
_VARYING = {
    "run",
    "the data's contents",
    "dataset.novel_settings.k_shot",
    "dataset.novel_settings.shuffle_seed",
}


@dataclass(frozen=True)
class Group:
    task: str
    k: int
    scores: dict[str, Estimate]
    gains: dict[str, Estimate]
    """Each cell's score minus that of the scratch cells with the same shots."""
    drift: dict[str, Estimate]


def summarize_sweep(cells: list[CellResult]) -> list[Group]:
    """`cells` are sorted by task and k."""
    finished, groups = [cell for cell in cells if cell.trouble is None], []
    for (task, k), grouped in groupby(finished, lambda cell: (cell.task, cell.k)):
        members = list(grouped)
        _warn_of_mixed_settings(members, "pooled", ("",))
        scratch = [cell for cell in finished if (cell.task, cell.k) == (task + SCRATCH_SUFFIX, k)]
        _warn_of_mixed_settings(members[:1] + scratch[:1], "paired with scratch", ("model.", "dataset."))
        metrics = sorted({name for cell in members for name in cell.record} - _NO_SCORES)
        scores = {metric: [cell.score(metric) for cell in members] for metric in metrics}
        gains = {metric: [_gain(cell, scratch, metric) for cell in members] for metric in metrics}
        drifts = [cell.record.get("drift") or {} for cell in members]
        scopes = dict.fromkeys(scope for drift in drifts for scope in drift)
        drift = {scope: [drift.get(scope) for drift in drifts] for scope in scopes}
        groups.append(Group(task, k, _estimates(scores), _estimates(gains), _estimates(drift)))
    return groups


def _estimates(columns: dict[str, list[float | None]]) -> dict[str, Estimate]:
    known = {name: [value for value in values if value is not None] for name, values in columns.items()}
    return {name: estimate(values) for name, values in known.items() if values}


def _gain(cell: CellResult, scratch: list[CellResult], metric: str) -> float | None:
    """Against the scratch cell of the same run if there is one, and otherwise the mean of the others."""
    alike = [
        other for other in scratch if (other.seed, other.record.get("shots")) == (cell.seed, cell.record.get("shots"))
    ]
    scores = [other.score(metric) for other in [other for other in alike if other.run == cell.run] or alike]
    own, others = cell.score(metric), [score for score in scores if score is not None]
    return own - statistics.fmean(others) if own is not None and others else None


def _warn_of_mixed_settings(members: list[CellResult], how: str, prefixes: tuple[str, ...]) -> None:
    identities = [cell.record["identity"] for cell in members if "identity" in cell.record]
    keys = {key for identity in identities for key in identity if key.startswith(prefixes)} - _VARYING
    if mixed := sorted(key for key in keys if any(other.get(key) != identities[0].get(key) for other in identities)):
        warn(f"the {members[0].k}-shot cells of {members[0].task} are {how}, but differ in {', '.join(mixed)}")
