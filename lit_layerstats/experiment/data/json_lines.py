"""The labelled examples of a JSON Lines file."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from lit_layerstats.experiment.data.columns import ROWS_LOOKED_AT, Example, Wanted, choose
from lit_layerstats.experiment.data.files import read_lines
from lit_layerstats.experiment.errors import ExperimentError


def is_json(path: str) -> bool:
    first = next(filter(None, map(str.strip, read_lines(path))), "")
    return bool(re.match(r'\[$|\[?\s*\{\s*("|$)', first) or re.search(r"\.(json|jsonl|ndjson)(\.gz)?$", path.lower()))


def read_json_lines(path: str, wanted: Wanted, doing: str | None) -> tuple[str, Iterator[Example]]:
    """Says which keys it takes."""
    if not (some := [record for _, record in islice(_objects(path, None), ROWS_LOOKED_AT)]):
        raise ExperimentError(f"{path} is empty")
    names = list(dict.fromkeys(chain.from_iterable(some)))
    keys = [names[place] for place in choose(path, names, wanted, [[str(r.get(n)) for n in names] for r in some])]

    def examples() -> Iterator[Example]:
        for line, record in _objects(path, doing):
            text, label = (_as_text(record.get(key), f"{path}, line {line}: {key!r}") for key in keys)
            yield Example(text, label, f"line {line}")

    return f"texts from {keys[0]!r} and labels from {keys[1]!r}", examples()


def _objects(path: str, doing: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path, doing), start=1):
        if line.strip():
            try:
                record = json.loads(line, parse_constant=lambda _: None)
            except ValueError:
                record = None
            if not isinstance(record, dict):
                raise ExperimentError(
                    f"{path}, line {number}: JSON Lines needs one whole object on each line; found {line[:40]!r}"
                )
            yield number, record


def _as_text(value: object, where: str) -> str:
    if isinstance(value, list | dict):
        raise ExperimentError(f"{where} holds a {type(value).__name__}: each example needs one text and one label")
    if isinstance(value, str) and re.search("[\\ud800-\\udfff]", value):
        raise ExperimentError(f"{where} holds half of a character's escape, as a text that was cut may: remove it")
    return "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)
