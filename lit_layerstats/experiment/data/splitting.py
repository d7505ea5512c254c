"""Splits labelled examples of any kind into what a phase trains on and what it is tested on.

Every choice here is seeded, and is the same on every machine and library version.
"""

import hashlib
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lit_layerstats._wording import counted
from lit_layerstats.experiment.messages import MOST_NAMED, ExperimentError, some_of

Indices = NDArray[np.int64]


def sample_k_shot(labels: Iterable[Any], k: int, seed: int) -> list[int]:
    """Choose `k` examples of each class for few-shot training, the same ones on every machine.

    The examples for a smaller `k` are among those for a larger one. Of each class, they are the `k` with the least
    SHA-256 of the text "{seed}/{index}".

    Args:
        labels: The class of each example.
        k: How many examples to take of each class.
        seed: Another seed gives other examples.

    Returns:
        The indices of the examples, in ascending order.

    Example:
        >>> from lit_layerstats.experiment import sample_k_shot
        >>> labels = ["cat", "cat", "cat", "dog", "dog"]
        >>> [labels[index] for index in sample_k_shot(labels, 1, seed=0)]
        ['cat', 'dog']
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


def drawn(items: Iterable[Any], count: int, seed: object) -> list[Any]:
    """The first `count` of `shuffled(items, seed)`, without holding the others."""
    return heapq.nsmallest(count, items, key=lambda item: stable_number(seed, item))


def shuffled(items: Iterable[Any], seed: object) -> list[Any]:
    return sorted(items, key=lambda item: stable_number(seed, item))


def stable_number(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode(errors="replace")).digest(), "big")


@dataclass(frozen=True)
class Screening:
    """What `screen` found of examples with equal contents."""

    kept: Indices
    """The first of each content, unless that stands in two classes."""
    repeats: int
    """How many examples repeat an earlier one of their class."""
    clashes: list[tuple[int, int]]
    """For each content that stands in two classes, an example from either."""

    def notes(self, describe: Callable[[int], str]) -> list[str]:
        notes = [f"dropped {counted(self.repeats, 'repeat')} of earlier examples"] if self.repeats else []
        if self.clashes:
            pairs = some_of([f"{describe(one)} and {describe(other)}" for one, other in self.named], len(self.clashes))
            notes.append(f"dropped {counted(len(self.clashes), 'example')} found in two classes: {pairs}")
        return notes

    @property
    def named(self) -> list[tuple[int, int]]:
        return self.clashes[:MOST_NAMED]


def screen(digests: bytes | bytearray, classes: Indices) -> Screening:
    """Finds repeated examples. `digests` has the same number of bytes for the content of each example."""
    contents = np.frombuffer(digests, f"V{len(digests) // len(classes)}")
    _, firsts, groups = np.unique(contents, return_index=True, return_inverse=True)
    in_another_class = np.flatnonzero(classes != classes[firsts[groups]])
    contested, earliest = np.unique(groups[in_another_class], return_index=True)
    is_first = firsts[groups] == np.arange(len(classes))
    has_one_class = ~np.isin(groups, contested)
    return Screening(
        kept=np.flatnonzero(is_first & has_one_class),
        repeats=int((~is_first & has_one_class).sum()),
        clashes=sorted(zip(firsts[contested].tolist(), in_another_class[earliest].tolist(), strict=True)),
    )


def members_of(classes: Indices, kept: Indices, names: Sequence[Hashable]) -> dict[Hashable, Indices]:
    """The kept examples of each class, ascending. `classes` has each example's place in `names`."""
    ends = np.bincount(classes[kept], minlength=len(names)).cumsum()
    return dict(zip(names, np.split(kept[classes[kept].argsort(kind="stable")], ends[:-1]), strict=True))


def split(
    members: Mapping[Hashable, Indices],
    novel: Mapping[str, Any] | None,
    notes: list[str],
    most_tested: int | None = None,
    *,
    is_tuning: bool = False,
) -> tuple[Indices, Indices, Indices]:
    """The training, the validation and the test examples, ascending. `novel` has `k_shot` and `shuffle_seed`.

    The `notes` on what was dropped go into an error, since they may be why a class is short.

    Of each class, every fifth example of the base phase is for testing, and every second one of the novel phase. So a
    class's test examples are the same for every k and seed, and are never shots. Only tuning has validation examples:
    another fifth of the base phase, and what the novel phase's shots leave over.
    """
    period = 2 if novel else 5
    reasons = "".join(f" ({note})" for note in notes)
    if len(members) < 2 or max(map(len, members.values())) < 2:
        raise ExperimentError(
            f"this phase has {len(members)} classes and {sum(map(len, members.values()))} different examples; it needs "
            f"two classes or more, and two examples or more of one. Check the labels and dataset.held_out{reasons}"
        )
    spare = [np.delete(examples, slice(1, None, period)) for examples in members.values()]
    train = np.sort(np.concatenate(spare))
    if novel:
        _check_are_enough(members, novel["k_shot"], reasons)
        classes = np.repeat(np.arange(len(spare)), list(map(len, spare)))
        classes = classes[np.concatenate(spare).argsort()]  # In the order of `train`.
        train = train[sample_k_shot(classes.tolist(), novel["k_shot"], novel["shuffle_seed"])]
    test = _spread([examples[1::period] for examples in members.values()], most_tested)
    if not is_tuning:
        return train, train[:0], test
    if novel:
        return train, _spread([np.setdiff1d(examples, train) for examples in spare], most_tested), test
    validation = _spread([examples[3::period] for examples in members.values()], most_tested)
    return np.setdiff1d(train, validation), validation, test


def untested(members: Mapping[Hashable, Indices]) -> list[str]:
    lone = [repr(name) for name, examples in members.items() if len(examples) < 2]
    return [f"these classes have too few examples to be tested: {some_of(lone)}"] if lone else []


def held_out_of(groups: Sequence[str], held_out: object) -> list[str]:
    """Those of `groups` that `held_out` names, or the last ones if it is a fraction."""
    if isinstance(held_out, int | float) and 0 <= held_out < 1:
        count = max(round(held_out * len(groups)), 1) if held_out else 0
        return list(groups[len(groups) - count :])
    if isinstance(held_out, list | tuple) and set(map(str, held_out)) <= set(groups):
        return list(map(str, held_out))
    raise ExperimentError(
        f"dataset.held_out must be a fraction under 1, or a list from {groups[:20]}; got {held_out!r}"
    )


def check_n_way(n_way: object, available: int) -> None:
    if n_way is not None and (type(n_way) is not int or not 2 <= n_way <= available):
        raise ExperimentError(
            f"there are {available} novel classes, and dataset.novel_settings.n_way={n_way}: set it to a number from "
            "2 to that, or to null, or hold out more with dataset.held_out"
        )


def _spread(classes: list[Indices], most: int | None) -> Indices:
    """At most this many of each class, evenly apart."""
    if most is not None:
        classes = [
            examples[np.linspace(0, len(examples) - 1, min(len(examples), most)).astype(int)] for examples in classes
        ]
    return np.sort(np.concatenate(classes))


def _check_are_enough(members: Mapping[Hashable, Indices], k: int, reasons: str) -> None:
    if short := [f"{name!r} has {len(examples)}" for name, examples in members.items() if len(examples) < 2 * k - 1]:
        raise ExperimentError(
            f"k_shot={k} needs {2 * k - 1} different examples of each class, since every second one is kept for "
            f"testing, and {some_of(short)}: lower k_shot, or leave out such classes{reasons}"
        )


def _class_of(index: int, label: Any) -> Hashable:
    """Tensors hash by identity and NaN equals nothing, so each would be a class of its own."""
    count = math.prod(getattr(label, "shape", ()))
    if count != 1:
        raise ValueError(f"example {index} has {count} labels: pass one label for each example, such as one column")
    value: Any = label.item() if hasattr(label, "item") else label
    if value is not None and pd.isna(value):
        raise ValueError(f"example {index} has no label, but {value}: drop such examples, or give them a class")
    return cast(Hashable, value)
