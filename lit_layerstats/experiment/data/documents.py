"""The documents of a text or FASTA file."""

from collections.abc import Iterator
from itertools import groupby

from lit_layerstats.experiment.data.fasta import is_fasta, records
from lit_layerstats.experiment.data.files import read_lines

UNITS = ("lines", "paragraphs")


def read_documents(path: str, unit: str, doing: str | None = None) -> Iterator[str]:
    """In order, with their repeats. A FASTA file's are its sequences."""
    lines = read_lines(path, doing)
    if is_fasta(path):
        documents = (sequence for _, sequence in records(path, lines))
    elif unit == "lines":
        documents = (line.strip() for line in lines)
    else:
        documents = ("\n".join(run).strip() for _, run in groupby(map(str.rstrip, lines), bool))
    return filter(None, documents)
