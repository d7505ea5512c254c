"""Tells FASTA from other text, and reads its records."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from lit_layerstats.experiment.data.files import read_lines
from lit_layerstats.experiment.errors import ExperimentError

_RESIDUES = re.compile(r"[A-Za-z*.\- \t]*")
# Prose may open with a quotation's `>` too. A sequence is in capitals, or one word, or in blocks of ten.
_SEQUENCE = re.compile(r"[A-Z*.\- \t]+|[a-z*.-]+|[A-Za-z*.-]{20,}|(\w{10} ){2}.*")
_NO_RESIDUES = str.maketrans("", "", "* \t")


def is_fasta(path: str) -> bool:
    """By its name, or if it starts with a header and most of its other lines look like sequences."""
    if re.search(r"\.(fasta|fa|faa|fna|fas)(\.gz)?$", path, re.IGNORECASE):
        return True
    lines = [line.strip() for line in islice(read_lines(path), 1000) if line.strip() and line[0] != ";"]
    are_sequences = [bool(_SEQUENCE.fullmatch(line)) for line in lines if line[0] != ">"]
    return 0 < len(are_sequences) <= 2 * sum(are_sequences) and lines[0][0] == ">"


def records(path: str, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each record's header, and its sequence in upper case and without stops."""
    header, parts = None, list[str]()
    for number, line in enumerate(map(str.strip, lines), start=1):
        if line.startswith(">"):
            if header is not None:
                yield header, _joined(parts)
            header, parts = line[1:].strip(), []
        elif line and not line.startswith(";"):
            if header is None or not _RESIDUES.fullmatch(line):
                expected = "a header that starts with '>'" if header is None else "letters"
                raise ExperimentError(f"{path}, line {number}: FASTA needs {expected} here; found {line[:40]!r}")
            parts.append(line)
    if header is not None:
        yield header, _joined(parts)


def _joined(parts: list[str]) -> str:
    return "".join(parts).translate(_NO_RESIDUES).upper()
