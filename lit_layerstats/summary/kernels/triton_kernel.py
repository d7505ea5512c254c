# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators
"""The CUDA kernels. A program takes one chunk, and each chunk's result has a place of its own.

A chunk is first tried in float32, shifted and scaled as suits its first block. If its sums show that this lost
accuracy, or that a value isn't finite, it is done again in float64.
"""

import math

import triton
import triton.language as tl

from lit_layerstats.summary import buckets, table
from lit_layerstats.summary.kernels.triton_memory import (
    CHUNK,
    FIELDS,
    FIRST_CHUNK,
    FLOAT64,
    MASK,
    MINUS,
    ROW,
    RUN,
    VALUES,
    locate,
    read_block,
)

__all__ = ["CHUNK", "count_buckets", "merge_chunks", "summarize_chunks"]

QUICK_BLOCK, CAREFUL_BLOCK, PARTS_AT_ONCE = tl.constexpr(2048), tl.constexpr(1024), tl.constexpr(128)
INF, WIDTH = tl.constexpr(math.inf), tl.constexpr(table.WIDTH)
COUNT, NONFINITE, ZEROS, MEAN, M2, M3, M4, MIN, MAX, ABS_SUM = (tl.constexpr(int(column)) for column in table.Column)
STEP1, STEP2, STEP3 = map(tl.constexpr, buckets.STEPS)
BUCKETS, ZERO_BUCKET, LARGEST_BITS = map(tl.constexpr, (buckets.BUCKETS, buckets.ZERO_BUCKET, buckets.LARGEST_BITS))


@triton.jit
def _store(row, size, n, zeros, s1, s2, s3, s4, low, high, abs_sum, pivot, unit):
    """Write the summary of `size` elements, `n` of them finite, from sums of powers of `(x - pivot) / unit`."""
    e = s1 / tl.maximum(n, 1.0)
    spread = tl.where(low < high, unit, 0.0)
    square = spread * spread
    tl.store(row + COUNT, size)
    tl.store(row + NONFINITE, size - n)
    tl.store(row + ZEROS, zeros)
    tl.store(row + MEAN, tl.where(n > 0, tl.minimum(tl.maximum(pivot + e * unit, low), high), 0.0))
    tl.store(row + M2, tl.maximum(s2 - e * s1, 0.0) * square)
    tl.store(row + M3, (s3 - e * (3 * s2 - 2 * e * s1)) * square * spread)
    tl.store(row + M4, tl.maximum(s4 - e * (4 * s3 - e * (6 * s2 - 3 * e * s1)), 0.0) * square * square)
    tl.store(row + MIN, low)
    tl.store(row + MAX, high)
    tl.store(row + ABS_SUM, abs_sum)


@triton.jit
def _total(lanes):
    return tl.sum(lanes).to(tl.float64)


@triton.jit
def _quickly(values, minus, mask, run, first, stop, limit, row, DTYPE: tl.constexpr, WHOLE: tl.constexpr):
    """Write the chunk's summary from float32 sums, and say whether it can be trusted."""
    x, keep = read_block(values, minus, mask, run, first, stop, QUICK_BLOCK, DTYPE, WHOLE)
    pivot = tl.sum(tl.where(keep, x, 0.0)) / tl.maximum(tl.sum(keep.to(tl.float32)), 1.0)
    # A power of two that brings deviations to about 2^8; after a block of zeros, one that suits gradients.
    exponent = tl.max(tl.where(keep, tl.abs(x - pivot), 0.0)).to(tl.int32, bitcast=True) >> 23
    factor = (tl.where(exponent == 0, 147, tl.minimum(262 - exponent, 254)) << 23).to(tl.float32, bitcast=True)

    s1 = tl.zeros([QUICK_BLOCK], tl.float32)
    s2, s3, s4, abs_sum, low, high = s1, s1, s1, s1, s1 + INF, s1 - INF
    counts = tl.zeros([QUICK_BLOCK], tl.int32)  # Zeros in the low half, dropped elements in the high one.
    start = first
    while start < stop:
        x, keep = read_block(values, minus, mask, run, start, stop, QUICK_BLOCK, DTYPE, WHOLE)
        d = tl.where(keep, (x - pivot) * factor, 0.0)
        d2 = d * d
        s1, s2, s3, s4 = s1 + d, s2 + d2, s3 + d2 * d, s4 + d2 * d2
        abs_sum += tl.where(keep, tl.abs(x), 0.0)
        counts += tl.where(keep, (tl.abs(x) < limit).to(tl.int32), 1 << 16)
        low, high = tl.minimum(low, tl.where(keep, x, INF)), tl.maximum(high, tl.where(keep, x, -INF))
        start += QUICK_BLOCK

    n = (start - first).to(tl.float64) - _total(counts >> 16)
    t1, t2, t4, magnitude = _total(s1), _total(s2), _total(s4), _total(abs_sum)
    least, most = tl.min(low).to(tl.float64), tl.max(high).to(tl.float64)
    zeros, unit = _total(counts & 0xFFFF), 1 / factor.to(tl.float64)
    _store(row, n, n, zeros, t1, t2, _total(s3), t4, least, most, magnitude, pivot.to(tl.float64), unit)
    return (magnitude < INF) & (t4 < INF) & ((least >= most) | ((t4 > 1e-25) & (t1 * t1 < 0.5 * n * t2)))


@triton.jit
def _carefully(values, minus, mask, run, first, stop, limit, row, DTYPE: tl.constexpr):
    """Two passes in float64: one for the mean of the finite values, one for their sums about it."""
    zero = tl.full([], 0, tl.float64)
    size, n, total, zeros, abs_sum, low, high = zero, zero, zero, zero, zero, zero + INF, zero - INF
    start = first
    while start < stop:
        value, keep = read_block(values, minus, mask, run, start, stop, CAREFUL_BLOCK, DTYPE, False)
        x = value.to(tl.float64)
        finite = keep & (tl.abs(x) < INF)
        size, n = size + _total(keep.to(tl.int32)), n + _total(finite.to(tl.int32))
        total, abs_sum = total + tl.sum(tl.where(finite, x, 0.0)), abs_sum + tl.sum(tl.where(finite, tl.abs(x), 0.0))
        zeros += _total((finite & (tl.abs(x) < limit)).to(tl.int32))
        low, high = (
            tl.minimum(low, tl.min(tl.where(finite, x, INF))),
            tl.maximum(high, tl.max(tl.where(finite, x, -INF))),
        )
        start += CAREFUL_BLOCK
    pivot = total / tl.maximum(n, 1.0)
    s1, s2, s3, s4 = zero, zero, zero, zero
    start = first
    while start < stop:
        value, keep = read_block(values, minus, mask, run, start, stop, CAREFUL_BLOCK, DTYPE, False)
        d = tl.where(keep & (tl.abs(value) < INF), value.to(tl.float64) - pivot, 0.0)
        d2 = d * d
        s1, s2, s3, s4 = s1 + tl.sum(d), s2 + tl.sum(d2), s3 + tl.sum(d2 * d), s4 + tl.sum(d2 * d2)
        start += CAREFUL_BLOCK
    _store(row, size, n, zeros, s1, s2, s3, s4, low, high, abs_sum, pivot, zero + 1)


@triton.jit(do_not_specialize=["rows"])
def summarize_chunks(jobs, rows, settings, parts, DTYPE: tl.constexpr):
    """`settings` holds the limit of zero for float64 values, that for float32 ones, and the scale."""
    job, first, stop = locate(jobs, rows)
    values, minus, mask, run = tl.load(job + VALUES), tl.load(job + MINUS), tl.load(job + MASK), tl.load(job + RUN)
    row = parts + tl.program_id(0).to(tl.int64) * WIDTH
    if DTYPE == FLOAT64:
        _carefully(values, minus, mask, run, first, stop, tl.load(settings), row, DTYPE)
    else:
        limit = tl.load(settings + 1).to(tl.float32)
        if ((values | minus) % 16 == 0) & (mask == 0) & ((stop - first) % QUICK_BLOCK == 0):
            is_accurate = _quickly(values, minus, mask, run, first, stop, limit, row, DTYPE, True)
        else:
            is_accurate = _quickly(values, minus, mask, run, first, stop, limit, row, DTYPE, False)
        if is_accurate == 0:
            _carefully(values, minus, mask, run, first, stop, tl.load(settings), row, DTYPE)


@triton.jit(do_not_specialize=["width"])
def merge_chunks(jobs, parts, table, width):
    """A program merges one tensor's chunks, by the formulas of `summary.merging`."""
    job = jobs + tl.program_id(0) * FIELDS
    first, stop = tl.load(job + FIRST_CHUNK), tl.load(job + FIELDS + FIRST_CHUNK)
    zero = tl.full([], 0, tl.float64)
    size, n, total, zeros, abs_sum, low, high = zero, zero, zero, zero, zero, zero + INF, zero - INF
    start = first
    while start < stop:
        chunks = start + tl.arange(0, PARTS_AT_ONCE)
        part, inside = parts + chunks * WIDTH, chunks < stop
        sizes = tl.load(part + COUNT, inside, 0.0)
        counts = sizes - tl.load(part + NONFINITE, inside, 0.0)
        size, n = size + tl.sum(sizes), n + tl.sum(counts)
        total += tl.sum(counts * tl.load(part + MEAN, inside, 0.0))
        zeros += tl.sum(tl.load(part + ZEROS, inside, 0.0))
        abs_sum += tl.sum(tl.load(part + ABS_SUM, inside, 0.0))
        low = tl.minimum(low, tl.min(tl.load(part + MIN, inside, INF)))
        high = tl.maximum(high, tl.max(tl.load(part + MAX, inside, -INF)))
        start += PARTS_AT_ONCE
    mean = total / tl.maximum(n, 1.0)
    s2, s3, s4 = zero, zero, zero
    start = first
    while start < stop:
        chunks = start + tl.arange(0, PARTS_AT_ONCE)
        part, inside = parts + chunks * WIDTH, chunks < stop
        d = tl.load(part + MEAN, inside, 0.0) - mean
        nd2 = (tl.load(part + COUNT, inside, 0.0) - tl.load(part + NONFINITE, inside, 0.0)) * d * d
        m2, m3 = tl.load(part + M2, inside, 0.0), tl.load(part + M3, inside, 0.0)
        s2 += tl.sum(m2 + nd2)
        s3 += tl.sum(m3 + d * (3 * m2 + nd2))
        s4 += tl.sum(tl.load(part + M4, inside, 0.0) + d * (4 * m3 + d * (6 * m2 + nd2)))
        start += PARTS_AT_ONCE
    _store(table + tl.load(job + ROW) * width, size, n, zeros, zero, s2, s3, s4, low, high, abs_sum, mean, zero + 1)


@triton.jit(do_not_specialize=["rows"])
def count_buckets(jobs, rows, settings, table, DTYPE: tl.constexpr):
    """Add a chunk's bucket counts to its tensor's row. They are whole numbers, so their order can't matter."""
    job, start, stop = locate(jobs, rows)
    values, minus, mask, run = tl.load(job + VALUES), tl.load(job + MINUS), tl.load(job + MASK), tl.load(job + RUN)
    counts = table + tl.load(job + ROW) * (WIDTH + BUCKETS) + WIDTH
    scale = tl.load(settings + 2)
    while start < stop:
        x, keep = read_block(values, minus, mask, run, start, stop, CAREFUL_BLOCK, DTYPE, False)
        value = x * scale.to(x.dtype)
        bits = value.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        bits = tl.minimum(tl.maximum(bits, 1), LARGEST_BITS) - 1
        mantissa = bits & 0x7FFFFF
        level = 1 + 4 * (bits >> 23) + (mantissa >= STEP1).to(tl.int32)
        level += (mantissa >= STEP2).to(tl.int32) + (mantissa >= STEP3).to(tl.int32)
        bucket = ZERO_BUCKET + tl.where(value > 0, level, tl.where(value < 0, -level, 0))
        ones = tl.full([CAREFUL_BLOCK], 1, tl.float64)
        tl.atomic_add(counts + bucket, ones, mask=keep & (tl.abs(x) < INF), sem="relaxed")
        start += CAREFUL_BLOCK
