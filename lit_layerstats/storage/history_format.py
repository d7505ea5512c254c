"""The files of a history's folder, and the version of their format. docs/history.md describes both.

An *attempt* is one fit that wrote to the folder: the first one, then each resume.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass

FORMAT = 1
FORMAT_KEY = b"lit_layerstats.format"
FINDINGS = "findings.jsonl"
LABELS = ("step", "source", "scope", "stack", "layer", "component")
STATISTICS = (
    *("mean", "std", "min", "max", "absmax", "rms", "norm_l1", "norm_l2"),
    *("kurtosis", "zero_frac", "nonfinite_frac", "size", "ratio"),
)
"""The columns that every loaded history has. A part may hold others, such as those from histograms."""

_MARKER = re.compile(r"attempt-(\d+)\.json")
_PART = re.compile(r"part-(\d+)-(\d+)\.parquet")


@dataclass(frozen=True)
class Marker:
    """Where an attempt began: from `first_step` on, it replaces the steps of the attempt that it continues."""

    first_step: int = 0
    parent: int | None = None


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


def part_name(attempt: int, index: int) -> str:
    return f"part-{attempt:04d}-{index:06d}.parquet"


def kept_findings_name(attempt: int) -> str:
    return f"findings-{attempt:04d}.jsonl"


def parts_by_attempt(files: Iterable[str]) -> dict[int, list[str]]:
    """Every attempt that left a marker or a part among `files`, with its parts, all in the order of writing."""
    found: dict[int, list[tuple[int, str]]] = {}
    for name in files:
        if part := _PART.fullmatch(name):
            found.setdefault(int(part[1]), []).append((int(part[2]), name))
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
        return Marker(int(fields["first_step"]), None if fields["parent"] is None else int(fields["parent"]))
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError):
        return None
