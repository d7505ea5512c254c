"""Numbers that a source gathers on the device, pass by pass."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lit_layerstats.sources.channel import Merge
from lit_layerstats.sources.passes import Pass
from lit_layerstats.summary.deferred import MaybeDeferred, apply, concatenate, defer_move


class Tally:
    """Owns one step's sums or maxima for each of a few places, such as layers.

    Those of passes without gradients are kept apart, and count only for a place that has no other.
    """

    def __init__(self, merge: Merge, sizes: Sequence[int], device: torch.device) -> None:
        self._is_sum, self._sizes, self._device = merge is Merge.SUM, sizes, device
        self._blank = 0.0 if self._is_sum else -math.inf
        self._parts: dict[tuple[int, Pass], MaybeDeferred] = {}

    def wants(self, place: int, kind: Pass) -> bool:
        is_fallback = kind is Pass.WITHOUT_GRADIENTS and (place, Pass.TRAINING) not in self._parts
        return kind is Pass.TRAINING or is_fallback

    def add(self, place: int, kind: Pass, values: Tensor, start: int = 0) -> None:
        """`values` go to the place's numbers from `start` on."""
        part = apply(partial(self._padded, place, start), defer_move(values.flatten(), self._device))
        if (earlier := self._parts.get((place, kind))) is not None:
            part = apply(torch.add if self._is_sum else torch.maximum, earlier, part)
        self._parts[place, kind] = part

    def _padded(self, place: int, start: int, values: Tensor) -> Tensor:
        after = self._sizes[place] - start - len(values)
        values = values.double()
        return torch.nn.functional.pad(values, (start, after), value=self._blank) if start or after else values

    def result(self) -> MaybeDeferred | None:
        """All places' numbers in a row; None if nothing was added."""
        if not self._parts:
            return None
        blank = torch.full((max(self._sizes),), self._blank, dtype=torch.float64, device=self._device)
        fallbacks = (self._parts.get((place, Pass.WITHOUT_GRADIENTS), blank[:n]) for place, n in enumerate(self._sizes))
        return concatenate([self._parts.get((place, Pass.TRAINING), other) for place, other in enumerate(fallbacks)])
