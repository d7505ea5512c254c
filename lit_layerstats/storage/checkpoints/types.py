"""Saved tensors that are read when they are asked for."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch import Tensor


class CheckpointError(ValueError):
    """The path gives no weights; the message says why."""


@dataclass(frozen=True)
class Saved:
    shape: tuple[int, ...]
    is_floating: bool
    place: Hashable
    """The same for tensors that are tied."""
    read: Callable[[], Tensor]


Checkpoint = dict[str, Saved]
