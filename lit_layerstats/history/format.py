"""The files of a history's folder, and the version of their format. docs/history.md describes both.

An *attempt* is one fit that wrote to the folder: the first one, then each resume. It has a marker, an `About`, its
findings, and *parts*: the Parquet files that hold its numbers. The JSON files are encoded here, the parts in parts.py.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from enum import Enum
from typing import Any

from lit_layerstats.history.redaction import LEFT_OUT, Plain, redact

FORMAT = 1
FORMAT_KEY = b"lit_layerstats.format"
GROUPS_KEY = b"lit_layerstats.groups"
"""In a part's metadata, if it has several row groups: the source of each, and whether it holds single tensors."""

LABELS = ("step", "source", "scope", "stack", "layer", "component")
STATISTICS = (
    *("mean", "std", "min", "max", "absmax", "rms", "norm_l1", "norm_l2"),
    *("kurtosis", "zero_frac", "nonfinite_frac", "size", "ratio"),
)
"""The columns that every loaded history has. A part may hold others, such as those from histograms."""
HISTOGRAM_STATISTICS = ("abs_p50", "abs_p99", "abs_p999", "underflow_fp16", "underflow_fp8")
ZERO_BUCKET = 1020
LEVELS_IN_AN_OCTAVE = 4
OWN_SCALARS = ("epoch", "batch_idx", "loss", "lr", "loss_scale")
"""The monitor keeps these for each step. Any other scalar is one that the user has logged."""
SKIPPED = "step_skipped"
"""A scalar that is 1 on each step that `skip_on` has dropped. Other steps have none."""
COLLECTOR_SOURCES = ("saturation", "spread", "units", "replicas")
"""Only the checks read these, so they are in a history only where a finding cites them."""
DETAILS = ("global", "layer", "tensor")
SEED_NAMES = ("seed", "torch.seed")
"""Torch's seed is among the hyperparameters, under the second name if the user has another value under the first."""

FINDINGS = "findings.jsonl"
LATER_RUN = re.compile(r"run-\d+")
"""The folder of a new run whose `dirpath` was in use."""
_MARKER_NAME = re.compile(r"attempt-(?P<attempt>\d+)\.json")
_PART_NAME = re.compile(r"(?P<kind>part|scalars|histograms)-(?P<attempt>\d+)-(?P<index>\d+)\.parquet")

StoredFinding = dict[str, Any]
"""The fields of a finding, as plain Python values."""
_FINDING_FIELDS = {
    "name": str,
    "step": int,
    "scope": str,
    "source": str,
    "value": float,
    "reference": float,
    "message": str,
    "advice": str,
}
# These are left out where they aren't known.
_OPTIONAL_FINDING_FIELDS = {
    "tensor": str,
    "epoch": int,
    "batch_idx": int,
    "rank": int,
    "chart": dict,
    "op": str,
    "line": str,
    "rows": list,
    "repeats": bool,
    "incident": str,
    "code": str,
    "path": list,
}


class Kind(Enum):
    """What a part holds. Its name begins with the value."""

    STATISTICS = "part"
    SCALARS = "scalars"
    HISTOGRAMS = "histograms"


@dataclass(frozen=True)
class Marker:
    """Where an attempt began: from `first_step` on, it replaces the steps of the attempt that it continues."""

    first_step: int = 0
    parent: int | None = None
    id: str | None = None
    """The history's. It is random, so that a checkpoint can tell its own history from another in the same place."""


@dataclass(frozen=True)
class About:
    """What was trained in an attempt, how, and what the monitor looked for.

    The defaults are for a history that has no `about-NNNN.json`.
    """

    model: str | None = None
    """The name of its class."""
    hyperparameters: dict[str, Plain] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    parallelism: str | None = None
    """The number of ranks, and what spreads the model over them."""
    first_step: int | None = None
    """The number that the loop gives a run's first step."""
    resumed_at: int | None = None
    """The first step of a fit that goes on from a checkpoint, also where it has begun a history of its own."""
    checks: dict[str, float] | None = None
    """The threshold of each check that is on."""
    checks_that_ran: list[str] = field(default_factory=list)
    checks_that_failed: list[str] = field(default_factory=list)
    """Those that raised, and were turned off."""
    notes: dict[str, str] = field(default_factory=dict)
    """By the name of the check that made each."""
    state: str | None = None
    """"running", "finished" or "failed". A run that was killed stays "running"."""
    paths: dict[str, str] = field(default_factory=dict)
    """The parameter or module behind each scope that has just one."""
    order: list[str] = field(default_factory=list)
    """The scopes of the model's outputs, in the order in which they first ran. Empty if it isn't known."""

    @property
    def settings(self) -> dict[str, Plain]:
        """The hyperparameters and the versions, by the names that a user is shown."""
        versions = {f"{package} version": version for package, version in self.versions.items()}
        return {**self.hyperparameters, **versions}


class NewerFormatError(ValueError):
    """A later release wrote this history."""


def check_format(version: int, where: str) -> None:
    if version > FORMAT:
        raise NewerFormatError(
            f"{where} has history format {version}, and this release of lit-layerstats reads formats up to {FORMAT}: "
            "upgrade lit-layerstats to open it"
        )


def marker_name(attempt: int) -> str:
    return f"attempt-{attempt:04d}.json"


def about_name(attempt: int) -> str:
    return f"about-{attempt:04d}.json"


def findings_name(attempt: int) -> str:
    return f"findings-{attempt:04d}.jsonl"


def part_name(kind: Kind, attempt: int, index: int) -> str:
    return f"{kind.value}-{attempt:04d}-{index:06d}.parquet"


def parts_by_attempt(files: Iterable[str], kind: Kind = Kind.STATISTICS) -> dict[int, list[str]]:
    """Every attempt that left a marker or a part among `files`, with its parts of one kind, in the order of writing."""
    found: dict[int, list[tuple[int, str]]] = {}
    for name in files:
        if part := _PART_NAME.fullmatch(name):
            parts = found.setdefault(int(part["attempt"]), [])
            if part["kind"] == kind.value:
                parts.append((int(part["index"]), name))
        elif marker := _MARKER_NAME.fullmatch(name):
            found.setdefault(int(marker["attempt"]), [])
    return {attempt: [name for _, name in sorted(found[attempt])] for attempt in sorted(found)}


def attempts_in(files: Iterable[str]) -> list[int]:
    """Ascending. A folder with none holds no history."""
    return list(parts_by_attempt(files))


def detail_of(scope: str, layer: int | None) -> str:
    """The coarsest `detail=` that loads a scope."""
    is_pool = layer is None and (scope == "model" or scope.startswith("global_"))
    if is_pool or scope.startswith("recorded/"):
        return "global"
    return "tensor" if "/" in scope and not scope.startswith("module/") else "layer"


def encode_marker(marker: Marker) -> bytes:
    return json.dumps({"format": FORMAT, **asdict(marker)}).encode() + b"\n"


def decode_marker(data: bytes, where: str) -> Marker | None:
    """None if the marker is damaged."""
    try:
        stored = json.loads(data)
        check_format(stored["format"], where)
        parent = None if stored["parent"] is None else int(stored["parent"])
        return Marker(first_step=int(stored["first_step"]), parent=parent, id=stored.get("id"))
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError):
        return None


def encode_about(about: About) -> bytes:
    return json.dumps({"format": FORMAT, **asdict(about)}, allow_nan=False).encode() + b"\n"


def decode_about(data: bytes, where: str) -> About | None:
    """None if the file is damaged. Earlier releases stored secrets, so the hyperparameters are redacted again."""
    try:
        stored = json.loads(data)
        check_format(stored["format"], where)
        about = About(**{field.name: stored[field.name] for field in fields(About) if field.name in stored})
        return replace(about, hyperparameters=redact(dict(about.hyperparameters)))
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError):
        return None


def differing_settings(abouts: Sequence[About]) -> dict[str, list[Plain]]:
    """Each run's value of the hyperparameters and versions that aren't the same in all runs that have stored theirs."""
    runs = [{"model class": about.model, **about.settings} for about in abouts]
    known = [run for run, about in zip(runs, abouts, strict=True) if about.state is not None]
    differing = {}
    for name in dict.fromkeys(name for run in known for name in run):
        # A package that only one process happened to import says nothing about the runs, nor does a seed that an
        # earlier release didn't store.
        may_be_absent = name.endswith(" version") or name in SEED_NAMES
        if may_be_absent and not all(name in run for run in known):
            continue
        # What was left out may be equal to anything that was kept.
        if len({run.get(name) for run in known} - {LEFT_OUT}) > 1:
            differing[name] = [run.get(name) for run in runs]
    return differing


def merge_orders(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """Joins two of `About.order`. A scope that only `second` has goes after the one that it follows there."""
    merged = list(first)
    position = 0
    for scope in second:
        if scope not in merged:
            merged.insert(position, scope)
        position = merged.index(scope) + 1
    return merged


def stored_finding(finding: Mapping[str, Any]) -> StoredFinding:
    known = {name: kind for name, kind in _OPTIONAL_FINDING_FIELDS.items() if finding.get(name) is not None}
    return {name: kind(finding[name]) for name, kind in (_FINDING_FIELDS | known).items()}


def encode_findings(findings: Iterable[StoredFinding]) -> bytes:
    lines = (json.dumps({name: _strict(value) for name, value in finding.items()}) for finding in findings)
    return "".join(f"{line}\n" for line in lines).encode()


def decode_findings(data: bytes) -> tuple[list[StoredFinding], list[int]]:
    """The findings, and the numbers of the lines that hold none, such as one that was cut off."""
    findings = []
    damaged = []
    for number, line in enumerate(data.splitlines(), start=1):
        try:
            if line.strip():
                findings.append(stored_finding(json.loads(line)))
        except (ValueError, KeyError, TypeError):
            damaged.append(number)
    return findings, damaged


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that Python's `float` and JavaScript's `Number` read."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
