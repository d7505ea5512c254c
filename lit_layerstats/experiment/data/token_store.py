"""Tokenized texts on the disk: `tokens` has their ids end to end, and `bounds` where each starts and the last ends."""

import hashlib
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_layerstats.experiment.data.cache import Facts
from lit_layerstats.experiment.data.tokenizers import Tokens


def write_tokens(folder: Path, batches: Iterable[Tokens], vocab_size: int) -> Facts:
    """The top bit of a token says that a text starts with it."""
    kind = np.dtype("<u2" if vocab_size <= 1 << 15 else "<u4")
    texts, total, digest = 0, 0, hashlib.sha256()
    with (folder / "tokens").open("wb") as tokens, (folder / "bounds").open("wb") as bounds:
        bounds.write(bytes(8))
        for ids, lengths in batches:
            ends, marked = lengths.cumsum(), ids.astype(kind)
            marked[(ends - lengths)[lengths > 0]] |= _top_bit(kind)
            tokens.write(marked.data)
            digest.update(marked.data)
            bounds.write((total + ends).astype("<i8").data)
            texts, total = texts + len(lengths), total + len(ids)
    return {"dtype": kind.str, "texts": texts, "digest": digest.hexdigest()[:16]}


class TokenStore:
    """Holds both files open for as long as it lives, so that it goes on if another job renews the cache."""

    def __init__(self, folder: Path, facts: Facts) -> None:
        self.folder, self.facts = folder, facts
        self._tokens, self._bounds = (folder / "tokens").open("rb"), (folder / "bounds").open("rb")
        for file in (self._tokens, self._bounds):
            weakref.finalize(self, file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.facts)

    def __len__(self) -> int:
        return int(self.facts["texts"])

    # The files are mapped anew for each read, since every page of a lasting map would count as the process's memory.
    def bounds(self, texts: Any) -> NDArray[np.int64]:
        """Where the texts with these indices start."""
        return np.array(np.memmap(self._bounds, "<i8", "r")[texts])

    def read(self, spans: Iterable[tuple[int, int]]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The ids from each span's start to its end, and whether a text starts with each."""
        tokens = np.memmap(self._tokens, self.facts["dtype"], "r")
        marked = np.concatenate([tokens[start:end] for start, end in spans])
        top = _top_bit(marked.dtype)
        return (marked & ~top).astype(np.int64), marked >= top


def _top_bit(kind: np.dtype[Any]) -> Any:
    return kind.type(1 << (8 * kind.itemsize - 1))
