# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels that summarize chunks. No two programs write the same place, so a result's bits never vary.

A chunk is first tried in float32, shifted and scaled as suits its first few values. If its sums show that this lost
accuracy, it is tried again as suits the mean and range just found. Float64 is left for what fails both times, such as
values that aren't finite.

In the float32 loop each thread keeps one number for each statistic, and threads meet only after it. That keeps the
registers few, so that a GPU runs enough programs at once to hide the time that a load takes.
"""

import triton
import triton.language as tl

from lit_layerstats.summary import table
from lit_layerstats.summary.kernels.triton_memory import (
    FLOAT64,
    MASK,
    MINUS,
    RUN,
    SIZE,
    THREADS,
    VALUES,
    aligned,
    locate,
    place_in_mask,
    pointer,
    read,
    read_scale,
)
from lit_layerstats.summary.kernels.triton_merge import INF, WIDTH, pooled, store

ZERO_BELOW = tl.constexpr(table.ZERO_BELOW)
# A chunk of this size has at most 64 blocks. Each is added once to a float32 sum, so little rounding builds up.
CHUNK_BYTES = 1 << 17
# The rows of a block in the float32 loop. A row is 16 bytes if the kernel is `WIDE`, and otherwise one element.
WIDE_ROWS, NARROW_ROWS = tl.constexpr(4 * THREADS.value), tl.constexpr(8 * THREADS.value)
CAREFUL_BLOCK = tl.constexpr(4 * THREADS.value)


@triton.jit
def _rounded_up(limit):
    """The float32 that the same float32 values lie under."""
    nearest = limit.to(tl.float32)
    above = (nearest.to(tl.int32, bitcast=True) + 1).to(tl.float32, bitcast=True)
    return tl.where(nearest.to(tl.float64) < limit, above, nearest)


@triton.jit
def _factor_for(deviation):
    """A power of two that brings `deviation` to about 2^8. For 0, one that suits values from 1e-12 to 1e3."""
    exponent = (deviation.to(tl.int32, bitcast=True) >> 23) & 0xFF
    return (tl.where(exponent == 0, 147, tl.minimum(262 - exponent, 253)) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _block(start, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The `places` and `offsets` that `read` takes. Triton deals the rows out to the threads in turn."""
    places = start + tl.arange(0, ROWS)[:, None] * COLUMNS
    return places, places + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _by_thread(rows):
    """A number for each row of a block, arranged so that a column holds those of one thread."""
    return tl.reshape(rows, [rows.shape[0] // THREADS, THREADS])


@triton.jit
def _thread_sums(x):
    return tl.sum(_by_thread(tl.sum(x, 1)), 0)


@triton.jit
def _add_block(n, zeros, s1, s2, s3, s4, low, high, abs_sum, x, keep, shift, factor, limit):
    """Each thread's sums after one more block. `keep` has a flag for each row, and `x` is 0 in the other rows."""
    d = x * factor - tl.where(keep, shift, 0.0)
    d2, magnitude = d * d, tl.abs(x)
    n += _thread_sums(tl.where(keep, x.shape[1], 0))
    zeros += _thread_sums(tl.where(magnitude < tl.where(keep, limit, 0.0), 1.0, 0.0))
    low = tl.minimum(low, tl.min(_by_thread(tl.min(tl.where(keep, tl.min(x, 1)[:, None], INF), 1)), 0))
    high = tl.maximum(high, tl.max(_by_thread(tl.max(tl.where(keep, tl.max(x, 1)[:, None], -INF), 1)), 0))
    s1, s2, s3, s4 = s1 + _thread_sums(d), s2 + _thread_sums(d2), s3 + _thread_sums(d2 * d), s4 + _thread_sums(d2 * d2)
    return n, zeros, s1, s2, s3, s4, low, high, abs_sum + _thread_sums(magnitude)


@triton.jit
def _quickly(
    values,
    minus,
    flags,
    phase,
    period,
    length,
    limit,
    MASKED: tl.constexpr,
    SUBTRACTS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Whether float32 sums of the chunk can be trusted, and those sums. They are of powers of `(x - pivot) / unit`."""
    # Before Triton 3.4, a kernel can't compute with a type's width. Float64 never comes here.
    ITEMSIZE: tl.constexpr = 4 if values.dtype.element_ty == tl.float32 else 2
    COLUMNS: tl.constexpr = 16 // ITEMSIZE if WIDE else 1
    ROWS: tl.constexpr = WIDE_ROWS if WIDE else NARROW_ROWS
    # The body is made of whole rows. A few elements may lie before it, in the head, and a few after it.
    head, left, right = length * 0, values, minus
    if WIDE:
        head = (-values.to(tl.int64) & 15).to(tl.int32) // ITEMSIZE
        left = aligned(values, head)
        if SUBTRACTS:
            right = aligned(minus, head)
    body = tl.maximum(length - head, 0) // COLUMNS * COLUMNS

    # The first try is about the mean of the first few rows.
    places, offsets = _block(0, THREADS, COLUMNS)
    x, keep = read(left, right, flags, phase, period, body, places, offsets, MASKED, SUBTRACTS)
    pivot = tl.sum(tl.sum(x, 1)) / tl.maximum(tl.sum(tl.sum(tl.where(keep, 1.0 * COLUMNS, 0.0), 1)), 1.0)
    factor = _factor_for(tl.max(tl.max(tl.where(keep, tl.abs(x - pivot), 0.0), 1)))

    zero = tl.full([], 0, tl.float32)
    count, small, least, most, magnitude = zero, zero, zero, zero, zero
    t1, t2, t3, t4, unit = zero, zero, zero, zero, zero
    is_accurate, tries = length < 0, length * 0
    while tries < 2:
        if tries > 0:
            pivot, factor = pivot + t1 / tl.maximum(count, 1.0) * unit, _factor_for(most - least)
        shift, n, zeros = pivot * factor, tl.full([THREADS], 0, tl.int32), tl.full([THREADS], 0, tl.float32)
        s1, s2, s3, s4, low, high, abs_sum = zeros, zeros, zeros, zeros, zeros + INF, zeros - INF, zeros
        step = length * 0
        while step * (ROWS * COLUMNS) < body:
            at, where = _block(step * (ROWS * COLUMNS), ROWS, COLUMNS)
            y, kept = read(left, right, flags, phase, period, body, at, where, MASKED, SUBTRACTS)
            n, zeros, s1, s2, s3, s4, low, high, abs_sum = _add_block(
                n, zeros, s1, s2, s3, s4, low, high, abs_sum, y, kept, shift, factor, limit
            )
            step += 1
        if body < length:
            # Any order of the lanes will do. One that varies keeps the compiler from working these places out before
            # the loops, and holding them in registers that the inner one needs.
            lanes = tl.arange(0, THREADS)[:, None] ^ tries
            ends = tl.where(lanes < head, lanes, lanes + body)
            z, inside = read(values, minus, flags, phase, period, length, ends, ends, MASKED, SUBTRACTS)
            n, zeros, s1, s2, s3, s4, low, high, abs_sum = _add_block(
                n, zeros, s1, s2, s3, s4, low, high, abs_sum, z, inside, shift, factor, limit
            )

        count = tl.sum(n).to(tl.float32)
        least, most, magnitude = tl.min(low), tl.max(high), tl.sum(abs_sum)
        t1, t2, t3, t4, small = tl.sum(s1), tl.sum(s2), tl.sum(s3), tl.sum(s4), tl.sum(zeros)
        unit = ((254 << 23) - factor.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)  # 1 / factor, exactly
        # The fourth powers neither vanished nor overflowed, and the pivot was within a standard deviation of the mean.
        is_centred = (t4 > 1e-25) & (t4 < INF) & (t1 * t1 < 0.5 * count * t2)
        is_accurate = (magnitude < INF) & ((least >= most) | is_centred)
        # Another try can't help if a value isn't finite.
        tries += tl.where(is_accurate, 2, tl.where(magnitude < INF, 1, 2))
    return is_accurate, count, small, pivot, unit, t1, t2, t3, t4, least, most, magnitude


@triton.jit
def _in_float64(n, zeros, pivot, unit, s1, s2, s3, s4, low, high, abs_sum):
    """The sums that `store` takes, from those of `_quickly`. A constant's powers are dropped: they may overflow."""
    varies, size, u = low < high, n.to(tl.float64), unit.to(tl.float64)
    t1 = tl.where(varies, s1, 0.0).to(tl.float64) * u
    t2 = tl.where(varies, s2, 0.0).to(tl.float64) * (u * u)
    t3 = tl.where(varies, s3, 0.0).to(tl.float64) * (u * u * u)
    t4 = tl.where(varies, s4, 0.0).to(tl.float64) * (u * u * u * u)
    centre, least, most = tl.where(varies, pivot, low).to(tl.float64), low.to(tl.float64), high.to(tl.float64)
    return size, size, zeros.to(tl.float64), centre, t1, t2, t3, t4, least, most, abs_sum.to(tl.float64)


@triton.jit
def _carefully(values, minus, flags, phase, period, length, limit, MASKED: tl.constexpr, SUBTRACTS: tl.constexpr):
    """The sums that `store` takes, in two passes: one for the mean of the finite values, and one for their powers."""
    none, zero = length * 0, tl.full([], 0, tl.float64)
    start, size, n, zeros, total, abs_sum = none, none, none, none, zero, zero
    low = tl.full([], INF, limit.dtype)
    high = -low
    while start < length:
        offsets = start + tl.arange(0, CAREFUL_BLOCK)
        value, keep = read(values, minus, flags, phase, period, length, offsets, offsets, MASKED, SUBTRACTS)
        finite = keep & (tl.abs(value) < INF)
        size, n = size + tl.sum(keep.to(tl.int32)), n + tl.sum(finite.to(tl.int32))
        zeros += tl.sum((finite & (tl.abs(value) < limit)).to(tl.int32))
        low = tl.minimum(low, tl.min(tl.where(finite, value, INF)))
        high = tl.maximum(high, tl.max(tl.where(finite, value, -INF)))
        x = tl.where(finite, value, 0.0).to(tl.float64)
        total, abs_sum = total + tl.sum(x), abs_sum + tl.sum(tl.abs(x))
        start += CAREFUL_BLOCK
    count = n.to(tl.float64)
    pivot, s1, s2, s3, s4 = total / tl.maximum(count, 1.0), zero, zero, zero, zero
    start = tl.where(low < high, 0, length)
    while start < length:
        offsets = start + tl.arange(0, CAREFUL_BLOCK)
        value, keep = read(values, minus, flags, phase, period, length, offsets, offsets, MASKED, SUBTRACTS)
        d = tl.where(keep & (tl.abs(value) < INF), value.to(tl.float64) - pivot, 0.0)
        d2 = d * d
        s1, s2, s3, s4 = s1 + tl.sum(d), s2 + tl.sum(d2), s3 + tl.sum(d2 * d), s4 + tl.sum(d2 * d2)
        start += CAREFUL_BLOCK
    least, most = low.to(tl.float64), high.to(tl.float64)
    return size.to(tl.float64), count, zeros.to(tl.float64), pivot, s1, s2, s3, s4, least, most, abs_sum


@triton.jit
def _sums(
    values,
    minus,
    mask,
    run,
    first,
    length,
    scale,
    DTYPE: tl.constexpr,
    MASKED: tl.constexpr,
    SUBTRACTS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """The sums that `store` takes, for `length` elements from `first` on."""
    limit = tl.full([], ZERO_BELOW, tl.float64) / tl.abs(read_scale(scale))
    flags, phase, period = place_in_mask(mask, run, first, length, MASKED)
    x, y = pointer(values, first, DTYPE), pointer(minus, first, DTYPE)
    if DTYPE == FLOAT64:
        size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum = _carefully(
            x, y, flags, phase, period, length, limit, MASKED, SUBTRACTS
        )
    else:
        single = _rounded_up(limit)
        is_accurate, count, small, centre, unit, t1, t2, t3, t4, least, most, magnitude = _quickly(
            x, y, flags, phase, period, length, single, MASKED, SUBTRACTS, WIDE
        )
        if is_accurate:
            size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum = _in_float64(
                count, small, centre, unit, t1, t2, t3, t4, least, most, magnitude
            )
        else:
            size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum = _carefully(
                x, y, flags, phase, period, length, single, MASKED, SUBTRACTS
            )
    return size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum


@triton.jit(do_not_specialize=["count", "chunk", "scale", "parts"])
def summarize_jobs(
    jobs,
    count,
    chunk,
    scale: tl.int64,
    parts: tl.int64,
    DTYPE: tl.constexpr,
    MASKED: tl.constexpr,
    SUBTRACTS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """A program takes one chunk of the address table, and writes a part of its own."""
    job, first = locate(jobs, count, chunk)
    values, minus, mask, run = tl.load(job + VALUES), tl.load(job + MINUS), tl.load(job + MASK), tl.load(job + RUN)
    length = tl.minimum(tl.load(job + SIZE) - first, chunk).to(tl.int32)
    size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum = _sums(
        values, minus, mask, run, first, length, scale, DTYPE, MASKED, SUBTRACTS, WIDE
    )
    part = pointer(parts, tl.program_id(0).to(tl.int64) * WIDTH, FLOAT64)
    store(part, size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum)


@triton.jit(do_not_specialize=["values", "mask", "run", "elements", "chunk", "scale", "old", "filled", "new"])
def summarize_tensor(
    values: tl.int64,
    mask: tl.int64,
    run: tl.int64,
    elements: tl.int64,
    chunk,
    scale: tl.int64,
    old: tl.int64,
    filled,
    new: tl.int64,
    DTYPE: tl.constexpr,
    MASKED: tl.constexpr,
    WIDE: tl.constexpr,
):
    """A program takes one chunk of a tensor, and writes its part at `new`.

    The first `filled` programs merge in their part at `old`, which may be the same place.
    """
    program = tl.program_id(0).to(tl.int64)
    first = program * chunk
    length = tl.minimum(elements - first, chunk).to(tl.int32)
    size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum = _sums(
        values, values, mask, run, first, length, scale, DTYPE, MASKED, False, WIDE
    )
    if program < filled:
        size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum = pooled(
            pointer(old, program * WIDTH, FLOAT64), size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum
        )
    tl.debug_barrier()  # Every thread has read the old part before one of them writes the new one.
    store(pointer(new, program * WIDTH, FLOAT64), size, n, zeros, pivot, s1, s2, s3, s4, low, high, abs_sum)
