"""Summaries and bucket counts of the rows of a matrix, in plain torch ops. NaN marks an element to leave out.

Reductions run along rows that are too short for torch to split, so the number of threads changes no bit.
"""

import math

import torch
from torch import Tensor

from lit_layerstats.summary.buckets import BUCKETS, LARGEST_BITS, STEPS, ZERO_BUCKET


def quick_sums(x: Tensor, limit: float | Tensor, scratch: Tensor) -> Tensor | None:
    """`careful_sums` in half the passes, for CPU rows that will merge into one; None if a value isn't finite.

    The rows share one scale. Where that loses a row's own spread, the spread between rows dwarfs it. `scratch` has
    room for two copies of `x`: the page faults of fresh memory would cost as much as the arithmetic.
    """
    sums = x.new_empty(11, len(x))
    count, zeros, low, high, unit, pivot, abs_sum, s1, s2, s3, s4 = sums.unbind()
    d, d2 = scratch[: 2 * x.numel()].view(2, *x.shape).unbind()
    torch.abs(x, out=d)
    torch.sum(d, 1, out=abs_sum)
    # Through numpy, so that a watch for reads that wait on a device doesn't count this one.
    largest = float(abs_sum.numpy().max())
    if not largest < math.inf:
        return None
    if (torch.amin(d, 1, out=zeros) < limit).numpy().any():
        torch.sum(d.lt_(limit), 1, out=zeros)
    else:
        zeros.zero_()
    torch.amin(x, 1, out=low)
    torch.amax(x, 1, out=high)
    torch.sum(x, 1, out=s1)
    # Values of ordinary size around zero, as most weights are, lose nothing without the shift and the scale.
    if 2**-10 < largest < 2**30 and (abs(s1.numpy()) <= abs_sum.numpy() / 2).all():
        factor, centred = 1.0, x
        pivot.zero_()
    else:
        factor = 2.0 ** min(12 - math.frexp(largest)[1], 126 if x.itemsize == 4 else 1000)
        torch.mul(s1, factor, out=pivot).div_(x.shape[1])
        centred = torch.add(-pivot[:, None], x, alpha=factor, out=d)
        torch.sum(centred, 1, out=s1)
    torch.mul(centred, centred, out=d2)
    torch.sum(d2, 1, out=s2)
    torch.linalg.vector_norm(d2, dim=1, out=s4).square_()
    torch.sum(d2.mul_(centred), 1, out=s3)
    count.fill_(x.shape[1])
    unit.fill_(1 / factor)
    abs_sum.mul_(factor)
    return sums


def careful_sums(x: Tensor, limit: float | Tensor) -> Tensor:
    """The sums that `to_summaries` reads, a column for each row of `x`: right for any values, and with no host sync."""
    finite = x.nan_to_num(math.nan, math.nan, math.nan)
    low = finite.nan_to_num(math.inf).amin(1, keepdim=True)
    high = finite.nan_to_num(-math.inf).amax(1, keepdim=True)
    count = finite.clamp(1, 1).nansum(1, keepdim=True)
    zeros = finite.abs().lt_(limit).sum(1, keepdim=True)
    # The largest magnitude's exponent alone: dividing by it is exact, and keeps fourth powers in range.
    info = torch.finfo(x.dtype)
    bits, exponent = (torch.int32, 0xFF << 23) if x.dtype == torch.float32 else (torch.int64, 0x7FF << 52)
    unit = (torch.maximum(-low, high).clamp(info.tiny, info.max / 4).view(bits) & exponent).view(x.dtype)
    scaled = finite.div_(unit)
    abs_sum = scaled.abs().nansum(1, keepdim=True)
    pivot = scaled.nansum(1, keepdim=True) / count.clamp(min=1)
    d = scaled.sub_(pivot).nan_to_num_(0.0)
    d2 = d * d
    powers = [d.sum(1, keepdim=True), d2.sum(1, keepdim=True)]
    powers += [d.mul_(d2).sum(1, keepdim=True), d2.mul_(d2).sum(1, keepdim=True)]
    return torch.cat([count, zeros, low, high, unit, pivot, abs_sum, *powers], 1).T


def to_summaries(sums: Tensor) -> Tensor:
    """Table rows for the finite elements, from float64 sums of powers of `x / unit - pivot`."""
    count, zeros, low, high, unit, pivot, abs_sum, s1, s2, s3, s4 = sums
    e = s1 / count.clamp(min=1)
    mean = ((pivot + e) * unit).clamp(low, high).masked_fill_(count == 0, 0)
    spread = unit * (low < high)
    square = spread * spread
    m2 = (s2 - e * s1).clamp(min=0) * square
    m3 = (s3 - e * (3 * s2 - 2 * e * s1)) * square * spread
    m4 = (s4 - e * (4 * s3 - e * (6 * s2 - 3 * e * s1))).clamp(min=0) * square * square
    return torch.stack([count, torch.zeros_like(count), zeros, mean, m2, m3, m4, low, high, abs_sum * unit], 1)


def bucket_counts(x: Tensor, scale: Tensor | None) -> Tensor:
    """The `[rows, BUCKETS]` counts of the finite elements of `x`, each multiplied by `scale` first."""
    value = x if scale is None else x * scale
    bits = value.abs().float().view(torch.int32).clamp_(1, LARGEST_BITS).sub_(1)
    mantissa = bits & 0x7FFFFF
    level = bits.bitwise_right_shift_(23).mul_(4).add_(1)
    for step in STEPS:
        level += mantissa >= step
    bucket = level.mul_(value.sign().nan_to_num_(0.0).int()).add_(ZERO_BUCKET).masked_fill_(~x.isfinite(), BUCKETS)
    counts = torch.zeros(len(x), BUCKETS + 1, dtype=torch.int32, device=x.device)
    # `bincount` would wait for the device, to learn the largest index.
    return counts.scatter_add_(1, bucket.long(), counts.new_ones(()).expand(x.shape))[:, :BUCKETS]
