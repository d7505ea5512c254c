"""The JSON records of a cell of an experiment. docs/experiments.md describes them."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_layerstats.storage.folder import Folder

FORMAT = 1
RESULTS, FAILURE, CELL = "results.json", "failure.json", "cell.json"
SCRATCH_SUFFIX = "-scratch"


class DamagedRecordError(ValueError):
    """The file is cut off, or is something else."""


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps(_strict({"format": FORMAT, **record}), indent=1, allow_nan=False)
    Folder.at(path.parent.resolve()).write(path.name, f"{text}\n".encode())


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        record = None
    if not isinstance(record, dict) or not isinstance(record.get("format", FORMAT), int):
        raise DamagedRecordError(f"{path} is damaged")
    if record.get("format", FORMAT) > FORMAT:
        raise ValueError(
            f"{path} has format {record['format']}, and this release of lit-layerstats reads formats up to {FORMAT}: "
            "upgrade lit-layerstats to open it"
        )
    return record


def _strict(value: Any) -> Any:
    """JSON has no NaN, and no arrays or tensors."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
