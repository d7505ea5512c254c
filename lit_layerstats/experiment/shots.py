"""Seeded choices that are the same on every machine and library version."""

import hashlib
import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any, cast

import numpy as np
import pandas as pd


def sample_k_shot(labels: Iterable[Any], k: int, seed: int) -> list[int]:
    """The ascending indices of `k` distinct examples of each class. A smaller k's are among a larger k's.

    Of each class they are the `k` with the least SHA-256 of the text "{seed}/{index}".

    >>> sample_k_shot(["cat", "dog", "cat", "dog"], 2, seed=0)
    [0, 1, 2, 3]
    """
    for name, value in (("k", k), ("seed", seed)):
        if isinstance(value, bool) or not isinstance(value, Integral) or (name == "k" and value < 0):
            raise ValueError(f"{name} must be a whole number; got {value!r}")
    members: dict[Hashable, list[int]] = defaultdict(list)
    # A DataFrame would give the names of its columns.
    for index, label in enumerate(np.asarray(labels) if hasattr(labels, "columns") else labels):
        members[_class_of(index, label)].append(index)
    for label, indices in members.items():
        if len(indices) < k:
            raise ValueError(f"class {label!r} has {len(indices)} examples to take shots from, fewer than k={k}")
    return sorted(index for indices in members.values() for index in drawn(indices, int(k), int(seed)))


def _class_of(index: int, label: Any) -> Hashable:
    """Tensors hash by identity and NaN equals nothing, so each would be a class of its own."""
    if (count := math.prod(getattr(label, "shape", ()))) != 1:
        raise ValueError(f"example {index} has {count} labels: pass one label for each example, such as one column")
    value: Any = label.item() if hasattr(label, "item") else label
    if value is not None and pd.isna(value):
        raise ValueError(f"example {index} has no label, but {value}: drop such examples, or give them a class")
    return cast(Hashable, value)


def drawn(items: Iterable[Any], count: int, seed: object) -> list[Any]:
    """The first `count` of `shuffled(items, seed)`, without holding the others."""
    return heapq.nsmallest(count, items, key=lambda item: stable_number(seed, item))


def shuffled(items: Iterable[Any], seed: object) -> list[Any]:
    return sorted(items, key=lambda item: stable_number(seed, item))


def stable_number(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode(errors="replace")).digest(), "big")
