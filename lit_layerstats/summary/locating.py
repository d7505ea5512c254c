"""Finds where the tensors of a list lie in memory, and sees cheaply that they still do.

Each test is one `map` of a built-in method over the list, which takes a twentieth of the time of a loop in Python.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import attrgetter, not_
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from lit_layerstats.summary import inputs
from lit_layerstats.summary.kernels.addresses import ITEM_SIZES, Field, Jobs, address_table
from lit_layerstats.summary.kernels.work import Item

Tensors = Sequence[Tensor | None]
_DTYPE, _DEVICE = attrgetter("dtype"), attrgetter("device")
# Several optimizers take turns with lists of their own.
_LISTS_KEPT = 4
# So many tensors' attributes stay in a CPU's cache from one `map` to the next.
_TENSORS_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class Located:
    """A list of tensors as a fused kernel sees it. It keeps none of them alive."""

    device: torch.device
    jobs: Jobs
    """For the tensors on `device` that fill a stretch of memory. `ROW` is the position in the list."""
    strides: dict[int, tuple[int, ...]]
    """By position, for the jobs' tensors that aren't contiguous."""
    others: list[int]
    """The positions of the rest, but for None."""
    types: list[type]
    is_job: list[bool]
    """These two have an entry for each position."""
    form: Any
    addresses: list[int]
    """These two describe the jobs' tensors. `jobs` holds for as long as they and `types` stay the same."""


class Locator:
    """Owns what it has found out about the last few lists that it was given."""

    def __init__(self) -> None:
        self._known: deque[Located] = deque(maxlen=_LISTS_KEPT)

    def __call__(self, tensors: Tensors) -> Located:
        """The same object as before, if nothing has changed."""
        types = list(map(type, tensors))
        for index, known in enumerate(self._known):
            if known.types == types and (found := _again(known, list(compress(tensors, known.is_job)))) is not None:
                self._known[index] = found
                return found
        self._known.appendleft(_locate(tensors, types))
        return self._known[0]


def _locate(tensors: Tensors, types: list[type]) -> Located:
    ordered = {row: _in_memory_order(tensor) for row, tensor in enumerate(tensors) if tensor is not None}
    ready = {row: tensor for row, tensor in ordered.items() if inputs.is_addressable(tensor) and tensor.numel()}
    device = max(ready.values(), key=Tensor.numel).device if ready else torch.device("cpu")
    ready = {row: tensor for row, tensor in ready.items() if tensor.device == device}
    jobs = address_table(list(map(Item, ready.values())))
    jobs[:, Field.ROW] = list(ready)
    is_job = [row in ready for row in range(len(tensors))]
    chosen: list[Any] = list(compress(tensors, is_job))
    strides = {row: tensor.stride() for row, tensor in zip(ready, chosen, strict=True) if not tensor.is_contiguous()}
    others = [row for row in ordered if row not in ready]
    addresses, form = _addresses_and_form(chosen)
    return Located(device, jobs, strides, others, types, is_job, form, addresses)


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_nested else inputs.in_memory_order(Item(tensor)).values


def _read(tensors: list[Any], *getters: Callable[[Any], Any]) -> list[list[Any]]:
    """For each getter, what it gives for each tensor."""
    columns: list[list[Any]] = [[] for _ in getters]
    for start in range(0, len(tensors), _TENSORS_AT_ONCE):
        some = tensors[start : start + _TENSORS_AT_ONCE]
        for column, getter in zip(columns, getters, strict=True):
            column.extend(map(getter, some))
    return columns


def _addresses_and_form(tensors: list[Any]) -> tuple[list[int], tuple[object, ...]]:
    addresses, dtypes, sizes, is_contiguous = _read(
        tensors, Tensor.data_ptr, _DTYPE, Tensor.numel, Tensor.is_contiguous
    )
    others = () if all(is_contiguous) else compress(tensors, map(not_, is_contiguous))
    permuted = [(tensor.shape, tensor.stride()) for tensor in others]
    return addresses, (dtypes, sizes, is_contiguous, permuted)


def _again(known: Located, tensors: list[Any]) -> Located | None:
    """`known` with the present addresses of its `tensors`; None if anything else about them has changed."""
    try:
        addresses, form = _addresses_and_form(tensors)
    except RuntimeError:  # One of them has no address any more, such as a gradient that is now sparse.
        return None
    if form != known.form:
        return None
    if addresses == known.addresses:
        return known
    getters = _DEVICE, Tensor.is_neg, Tensor.untyped_storage, Tensor.storage_offset
    devices, is_negated, storages, offsets = _read(tensors, *getters)
    if set(devices) != {known.device} or any(is_negated):
        return None
    # Sharded training frees the memory under a tensor, and leaves its shape as it was.
    jobs, held = known.jobs.copy(), list(map(UntypedStorage.nbytes, storages))
    ends = np.array(offsets) + jobs[:, Field.SIZE]
    if 0 in addresses or (ends * ITEM_SIZES[jobs[:, Field.DTYPE]] > held).any():
        return None
    jobs[:, Field.VALUES] = addresses
    return replace(known, jobs=jobs, addresses=addresses)
