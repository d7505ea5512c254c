"""The files of a history's folder, and the version of their format. docs/history.md describes both.

An *attempt* is one fit that wrote to the folder: the first one, then each resume.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import Enum

FORMAT = 1
FORMAT_KEY = b"lit_layerstats.format"
GROUPS_KEY = b"lit_layerstats.groups"
"""In a part's metadata, if it has several row groups: the source of each, and whether it holds single tensors."""
FINDINGS = "findings.jsonl"
LABELS = ("step", "source", "scope", "stack", "layer", "component")
STATISTICS = (
    *("mean", "std", "min", "max", "absmax", "rms", "norm_l1", "norm_l2"),
    *("kurtosis", "zero_frac", "nonfinite_frac", "size", "ratio"),
)
"""The columns that every loaded history has. A part may hold others, such as those from histograms."""
HISTOGRAM_STATISTICS = ("abs_p50", "abs_p99", "abs_p999", "underflow_fp16", "underflow_fp8")
ZERO_BUCKET, LEVELS_IN_AN_OCTAVE = 1020, 4
OWN_SCALARS = ("epoch", "batch_idx", "loss", "lr", "loss_scale")
EVIDENCE_SOURCES = ("saturation", "spread", "units", "replicas")
"""These are in a history only where a finding cites them."""
DETAILS = ("global", "layer", "tensor")

LATER_RUN = re.compile(r"run-\d+")
"""The folder of a new run whose `dirpath` was in use."""

_MARKER = re.compile(r"attempt-(\d+)\.json")
_PART = re.compile(r"(part|scalars|histograms)-(\d+)-(\d+)\.parquet")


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


def part_name(kind: Kind, attempt: int, index: int) -> str:
    return f"{kind.value}-{attempt:04d}-{index:06d}.parquet"


def detail_of(scope: str, layer: int | None) -> str:
    """The coarsest `detail=` that loads a scope."""
    if scope.startswith("recorded/") or (layer is None and (scope == "model" or scope.startswith("global_"))):
        return "global"
    return "tensor" if "/" in scope and not scope.startswith("module/") else "layer"


def findings_name(attempt: int) -> str:
    return f"findings-{attempt:04d}.jsonl"


def parts_by_attempt(files: Iterable[str], kind: Kind = Kind.STATISTICS) -> dict[int, list[str]]:
    """Every attempt that left a marker or a part among `files`, with its parts of one kind, in the order of writing."""
    found: dict[int, list[tuple[int, str]]] = {}
    for name in files:
        if part := _PART.fullmatch(name):
            found.setdefault(int(part[2]), []).extend([(int(part[3]), name)] if part[1] == kind.value else [])
        elif marker := _MARKER.fullmatch(name):
            found.setdefault(int(marker[1]), [])
    return {attempt: [name for _, name in sorted(found[attempt])] for attempt in sorted(found)}


def encode_marker(marker: Marker) -> bytes:
    return json.dumps({"format": FORMAT, **asdict(marker)}).encode() + b"\n"


def decode_marker(data: bytes, where: str) -> Marker | None:
    """None if the marker is damaged."""
    try:
        fields = json.loads(data)
        check_format(fields["format"], where)
        parent = None if fields["parent"] is None else int(fields["parent"])
        return Marker(int(fields["first_step"]), parent, fields.get("id"))
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError):
        return None
