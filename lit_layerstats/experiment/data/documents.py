"""Reads the documents of a text or FASTA file, however it was saved."""

import codecs
import gzip
import re
import zlib
from pathlib import Path
from pydoc_data.topics import topics

from lit_layerstats.experiment.errors import ExperimentError

# The mark of UTF-32 begins with that of UTF-16, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SEPARATORS = {"lines": r"\n", "paragraphs": r"\n\n+"}
_RESIDUES = re.compile(r"[A-Za-z*.\- \t]*")


def read_documents(path: str | None, unit: str) -> list[str]:
    """Without repeats, so that no test document is also trained on. None gives Python's help topics."""
    if unit not in _SEPARATORS:
        raise ExperimentError(f"dataset.documents must be {' or '.join(_SEPARATORS)}; got {unit!r}")
    text, unit = ("\n\n".join(topics.values()), "paragraphs") if path is None else (_read_text(path), unit)
    lines = [line.rstrip() for line in re.split(r"\r\n|\r|\n", text.replace("\ufeff", ""))]
    if path is not None and _is_fasta(path, lines):
        documents = _records(path, lines)
    else:
        documents = [document.strip() for document in re.split(_SEPARATORS[unit], "\n".join(lines))]
    if len(documents := list(dict.fromkeys(filter(None, documents)))) < 2:
        raise ExperimentError(
            f"{path} holds {len(documents)} different documents; training and testing need two or more"
        )
    return documents


def _read_text(path: str) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ExperimentError(f"{path} is a damaged or cut-off gzip file ({error}): fetch it again") from None
    except OSError as error:
        raise ExperimentError(
            f"{path} can't be read: {error.strerror}. Give the path of a text or FASTA file"
        ) from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data.rstrip(b"\0"):
        raise ExperimentError(f"{path} holds NUL bytes, so it is binary or unmarked UTF-16: save it as UTF-8 text")
    try:
        return data.decode(encoding).rstrip("\0\x1a")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ExperimentError(f"{path} is not valid {encoding.upper()} at line {line}: save it as UTF-8") from None


def _is_fasta(path: str, lines: list[str]) -> bool:
    """Prose may open with a quotation's `>` too, but its other lines don't look like sequences."""
    if re.search(r"\.(fasta|fa|faa|fna|fas)(\.gz)?$", path, re.IGNORECASE):
        return True
    content = [line.strip() for line in lines if line and not line.startswith(";")]
    body = [line for line in content if not line.startswith(">")]
    return bool(body) and content[0].startswith(">") and 2 * sum(map(_is_sequence, body)) >= len(body)


def _is_sequence(line: str) -> bool:
    is_one_word = " " not in line and (line.islower() or len(line) >= 20)
    return bool(_RESIDUES.fullmatch(line)) and (line.isupper() or is_one_word or bool(re.match(r"(\w{10} ){2}", line)))


def _records(path: str, lines: list[str]) -> list[str]:
    records: list[list[str]] = []
    for number, line in enumerate((line.strip() for line in lines), start=1):
        if line.startswith(">"):
            records.append([])
        elif line and not line.startswith(";"):
            if not records or not _RESIDUES.fullmatch(line):
                expected = "letters" if records else "a header that starts with '>'"
                raise ExperimentError(f"{path}, line {number}: FASTA needs {expected} here; found {line[:40]!r}")
            records[-1].append(re.sub(r"[\s*]", "", line).upper())
    return ["".join(record) for record in records]
