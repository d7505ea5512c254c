"""Finds a sweep's cells on the disk, and sums up their scores by task and k, against their baseline's."""

import hashlib
import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from lit_layerstats._failures import warn
from lit_layerstats.history.folder import without_credentials
from lit_layerstats.history.results import (
    BASELINES,
    CELL,
    CONTENTS,
    FAILURE,
    RESULTS,
    WHERE_THE_DATA_IS,
    DamagedRecordError,
    differing_files,
    differing_keys,
    files_of,
    hidden,
    is_same,
    read_record,
)

_NOVEL = re.compile(r"(?P<task>.*)/novel/run-(?P<run>[^/]+)/(?P<k>\d+)-shot/shuffle_seed-(?P<seed>[^/]+)")
# The numbers of a record that are no scores.
_NO_SCORES = {"format", "run", "k_shot", "shuffle_seed", "steps"}
# The keys of an identity that differ between the cells of any sweep.
_VARYING = {"run", CONTENTS, "dataset.novel_settings.k_shot", "dataset.novel_settings.shuffle_seed"}
_FRACTION_NAME = re.compile(
    r"accuracy|(^|[\W_])(acc|f1|f1score|precision|recall|auc|auroc|top\d+)(\d*$|[\W_])", re.IGNORECASE
)


@dataclass(frozen=True)
class CellResult:
    """A cell of a novel phase, finished or not."""

    task: str
    run: str
    k: int
    seed: str
    record: dict[str, Any] = field(default_factory=dict)
    trouble: str | None = None
    """Why it has no scores."""
    searched: tuple[str, ...] = ()
    """The folders from its task's down to the one that the user named, if that lies deeper."""

    @property
    def name(self) -> str:
        return f"{self.task}/novel/run-{self.run}/{self.k}-shot/shuffle_seed-{self.seed}"

    def is_in(self, searched: tuple[str, ...]) -> bool:
        folders = self.name.removeprefix(f"{self.task}/").split("/")
        return tuple(folders[: len(searched)]) == searched

    def baseline_of(self, task: str) -> str | None:
        """Its `init`, if it is a baseline of that task. A task may be named "...-random" for other reasons."""
        init = self.task.removeprefix(f"{task}-")
        is_baseline = init != self.task and init in BASELINES and (init == "scratch" or self.record.get("init") == init)
        return init if is_baseline else None

    def score(self, metric: str) -> float | None:
        value = self.record.get(metric)
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


@dataclass(frozen=True)
class Estimate:
    """The mean of some cells' values, and how sure it is."""

    n: int
    mean: float
    std: float | None
    """With n - 1; None for one value."""
    margin: float | None
    """Half the width of Student's 95% interval."""
    interval: tuple[float, float] | None
    """That interval, less what lies outside the values that are possible."""


@dataclass(frozen=True)
class Group:
    """The finished cells of one task and k."""

    task: str
    """With "@" and a digest after it, if the task's cells were made from different versions of a file or setting."""
    folder: str
    """The task's own name."""
    k: int
    scores: dict[str, Estimate]
    baseline: str | None
    """The `init` of the cells that `gains` are over."""
    gains: dict[str, Estimate]
    """Each cell's score minus that of the baseline's cells with the same shots."""
    drift: dict[str, Estimate]


def find_cells(*tops: Path) -> list[CellResult]:
    """With those that are missing from a task's grid of k by seeds. A folder of checkpoints leads to its results."""
    cells: dict[Path, CellResult] = {}
    for top in map(Path.resolve, tops):
        for name, children, _ in os.walk(top):
            children[:] = sorted(child for child in children if not child.startswith("."))
            folder = Path(name)
            match = _NOVEL.fullmatch(folder.as_posix())
            if match is None:
                continue
            children.clear()
            output = _output_of(folder)
            task_folder = Path(match["task"])
            is_inside = top in task_folder.parents and output == folder
            task = task_folder.relative_to(top).as_posix() if is_inside else task_folder.name
            if output not in cells or output == folder:
                searched = top.parts[len(task_folder.parts) :]
                cell = CellResult(task=task, run=match["run"], k=int(match["k"]), seed=match["seed"], searched=searched)
                cells[output] = _read(cell, output)
    return _with_gaps(_told_apart(cells))


def summarize_sweep(cells: list[CellResult]) -> list[Group]:
    """`cells` are sorted by task and k."""
    finished = [cell for cell in cells if cell.trouble is None]
    groups = []
    for _, of_task in groupby(finished, lambda cell: cell.task):
        for label, of_version in _versions(list(of_task)).items():
            for _, members in groupby(of_version, lambda cell: cell.k):
                groups.append(_group(label, list(members), finished))
    return groups


def estimate(values: Sequence[float], possible: tuple[float, float] = (-math.inf, math.inf)) -> Estimate:
    n = len(values)
    if n == 1:
        return Estimate(n=1, mean=values[0], std=None, margin=None, interval=None)
    mean = statistics.fmean(values)
    std = statistics.stdev(values)
    margin = _t_quantile(n - 1) * std / n**0.5
    low, high = possible
    interval = max(mean - margin, low), min(mean + margin, high)
    return Estimate(n=n, mean=mean, std=std, margin=margin, interval=interval)


def _told_apart(cells: dict[Path, CellResult]) -> list[CellResult]:
    """Where two folders have results of one task, all their tasks are named by path, so that baselines stay paired."""
    task_folders = {output: output.parents[3] for output in cells}
    roots_by_task = defaultdict(set)
    for output, cell in cells.items():
        if cell.record:
            roots_by_task[cell.task].add(task_folders[output].parent)
    clashing = {root for roots in roots_by_task.values() if len(roots) > 1 for root in roots}
    named = dict(cells)
    for output, folder in task_folders.items():
        if folder.parent in clashing:
            task = folder.relative_to(os.path.commonpath(list(clashing))).as_posix()
            named[output] = replace(cells[output], task=task)
    return list(named.values())


def _output_of(folder: Path) -> Path:
    try:
        linked = Path(read_record(folder / CELL)["output"])
    except (OSError, DamagedRecordError, KeyError):
        return folder
    return linked if linked.is_dir() and not (folder / RESULTS).exists() else folder


def _read(cell: CellResult, folder: Path) -> CellResult:
    try:
        if (folder / RESULTS).exists():
            cell = replace(cell, record=read_record(folder / RESULTS))
            is_spoilt = "loss" in cell.record and cell.score("loss") is None
            return replace(cell, trouble="failed: its loss is not finite") if is_spoilt else cell
        if (folder / FAILURE).exists():
            words = str(read_record(folder / FAILURE).get("error")).split()
            return replace(cell, trouble=f"failed: {' '.join(map(without_credentials, words))}")
    except DamagedRecordError:
        return replace(cell, trouble="failed: its record is damaged")
    return replace(cell, trouble="missing")


def _with_gaps(cells: list[CellResult]) -> list[CellResult]:
    """Sorted, and with a missing cell for each k that a task lacks for one of its seeds, or of its baselines'.

    A cell is missing only where it was looked for. Whoever names two cells hasn't asked for the others.
    """
    # Checkpoints that no longer lead to their results look like a missing cell, and must not hide those results.
    known = {cell.name: cell for cell in sorted(cells, key=lambda cell: bool(cell.record))}
    for task in {cell.task for cell in cells}:
        of_task = [cell for cell in cells if cell.task == task]
        ks = {cell.k for cell in of_task}
        runs = {cell.run for cell in of_task}
        searches = {cell.searched for cell in of_task}
        baselines = [cell for cell in cells if cell.baseline_of(task) and cell.run in runs]
        for run, seed in {(cell.run, cell.seed) for cell in of_task + baselines}:
            for k in ks:
                gap = CellResult(task=task, run=run, k=k, seed=seed, trouble="missing")
                if any(map(gap.is_in, searches)):
                    known.setdefault(gap.name, gap)
    return sorted(known.values(), key=lambda cell: (cell.task, cell.k, cell.run, cell.seed.zfill(20)))


@cache
def _t_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the density is a power of the angle's cosine. SciPy is no dependency."""
    angles = np.linspace(0, math.pi / 2, 200_001)
    density = np.cos(angles) ** (freedom - 1)
    mass = np.append(0, np.cumsum(density[1:] + density[:-1]))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles))


def _versions(cells: list[CellResult]) -> dict[str, list[CellResult]]:
    """A task's cells by their group's label. Those made from other files or with other settings aren't pooled."""
    task = cells[0].task
    made_from = files_of([cell.record for cell in cells])
    names = sorted({name for files in made_from for name in files})
    changed_files = [name for name in names if len({files[name] for files in made_from if name in files}) > 1]
    changed_keys = _changed_settings(cells)
    if not changed_files and not changed_keys:
        if any(name.endswith(".py") for name in names) and any("made_from" not in cell.record for cell in cells):
            warn(f"some cells of {task} don't record their code, and are pooled as if it hadn't changed since")
        return {task: cells}

    versions: dict[str, list[CellResult]] = {}
    for cell, files in zip(cells, made_from, strict=True):
        identity = cell.record.get("identity") or {}
        version = [files.get(name) for name in changed_files] + [hidden(identity.get(key)) for key in changed_keys]
        digest = hashlib.sha256(repr(version).encode()).hexdigest()[:6] if files or changed_keys else "unknown"
        versions.setdefault(f"{task}@{digest}", []).append(cell)
    descriptions = []
    for label, members in versions.items():
        seeds = dict.fromkeys(cell.seed for cell in members)
        descriptions.append(f"{label} has shuffle_seed {', '.join(seeds)}")
    changed = ", ".join(changed_files + changed_keys)
    warn(f"{changed} changed between the cells of {task}, so they are not pooled: {'; '.join(descriptions)}")
    return versions


def _changed_settings(cells: list[CellResult]) -> list[str]:
    """The keys that differ between cells of one k, but for those that follow a seed, as `model.seed=${run}` does."""
    cells = [cell for cell in cells if "identity" in cell.record]
    firsts = {cell.k: cell for cell in reversed(cells)}
    keys = {key for cell in cells for key in _other_settings(firsts[cell.k].record, cell.record)}
    return sorted(key for key in keys if not _follows(key, cells, "seed") and not _follows(key, cells, "run"))


def _other_settings(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    """The built-in data's files may have moved, as long as they hold the same examples."""
    keys = set(differing_keys(one, other)) - _VARYING
    digests, other_digests = (set((record.get("made_from") or {}).values()) for record in (one, other))
    is_built_in = str(one["identity"].get("dataset._target_")).startswith("lit_layerstats.")
    return keys - WHERE_THE_DATA_IS if is_built_in and digests == other_digests else keys


def _follows(key: str, cells: list[CellResult], seed: str) -> bool:
    """Whether each cell's value is its own seed, or a name with that number in it."""
    for cell in cells:
        # An identity has the starting checkpoint's digest, and the record itself has its path.
        value = cell.record.get("init") if key == "init" else cell.record["identity"].get(key)
        number = getattr(cell, seed)
        is_in_a_name = isinstance(value, str) and number in re.findall(r"\d+", value)
        if not (is_in_a_name or is_same(value, number) or (number.isdigit() and is_same(value, int(number)))):
            return False
    return True


def _group(label: str, members: list[CellResult], finished: list[CellResult]) -> Group:
    first = members[0]
    init, baseline = _baseline(first, finished)
    if baseline:
        _warn_of_another_model_or_data(first, baseline[0])
        if changed := ", ".join(differing_files(first.record, baseline[0].record)):
            warn(f"{changed} changed between {first.k}-shot cells of {label} and of {init}, so those aren't paired")

    scores = {}
    gains = {}
    for metric in sorted({name for cell in members for name in cell.record} - _NO_SCORES):
        values = _known([cell.score(metric) for cell in members])
        if not values:
            continue
        low, high = _possible(metric, values + _known([cell.score(metric) for cell in baseline]))
        scores[metric] = estimate(values, (low, high))
        if differences := _known([_gain(cell, baseline, metric) for cell in members]):
            gains[metric] = estimate(differences, (low - high, high - low))

    drift = {}
    by_cell = [cell.record.get("drift") or {} for cell in members]
    for scope in dict.fromkeys(scope for by_scope in by_cell for scope in by_scope):
        if values := _known([by_scope.get(scope) for by_scope in by_cell]):
            drift[scope] = estimate(values, (0, math.inf))
    return Group(task=label, folder=first.task, k=first.k, scores=scores, baseline=init, gains=gains, drift=drift)


def _baseline(cell: CellResult, finished: list[CellResult]) -> tuple[str | None, list[CellResult]]:
    """The `init` of the baseline that suits the cell best, and that baseline's cells of the same k."""
    candidates = [other for other in finished if other.k == cell.k and other.baseline_of(cell.task)]
    inits = [other.baseline_of(cell.task) for other in candidates]
    preferred = "random" if cell.record.get("init") == "pretrained" else "scratch"
    init = preferred if preferred in inits else next(iter(inits), None)
    return init, [other for other in candidates if other.baseline_of(cell.task) == init]


def _known(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _possible(metric: str, values: list[float]) -> tuple[float, float]:
    """An accuracy and its like lie between 0 and 1, or 100 if they are in percent."""
    if _FRACTION_NAME.search(metric) and min(values) >= 0 and max(values) <= 100:
        return 0, 1 if max(values) <= 1 else 100
    return -math.inf, math.inf


def _gain(cell: CellResult, baseline: list[CellResult], metric: str) -> float | None:
    """Against the baseline's cell of the same run if there is one, and otherwise the mean of the others."""
    same_shots = [
        other
        for other in baseline
        if other.seed == cell.seed
        and other.record.get("shots") == cell.record.get("shots")
        and not differing_files(cell.record, other.record)
    ]
    same_run = [other for other in same_shots if other.run == cell.run]
    baseline_scores = _known([other.score(metric) for other in same_run or same_shots])
    score = cell.score(metric)
    return score - statistics.fmean(baseline_scores) if score is not None and baseline_scores else None


def _warn_of_another_model_or_data(cell: CellResult, baseline: CellResult) -> None:
    if "identity" in cell.record and "identity" in baseline.record:
        keys = set(differing_keys(cell.record, baseline.record)) - _VARYING
        if mixed := sorted(key for key in keys if key.startswith(("model.", "dataset."))):
            warn(
                f"the {cell.k}-shot cells of {cell.task} are paired with {baseline.baseline_of(cell.task)}, but differ "
                f"in {', '.join(mixed)}"
            )
