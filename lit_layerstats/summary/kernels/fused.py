"""What a fused back end's module offers. None of it waits for a device.

A `scale` is None or a float64 scalar on the table's device. It bears on zeros and buckets only: the caller scales the
rest. Callers keep the memory behind every address alive until the call returns.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from lit_layerstats.summary.kernels.addresses import Jobs


class KernelFault(RuntimeError):
    """A kernel has failed its check. The call that needed it has done nothing, and other kernels may be sound."""


class KernelUnchecked(RuntimeError):
    """A kernel can't be checked at this moment, so the call that needed it has done nothing."""


def in_one_line(error: BaseException) -> str:
    """A compiler's error may hold pages of source and assembly."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}"


class Scan(Protocol):
    """Summarizes the tensors of one address table, as often as it is called, with no more work for the host."""

    def __call__(self, scale: Tensor | None, histograms: bool) -> Tensor:
        """A new table. A row that no job names is empty, and no two jobs name the same row."""


class Gather(Protocol):
    """Copies `SIZE` elements of each job, from every `RUN`th place at `VALUES` to consecutive places at `MINUS`."""

    def __call__(self, subtract: bool) -> None:
        """With `subtract`, it takes them away from what is there, and rounds as torch's `sub_` does."""


class Collector(Protocol):
    """Pools tensors that arrive one at a time and may be changed at once, such as the outputs of layers."""

    staging_bytes: int
    """How much to copy for each `add`, of a tensor that can't be read in place."""

    def add(self, row: int, values: Tensor, mask: Tensor | None) -> None:
        """`values` and `mask` are as a back end gets them in an `Item`. A row may get any number of tensors."""

    def table(self) -> Tensor:
        """It is called once, after the last `add`."""


class Backend(Protocol):
    Scan: Callable[[Jobs, int, torch.device], Scan]
    """Takes at least one job, the number of rows, and the device."""
    Gather: Callable[[Jobs, torch.device], Gather]
    Collector: Callable[[int, torch.device, Tensor | None, bool], Collector]
    """Takes the number of rows, the device, the scale, and whether to count buckets."""
