"""The lines of a user's text file, a block at a time, so that a file of any size can be read."""

import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.progress import progress_bar

_BLOCK = 1 << 20
_AS_TEXT = "save it as UTF-8 text, and end a gzipped file's name in .gz"


def read_lines(path: str, doing: str | None = None) -> Iterator[str]:
    """Without the byte order marks and Ctrl-Z that Windows puts around files. `doing` names a progress bar."""
    try:
        binary = LocalFileSystem().open(path, "rb", compression="infer")
        file = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)))
        with file, progress_bar(f"{doing} {Path(path).name}", None, " lines", disable=doing is None) as bar:
            while lines := file.readlines(_BLOCK):
                if "\0" in "".join(lines):
                    raise ExperimentError(f"{path} holds NUL bytes, so it is binary, such as a spreadsheet: {_AS_TEXT}")
                yield from (line.replace("\ufeff", "").rstrip("\x1a") for line in lines)
                bar.update(len(lines))
    except UnicodeDecodeError as error:
        raise ExperimentError(f"{path} is not valid text at {error.object[error.start :][:30]!r}: {_AS_TEXT}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ExperimentError(f"{path} can't be read ({error}): check the path, and that the file is whole") from None
