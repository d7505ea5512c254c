"""Seeded choices that are the same on every machine and library version."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any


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
    for index, label in enumerate(labels):
        # Tensors hash by identity, so each would be a class of its own.
        members[label.item() if hasattr(label, "item") else label].append(index)
    for label, indices in members.items():
        if len(indices) < k:
            raise ValueError(f"class {label!r} has {len(indices)} examples to take shots from, fewer than k={k}")
    return sorted(index for indices in members.values() for index in shuffled(indices, int(seed))[:k])


def shuffled(items: Iterable[Any], seed: object) -> list[Any]:
    return sorted(items, key=lambda item: stable_number(seed, item))


def stable_number(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode(errors="replace")).digest(), "big")
