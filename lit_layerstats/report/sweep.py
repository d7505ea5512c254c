"""A sweep's scores by task and k."""

import hashlib
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from lit_layerstats._warnings import warn
from lit_layerstats.report.cells import CellResult
from lit_layerstats.report.intervals import Estimate, estimate
from lit_layerstats.storage.results import CONTENTS, differing_files, differing_keys

_NO_SCORES = {"format", "run", "k_shot", "shuffle_seed", "steps"}
_VARYING = {"run", CONTENTS, "dataset.novel_settings.k_shot", "dataset.novel_settings.shuffle_seed"}
_SHARE = re.compile(r"accuracy|(^|[\W_])(acc|f1|f1score|precision|recall|auc|auroc|top\d+)(\d*$|[\W_])", re.IGNORECASE)


@dataclass(frozen=True)
class Group:
    task: str
    """With "@" and a digest after it, if the task's cells were made from different versions of a file."""
    folder: str
    """The task's own name."""
    k: int
    scores: dict[str, Estimate]
    baseline: str | None
    """The `init` of the cells that `gains` are over."""
    gains: dict[str, Estimate]
    """Each cell's score minus that of the baseline's cells with the same shots."""
    drift: dict[str, Estimate]


def summarize_sweep(cells: list[CellResult]) -> list[Group]:
    """`cells` are sorted by task and k."""
    finished = [cell for cell in cells if cell.trouble is None]
    return [
        _group(label, list(members), finished)
        for _, of_task in groupby(finished, lambda cell: cell.task)
        for label, of_version in _versions(list(of_task))
        for _, members in groupby(of_version, lambda cell: cell.k)
    ]


def _versions(cells: list[CellResult]) -> Iterator[tuple[str, list[CellResult]]]:
    task, made_from = cells[0].task, [cell.record.get("made_from") or {} for cell in cells]
    files = sorted({name for own in made_from for name in own})
    if not (changed := [name for name in files if len({own[name] for own in made_from if name in own}) > 1]):
        if any(name.endswith(".py") for name in files) and any("made_from" not in cell.record for cell in cells):
            warn(f"some cells of {task} don't record their code, and are pooled as if it hadn't changed since")
        yield task, cells
        return
    versions: dict[str, list[CellResult]] = {}
    for cell, own in zip(cells, made_from, strict=True):
        digest = hashlib.sha256(repr([own.get(name) for name in changed]).encode()).hexdigest()
        versions.setdefault(f"{task}@{digest[:6] if own else 'unknown'}", []).append(cell)
    seeds = (
        f"{label} has shuffle_seed {', '.join(dict.fromkeys(c.seed for c in own))}" for label, own in versions.items()
    )
    warn(f"{', '.join(changed)} changed between the cells of {task}, so they are not pooled: {'; '.join(seeds)}")
    yield from versions.items()


def _group(label: str, members: list[CellResult], finished: list[CellResult]) -> Group:
    task, k = members[0].task, members[0].k
    _warn_of_mixed_settings(members, "pooled", ("",))
    others = [cell for cell in finished if cell.k == k and cell.baseline_of(task)]
    preferred = "random" if members[0].record.get("init") == "pretrained" else "scratch"
    baseline = max((cell.baseline_of(task) for cell in others), key=lambda init: init == preferred, default=None)
    others = [cell for cell in others if cell.baseline_of(task) == baseline]
    _warn_of_mixed_settings(members[:1] + others[:1], f"paired with {baseline}", ("model.", "dataset."))
    if others and (changed := differing_files(members[0].record, others[0].record)):
        warn(
            f"{', '.join(changed)} changed between {k}-shot cells of {label} and of {baseline}, so those aren't paired"
        )
    scores, gains, drift = {}, {}, {}
    for metric in sorted({name for cell in members for name in cell.record} - _NO_SCORES):
        if values := _known([cell.score(metric) for cell in members]):
            low, high = _possible(metric, values + _known([cell.score(metric) for cell in others]))
            scores[metric] = estimate(values, (low, high))
            if differences := _known([_gain(cell, others, metric) for cell in members]):
                gains[metric] = estimate(differences, (low - high, high - low))
    drifts = [cell.record.get("drift") or {} for cell in members]
    for scope in dict.fromkeys(scope for own in drifts for scope in own):
        if values := _known([own.get(scope) for own in drifts]):
            drift[scope] = estimate(values, (0, math.inf))
    return Group(label, task, k, scores, baseline, gains, drift)


def _known(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _possible(metric: str, values: list[float]) -> tuple[float, float]:
    """An accuracy and its like lie between 0 and 1, or 100 if they are in percent."""
    if _SHARE.search(metric) and min(values) >= 0 and max(values) <= 100:
        return 0, 1 if max(values) <= 1 else 100
    return -math.inf, math.inf


def _gain(cell: CellResult, baseline: list[CellResult], metric: str) -> float | None:
    """Against the baseline's cell of the same run if there is one, and otherwise the mean of the others."""
    alike = [
        other
        for other in baseline
        if (other.seed, other.record.get("shots")) == (cell.seed, cell.record.get("shots"))
        and not differing_files(cell.record, other.record)
    ]
    scores = _known([other.score(metric) for other in [other for other in alike if other.run == cell.run] or alike])
    own = cell.score(metric)
    return own - statistics.fmean(scores) if own is not None and scores else None


def _warn_of_mixed_settings(members: list[CellResult], how: str, prefixes: tuple[str, ...]) -> None:
    records = [cell.record for cell in members if "identity" in cell.record]
    keys = {key for record in records[1:] for key in differing_keys(records[0], record) if key.startswith(prefixes)}
    if mixed := sorted(keys - _VARYING):
        warn(f"the {members[0].k}-shot cells of {members[0].task} are {how}, but differ in {', '.join(mixed)}")
