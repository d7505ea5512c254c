"""The labelled examples of a FASTA file, whose labels are somewhere in its headers."""

import re
from array import array
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd

from lit_layerstats.experiment.data.columns import ROWS_LOOKED_AT, Example
from lit_layerstats.experiment.data.fasta import records
from lit_layerstats.experiment.data.files import read_lines
from lit_layerstats.experiment.errors import ExperimentError

_WORD = re.compile(r"[^\s|;,]+")
_KEY = re.compile(r"(?:^|[\s|;,\[]+)(\w+)=")
_MOST_WORDS = 12
_KEYS = ("label", "class", "family", "category")
# UniProt's and NCBI's headers begin with one of these, which sorts the records too.
_DATABASES = ("sp", "tr", "gi", "gb", "ref", "emb", "dbj", "pdb", "lcl")
_GAPS = str.maketrans("", "", "-.")


def read_families(path: str, column: str | int | None, doing: str | None) -> tuple[str, Iterator[Example]]:
    """Says which field it takes. An alignment's gaps are dropped, since they would give the family away."""
    fields: dict[str, str] = {}
    for header in islice(_headers(path), ROWS_LOOKED_AT):
        fields |= {name: value for name, value in fields_of(header).items() if name not in fields}
    if not fields:
        raise ExperimentError(f"{path} has no header with a word in it: write them as '>id family'")
    if column is not None:
        found = [name for name in fields if name.casefold() == str(column).casefold()]
    else:
        found = [name for name in fields if name.casefold() in _KEYS]
        found = found if len(found) == 1 else _repeating(path, [n for n in fields if fields[n] not in _DATABASES])
    if len(found) != 1:
        offered = ", ".join(f"{name} ({fields[name]!r})" for name in found or fields)
        raise ExperimentError(
            f"it isn't evident where the headers of {path} name the class: set dataset.label_column to one of {offered}"
            + ("" if found else ", or write them as '>id family'")
        )
    examples = (
        Example(sequence.translate(_GAPS), fields_of(header).get(found[0], ""), f"record {number}")
        for number, (header, sequence) in enumerate(records(path, read_lines(path, doing)), start=1)
    )
    return f"labels from field {found[0]} of the headers, such as {fields[found[0]]!r}", examples


def fields_of(header: str) -> dict[str, str]:
    """`key=value` pairs by key, and the words before them by number, where "2-" runs from the second to the last.

    >>> fields_of("P1|red cell OS=Homo sapiens")
    {'OS': 'Homo sapiens', '1': 'P1', '2': 'red', '3': 'cell', '1-': 'P1|red cell', '2-': 'red cell', '3-': 'cell'}
    """
    plain, *pairs = _KEY.split(header)
    words = list(enumerate(_WORD.finditer(plain), start=1))[:_MOST_WORDS]
    fields = {key: value.strip(" \t|;,]\"'") for key, value in zip(pairs[::2], pairs[1::2], strict=True)}
    fields |= {str(number): word[0] for number, word in words}
    return fields | {f"{number}-": plain[word.start() :].strip(" \t|;,") for number, word in words}


def _headers(path: str) -> Iterator[str]:
    return (line.strip()[1:] for line in read_lines(path) if line.lstrip().startswith(">"))


def _repeating(path: str, names: list[str]) -> list[str]:
    """The fields that sort the records into classes, and of those that sort them alike the first.

    A field that over a tenth of the headers lack, such as the third word, counts only if no other does.
    """
    hashes = {name: array("q") for name in names}
    for fields in map(fields_of, _headers(path)):
        for name, own in hashes.items():
            own.append(hash(fields[name]) if name in fields else 0)
    whole, partial = dict[bytes, str](), dict[bytes, str]()
    for name in sorted(names, key=lambda name: (name.isdigit(), name)):
        values = np.frombuffer(hashes[name], np.int64)
        if 2 <= len(np.unique(known := values[values != 0])) <= len(known) / 2:
            (whole if len(known) >= 0.9 * len(values) else partial).setdefault(pd.factorize(values)[0].tobytes(), name)
    return list((whole or partial).values())
