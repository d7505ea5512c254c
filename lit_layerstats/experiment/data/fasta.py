"""Tells FASTA from other text, and reads its records."""

import re
from collections.abc import Iterable, Iterator

from lit_layerstats.experiment.data.files import read_lines
from lit_layerstats.experiment.errors import ExperimentError

_RESIDUES = re.compile(r"[A-Za-z*.\- \t]*")
_NO_RESIDUES = str.maketrans("", "", "* \t")


def is_fasta(path: str) -> bool:
    """Prose may open with a quotation's `>` too, but its other lines don't look like sequences."""
    if re.search(r"\.(fasta|fa|faa|fna|fas)(\.gz)?$", path, re.IGNORECASE):
        return True
    content = (line.strip() for line in read_lines(path) if line.strip() and not line.startswith(";"))
    if not next(content, "").startswith(">"):
        return False
    others = sequences = 0
    for line in content:
        if not line.startswith(">"):
            others, sequences = others + 1, sequences + _is_sequence(line)
    return 0 < others <= 2 * sequences


def _is_sequence(line: str) -> bool:
    is_one_word = " " not in line and (line.islower() or len(line) >= 20)
    return bool(_RESIDUES.fullmatch(line)) and (line.isupper() or is_one_word or bool(re.match(r"(\w{10} ){2}", line)))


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
