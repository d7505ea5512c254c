# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators
"""How Triton kernels find their chunk in the address table, and read a block of it."""

import triton
import triton.language as tl

from lit_layerstats.summary.kernels.addresses import Field

CHUNK = tl.constexpr(1 << 17)
FIELDS = tl.constexpr(len(Field))
FIRST_CHUNK, SIZE, _, VALUES, MINUS, MASK, RUN, ROW = (tl.constexpr(int(field)) for field in Field)
FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = (tl.constexpr(code) for code in range(4))


@triton.jit
def locate(jobs, rows):
    """This program's row of the address table, and its chunk's range in that tensor."""
    chunk = tl.program_id(0)
    low, high = chunk * 0, rows + chunk * 0
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(jobs + middle * FIELDS + FIRST_CHUNK) <= chunk
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    job = jobs + low * FIELDS
    start = (chunk - tl.load(job + FIRST_CHUNK)) * CHUNK
    return job, start, tl.minimum(start + CHUNK, tl.load(job + SIZE))


@triton.jit
def _load(address, start, lanes, inside, DTYPE: tl.constexpr, WHOLE: tl.constexpr):
    if DTYPE == FLOAT32:
        base = address.to(tl.pointer_type(tl.float32)) + start
    elif DTYPE == BFLOAT16:
        base = address.to(tl.pointer_type(tl.int16)) + start
    elif DTYPE == FLOAT16:
        base = address.to(tl.pointer_type(tl.float16)) + start
    else:
        base = address.to(tl.pointer_type(tl.float64)) + start
    if WHOLE:  # noqa: SIM108  Only the statement is resolved at compile time in every Triton.
        x = tl.load(tl.multiple_of(base, 16) + lanes)
    else:
        x = tl.load(base + lanes, mask=inside, other=0)
    if DTYPE == BFLOAT16:
        x = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == FLOAT16:
        x = x.to(tl.float32)
    return x


@triton.jit
def read_block(values, minus, mask, run, start, stop, BLOCK: tl.constexpr, DTYPE: tl.constexpr, WHOLE: tl.constexpr):
    """A block's values, in float64 for a float64 tensor and else in float32, and which of them count.

    `WHOLE` promises a full block with no mask at a multiple of 16 bytes, which is then read 16 bytes at a time.
    """
    lanes = tl.arange(0, BLOCK)
    if WHOLE:  # noqa: SIM108
        keep = tl.full([BLOCK], 1, tl.int1)
    else:
        keep = lanes < (stop - start).to(tl.int32)
    x = _load(values, start, lanes, keep, DTYPE, WHOLE)
    if minus != 0:
        x -= _load(minus, start, lanes, keep, DTYPE, WHOLE)
    if not WHOLE:  # noqa: SIM102  One test is made at compile time, the other at run time.
        if mask != 0:
            # In 32 bits, since a 64-bit division for each element would cost more than all the rest.
            left = tl.minimum(run - start % run, BLOCK).to(tl.int32)
            later = tl.where(lanes < left, 0, 1 + (lanes - left) // tl.minimum(run, BLOCK).to(tl.int32))
            flags = mask.to(tl.pointer_type(tl.int8)) + start // run
            keep = tl.load(flags + later, mask=keep, other=0) != 0
    return x, keep
