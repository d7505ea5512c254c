"""Finds the runs and abandoned attempts that paths stand for, and gives them names that tell them apart.

A report is passed around, so a name has no more of its path than it needs.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lit_layerstats.history.comparison import names_by_values
from lit_layerstats.history.format import About, StoredFinding, differing_settings
from lit_layerstats.history.frames import first_nonfinite_loss, read_scalars
from lit_layerstats.history.reader import Abandoned, Notify, Reader
from lit_layerstats.history.redaction import LEFT_OUT
from lit_layerstats.history.runs import StoredRun, find_runs
from lit_layerstats.report.sweep import CellResult, find_cells

# A description has this many settings, or more if it takes more to tell the runs apart.
_USUAL_SETTINGS = 3
_LONGEST_SETTING = 40
_NUMBERED = re.compile(r"version_\d+|run-\d+")
# Each preemption abandons the few steps since a checkpoint. Going back by more than this fraction of a run is a choice.
_LONG = 0.1


@dataclass(frozen=True)
class NamedRun:
    stored: StoredRun
    name: str
    relative_path: str | None
    """Its folder from the working one, if the user named it by such a path."""
    is_singled_out: bool
    """Whether one of the user's paths stands for this run alone."""

    def name_of(self, attempt: int) -> str:
        return f"{self.name.removesuffix(self.stored.suffix)}@{attempt}"


@dataclass(frozen=True)
class Attempt:
    """An attempt that a resume has abandoned, wholly or in part."""

    steps: Abandoned
    reader: Reader
    """It reads the run as it stood when the attempt ended."""
    findings: list[StoredFinding]
    """Those that were abandoned with it, and not those that it shares with the run."""
    nonfinite: int | None
    """The first abandoned step whose loss is NaN or infinite."""

    @property
    def went_wrong(self) -> bool:
        return bool(self.findings) or self.nonfinite is not None

    @property
    def is_worth_drawing(self) -> bool:
        lost = self.steps.last_step - self.steps.first_step + 1
        return self.went_wrong or lost > _LONG * (self.steps.last_step + 1)


def gather(paths: Sequence[str]) -> tuple[list[NamedRun], list[CellResult]]:
    """The runs in the order of `paths`, and the cells of sweeps by task and k."""
    runs: dict[str, StoredRun] = {}
    relative_paths: dict[str, str | None] = {}
    singled_out: set[str] = set()
    for path in paths:
        try:
            found = find_runs(path)
        except FileNotFoundError:
            if not (os.path.isdir(path) and find_cells(Path(path))):
                raise
            continue
        is_relative = not (os.path.isabs(path) or "://" in path or path.startswith("~"))
        if len(found) == 1:
            singled_out.add(found[0].identity)
        for run in found:
            runs[run.identity] = run
            relative_paths[run.identity] = os.path.relpath(_url_of_folder(run)) if is_relative else None
    names = _short_names(list(runs.values()))
    named = [
        NamedRun(stored=run, name=name, relative_path=relative_paths[identity], is_singled_out=identity in singled_out)
        for (identity, run), name in zip(runs.items(), names, strict=True)
    ]
    return named, find_cells(*(Path(path) for path in paths if os.path.isdir(path)))


def has_failed(reader: Reader, findings: list[StoredFinding]) -> bool:
    """Whether the run has a finding, ended in an exception, or has a loss that isn't finite."""
    return bool(findings) or reader.about().state == "failed" or first_nonfinite_loss(read_scalars(reader)) is not None


def to_compare(runs: Sequence[NamedRun], *, is_sweep: bool) -> list[NamedRun]:
    """Those that are compared with the first. A sweep's cells differ from the start, so they must be asked for."""
    if is_sweep and len(runs) > 2:
        return [run for run in runs[1:] if run.is_singled_out]
    return list(runs[1:])


def settings_table(abouts: Sequence[About]) -> list[tuple[str, tuple[str, ...]]]:
    """Each run's value of the settings that differ. Settings with the same values in all runs share a row."""
    return [
        (", ".join(names), tuple("" if value is None else str(value) for value in values))
        for names, values in names_by_values(differing_settings(abouts))
    ]


def descriptions(abouts: Sequence[About]) -> list[str]:
    """Each run's model class, with the settings that tell it from the others."""
    differing = differing_settings(abouts)
    differing.pop("model class", None)
    # Paths and the like are long, and say no more than the run's name.
    candidates = [
        names[0]
        for names, values in names_by_values(differing)
        if all(len(str(value)) <= _LONGEST_SETTING for value in values)
    ]
    disputed = [name for name in candidates if _is_disputed(name, abouts)]

    chosen: list[str] = []
    for name in dict.fromkeys(disputed + candidates):
        if _count_distinct(abouts, [*chosen, name]) > _count_distinct(abouts, chosen):
            chosen.append(name)
    others = [name for name in disputed if name not in chosen]
    chosen += others[: max(0, _USUAL_SETTINGS - len(chosen))]
    chosen.sort(key=candidates.index)
    return [_description(about, chosen) for about in abouts]


def abandoned_attempts(current: Reader, notify: Notify) -> Iterator[Attempt]:
    """In the order in which they were made. A finding that an attempt inherited stands with the one that made it."""
    known = {_key(finding) for finding in current.findings()}
    for steps in current.abandoned():
        reader = Reader(current.run.at(steps.attempt), notify)
        findings = [
            finding
            for finding in reader.findings()
            if finding["step"] >= steps.first_step or _key(finding) not in known
        ]
        known.update(map(_key, findings))
        scalars = read_scalars(reader, (steps.first_step, steps.last_step))
        yield Attempt(steps=steps, reader=reader, findings=findings, nonfinite=first_nonfinite_loss(scalars))


def _description(about: About, names: list[str]) -> str:
    settings = about.settings
    known = [f"{name}={settings[name]}" for name in names if settings.get(name, LEFT_OUT) != LEFT_OUT]
    return ", ".join(filter(None, [about.model, *known]))


def _count_distinct(abouts: Sequence[About], names: list[str]) -> int:
    return len({_description(about, names) for about in abouts})


def _is_disputed(name: str, abouts: Sequence[About]) -> bool:
    """Whether the runs that have this hyperparameter disagree on it. That says more than that some runs lack it."""
    return len({about.hyperparameters[name] for about in abouts if name in about.hyperparameters}) > 1


def _short_names(runs: list[StoredRun]) -> list[str]:
    """Without the history's own id, where the rest tells them apart."""
    urls = [_url_of_folder(run) for run in runs]
    names: list[str] = []
    without_ids = [url.rpartition("/layerstats/")[0] or url for url in urls]
    for candidates in (without_ids, urls):
        for paths in _shortenings([_folders(url) for url in candidates]):
            names = ["/".join(path) + run.suffix for path, run in zip(paths, runs, strict=True)]
            if len(set(names)) == len(names):
                return names
    return [f"{number}: {name}" for number, name in enumerate(names, start=1)]


def _shortenings(paths: list[list[str]]) -> Iterator[list[list[str]]]:
    """What lies between the first and the last folders that all share, or else more and more of their last folders."""
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071  Of lists.
    if len(paths) > 1 and shared:
        rests = [path[shared:] for path in paths]
        shared_end = len(os.path.commonprefix([rest[:0:-1] for rest in rests]))  # noqa: RUF071
        yield [rest[: len(rest) - shared_end] for rest in rests]
        return
    fewest = 2 if any(_NUMBERED.fullmatch(path[-1]) for path in paths) else 1
    for count in range(fewest, max([fewest, *map(len, paths)]) + 1):
        yield [path[-count:] for path in paths]


def _folders(url: str) -> list[str]:
    """Those of a path or a URL, without the host and with `~` for the user's home."""
    if "://" in url:
        host, *folders = url.partition("://")[2].partition("::")[0].split("/")
        return list(filter(None, folders)) or [host]
    path = Path(url)
    home = Path(os.path.expanduser("~"))
    if home.name and path.is_relative_to(home):
        return ["~", *path.relative_to(home).parts]
    return list(path.parts[1:] or path.parts)


def _url_of_folder(run: StoredRun) -> str:
    return replace(run, attempt=None).url


def _key(finding: StoredFinding) -> tuple[str, int, str]:
    return finding["name"], finding["step"], finding["scope"]
