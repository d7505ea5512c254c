"""The lines of a user's text file, a block at a time, so that a file of any size can be read."""

import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.progress import progress_bar

_BLOCK = 1 << 20


def read_lines(path: str, doing: str | None = None) -> Iterator[str]:
    """Each but the last ends in a line feed. With `doing`, a progress bar of that name is shown."""
    with _explained(path), Path(path).expanduser().open("rb") as raw:
        unzipped = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(b"\x1f\x8b") else raw
        text = io.TextIOWrapper(unzipped, json.detect_encoding(unzipped.peek(4)), "surrogateescape")
        size, count = Path(raw.name).stat().st_size, 0
        with text, progress_bar(f"{doing} {path}", size, "B", unit_scale=True, disable=doing is None) as bar:
            while lines := text.readlines(_BLOCK):
                lines[-1] = lines[-1].rstrip("\0\x1a")  # Some tools end a file with these.
                _check(path, "".join(lines), count)
                yield from (line.replace("\ufeff", "") for line in lines)
                count += len(lines)
                bar.update(raw.tell() - bar.n)


def digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with _explained(path), Path(path).expanduser().open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest()[:16]


def _check(path: str, block: str, lines_before: int) -> None:
    if "\0" in block:
        raise ExperimentError(f"{path} holds NUL bytes, so it is binary, such as a spreadsheet: save it as UTF-8 text")
    try:
        block.encode()
    except UnicodeEncodeError as error:
        line = lines_before + block.count("\n", 0, error.start) + 1
        raise ExperimentError(f"{path} is not valid UTF-8 at line {line}: save it as UTF-8") from None


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ExperimentError(f"{path} is a damaged or cut-off gzip file ({error}): fetch it again") from None
    except UnicodeDecodeError as error:
        raise ExperimentError(f"{path} is not valid {error.encoding.upper()}: save it as UTF-8") from None
    except OSError as error:
        raise ExperimentError(f"{path} can't be read: {error.strerror}. Check the path") from None
