"""Finds the repeats among more documents than memory holds."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

_ENTRY = np.dtype([("high", "u8"), ("low", "u8"), ("index", "i8")])
_BUCKETS, _AT_ONCE = 256, 1 << 19


def first_occurrences(documents: Iterable[str], scratch: Path) -> NDArray[np.bool_]:
    """For each document, whether no earlier one equals it.

    Their digests are dealt into files by value, so equal ones meet in one file, which is small enough to sort.
    """
    digests: Iterator[bytes] = (hashlib.blake2b(text.encode(), digest_size=16).digest() for text in documents)
    count = 0
    with TemporaryDirectory(dir=scratch) as folder:
        while block := b"".join(islice(digests, _AT_ONCE)):
            entries = np.empty(len(block) // 16, _ENTRY)
            entries["high"], entries["low"] = np.frombuffer(block, np.uint64).reshape(-1, 2).T
            entries["index"] = np.arange(count, count := count + len(entries))
            buckets = (entries["high"] % _BUCKETS).astype(np.uint8)
            parts = np.split(entries[buckets.argsort(kind="stable")], np.bincount(buckets).cumsum()[:-1])
            for number, part in enumerate(parts):
                if len(part):
                    with Path(folder, str(number)).open("ab") as file:
                        file.write(part.tobytes())
        is_first = np.ones(count, bool)
        for path in Path(folder).iterdir():
            entries = np.fromfile(path, _ENTRY)
            entries = entries[np.lexsort((entries["low"], entries["high"]))]  # Equal ones stay in order.
            is_repeat = (entries["high"][1:] == entries["high"][:-1]) & (entries["low"][1:] == entries["low"][:-1])
            is_first[entries["index"][1:][is_repeat]] = False
    return is_first
