"""Sums and bucket counts of the rows of a matrix, in plain torch ops, with no host sync.

A kernel takes `read`, which gives the matrix, and `scratch`, of the same shape. It needs no other memory of that size.
So `read` may fill `scratch` itself, and is called again whenever the values have been overwritten. Elements that aren't
finite are left out.
"""

import math
from collections.abc import Callable
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.summary.buckets import LARGEST_BITS, LEVELS, STEPS, ZERO_BUCKET

Read = Callable[[], Tensor]
_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}
_EXPONENT_BITS = {torch.float32: 0xFF << 23, torch.float64: 0x7FF << 52}


class Sum(IntEnum):
    """What is kept of a row. `ABS` and `PIVOT` are in units of `UNIT`, and `Sk` sums `(PIVOT - x / UNIT) ** k`."""

    LOW = 0
    HIGH = 1
    UNIT = 2
    DROPPED = 3  # Flags of a mask that are off. The caller counts them.
    ZEROS = 4
    COUNT = 5
    S1 = 6
    S2 = 7
    S3 = 8
    S4 = 9
    ABS = 10
    PIVOT = 11


def _finite_or(x: Tensor, other: float, out: Tensor) -> Tensor:
    return torch.nan_to_num(x, other, other, other, out=out)


def row_sums(read: Read, scratch: Tensor, limit: float | Tensor, out: Tensor) -> None:
    """Fill `out`, which is `[len(Sum), rows]`. Magnitudes under `limit` count as zeros."""
    low, high, unit, _, zeros, count, s1, s2, s3, s4, abs_sum, pivot = out
    torch.amin(_finite_or(read(), math.inf, scratch), 1, out=low)
    torch.amax(_finite_or(scratch, -math.inf, scratch), 1, out=high)
    torch.sum(scratch.abs_().lt_(limit), 1, out=zeros)

    # The largest magnitude's exponent alone: dividing by it is exact, and keeps fourth powers in range.
    info = torch.finfo(out.dtype)
    torch.linalg.vector_norm(out[: Sum.UNIT], math.inf, 0, out=unit).clamp_(info.tiny, info.max / 4)
    unit.view(_INTEGERS[out.dtype]).bitwise_and_(_EXPONENT_BITS[out.dtype])

    _finite_or(torch.div(read(), unit[:, None], out=scratch), math.nan, scratch)
    torch.nansum(scratch, 1, out=pivot)
    torch.nansum(scratch.abs_(), 1, out=abs_sum)
    torch.sum(scratch.lt_(math.inf), 1, out=count)
    pivot.div_(count)

    def deviations() -> Tensor:
        torch.addcdiv(pivot[:, None].expand_as(scratch), read(), unit[:, None], value=-1, out=scratch)
        return _finite_or(scratch, 0.0, scratch)

    torch.sum(deviations(), 1, out=s1)
    torch.sum(scratch.mul_(scratch), 1, out=s2)
    torch.sum(scratch.mul_(scratch), 1, out=s4)
    torch.sum(deviations().pow_(3), 1, out=s3)


def to_summaries(sums: Tensor, sizes: Tensor, runs: Tensor, owners: Tensor, offsets: Tensor) -> Tensor:
    """A table with a row for each owner. It uses up `sums`, which are in float64 and sorted by `owners`.

    `offsets` says where each owner's start. `sizes` counts elements before masking, and `runs` those to a flag.
    """

    def by_owner(values: Tensor, how: str = "sum", initial: float = 0.0) -> Tensor:
        return torch.segment_reduce(values, how, offsets=offsets, unsafe=True, initial=initial)

    low, high, unit, dropped, _, count, s1, *_, pivot = sums
    pivot.nan_to_num_(0.0)  # That of a row with nothing finite.
    sums[Sum.ABS :].mul_(unit)
    # One factor at a time, since a power of the unit could overflow. The sign makes them sums of powers of x - pivot.
    unit.neg_()
    for first in range(Sum.S1, Sum.ABS):
        sums[first : Sum.ABS].mul_(unit)
    torch.addcmul(sizes, dropped, runs, value=-1, out=dropped)

    total = by_owner(count).index_select(0, owners)
    least, most = by_owner(low, "min", math.inf), by_owner(high, "max", -math.inf)
    # The clamp undoes rounding where all values are equal. No values have a mean of 0.
    mean = by_owner(torch.addcmul(s1 / total, count / total, pivot)).clamp_(least, most).nan_to_num_(0.0, 0.0, 0.0)
    # Pascal's rule moves the sums of powers from each row's pivot to its owner's mean.
    shift = pivot - mean.index_select(0, owners)
    for first in range(Sum.S1, Sum.ABS):
        sums[first : Sum.ABS].add_(sums[first - 1 : Sum.S4] * shift)

    pooled = by_owner(sums[Sum.DROPPED : Sum.PIVOT].T.contiguous())
    size, zeros, finite, _, m2, m3, m4, abs_sum = pooled.T
    moments = pooled[:, 4:7]
    moments.masked_fill_((least >= most)[:, None], 0.0)
    # Rounding may take an even moment below 0, and an overflow of float64 values leaves it without a sign.
    moments[:, ::2].nan_to_num_(math.inf, math.inf, math.inf).clamp_(min=0)
    return torch.stack([size, size - finite, zeros, mean, m2, m3, m4, least, most, abs_sum], 1)


def _slot_tops(dtype: type[np.floating]) -> np.ndarray:
    """The bits of each slot's last value, as ascending integers.

    The slots are the levels of negative values, one for the negative values that aren't finite, and then the same for
    positive ones. Integers compare exactly on a device that takes subnormal numbers for zeros.
    """
    bits = np.append((np.arange(255)[:, None] << 23) + np.array([0, *STEPS]), LARGEST_BITS)
    tops = bits.astype(np.int32).view(np.float32).astype(dtype)
    tops[-1] = np.finfo(dtype).max
    positive = tops.view(f"i{tops.itemsize}")
    return np.concatenate([(-tops).view(positive.dtype), np.array([-1], positive.dtype), positive])


_SLOT_TOPS = {torch.float32: _slot_tops(np.float32), torch.float64: _slot_tops(np.float64)}
SLOTS = 2 * (LEVELS + 2)


class SlotCounter:
    """Owns the constants on the device that counting takes, for matrices of up to `rows` rows."""

    def __init__(self, rows: int, dtype: torch.dtype, device: torch.device, scale: Tensor | None) -> None:
        # The source of this copy is never freed or changed, so the host needn't wait.
        self._tops = torch.from_numpy(_SLOT_TOPS[dtype]).to(device, non_blocking=True)
        self._starts = torch.arange(0, rows * SLOTS, SLOTS, dtype=self._tops.dtype, device=device)[:, None]
        self._one = torch.ones((), dtype=torch.int32, device=device)
        self._scale = None if scale is None else scale.to(dtype)

    def __call__(self, read: Read, scratch: Tensor) -> Tensor:
        """The `[rows, SLOTS]` counts of the values times the scale. Rows count apart, so that few additions collide."""
        x = read()
        if self._scale is not None:  # A product that overflows belongs in the last bucket.
            largest = torch.finfo(x.dtype).max
            x = _finite_or(x, math.nan, scratch).mul_(self._scale).clamp_(-largest, largest)
        slots = scratch.view(self._tops.dtype)
        torch.bucketize(x.view(slots.dtype), self._tops, out_int32=slots.itemsize == 4, out=slots)
        indices = slots.add_(self._starts[: len(slots)]).view(-1)
        # `bincount` would wait for the device, and `scatter_add_` takes indices of twice the size.
        counts = self._one.new_zeros(len(slots) * SLOTS).index_add_(0, indices, self._one.expand(len(indices)))
        return counts.view(-1, SLOTS)


def add_to_buckets(buckets: Tensor, owners: Tensor, slot_counts: Tensor) -> None:
    negative, positive = slot_counts.double().view(-1, 2, LEVELS + 2)[..., :-1].unbind(1)
    buckets[:, : ZERO_BUCKET + 1].index_add_(0, owners, negative.flip(1))
    buckets[:, ZERO_BUCKET:].index_add_(0, owners, positive)
