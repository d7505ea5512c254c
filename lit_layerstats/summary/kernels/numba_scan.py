# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators
"""The CPU kernel's inner loop, written as vector instructions.

numba's own vectoriser stops at 256 bits, can't prefetch, and needs leave to reorder sums. Here each of the lanes
sums every 16th value in order, and LLVM maps the lanes onto whatever registers the processor has.
"""

import math

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_CACHE_LINE = 64
_INT32, _INT64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
# The sums of d, d^2, d^3, d^4 and |x|, the count of zeros, the least and the greatest x.
_INITIAL = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, math.inf, -math.inf)


class _Lanes:
    """Emits arithmetic on vectors of `count` floats."""

    def __init__(self, builder, scalar, count):
        self.builder, self.count, self.type = builder, count, ir.VectorType(scalar, count)
        self._suffix = f"v{count}{scalar.intrinsic_name}"

    def constant(self, value):
        return ir.Constant(self.type, [value] * self.count)

    def pick(self, vector, lanes):
        return self.builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))

    def splat(self, value):
        return self.pick(self.builder.insert_element(self.constant(0.0), value, _INT32(0)), [0] * self.count)

    def call(self, name, *args):
        signature = ir.FunctionType(self.type, [self.type] * len(args))
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.{self._suffix}")
        return self.builder.call(function, args)

    def least(self, a, b):
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), a, b)

    def most(self, a, b):
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def step(self, sums, x, factor, offset, limit):
        b = self.builder
        s1, s2, s3, s4, abs_sum, zeros, low, high = sums
        d = self.call("fmuladd", x, factor, offset)
        d2, magnitude = b.fmul(d, d), self.call("fabs", x)
        is_zero = b.fcmp_ordered("<", magnitude, limit)
        powers = [b.fadd(s1, d), b.fadd(s2, d2), self.call("fmuladd", d2, d, s3), self.call("fmuladd", d2, d2, s4)]
        zeros = b.fadd(zeros, b.select(is_zero, self.constant(1.0), self.constant(0.0)))
        return [*powers, b.fadd(abs_sum, magnitude), zeros, self.least(low, x), self.most(high, x)]

    def combine(self, left, right):
        operations = [self.builder.fadd] * 6 + [self.least, self.most]
        return [operation(a, b) for operation, a, b in zip(operations, left, right, strict=True)]

    def fold(self, sums):
        """Down to one lane, by halves."""
        while (count := sums[0].type.count) > 1:
            halves = ([self.pick(s, range(start, start + count // 2)) for s in sums] for start in (0, count // 2))
            sums = self.combine(*halves)
        return sums


def _prefetch(builder, address):
    signature = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch")
    builder.call(function, [builder.inttoptr(address, _BYTES), _INT32(0), _INT32(3), _INT32(1)])


def _loop(lanes, values, steps, parameters, ahead=None):
    b = lanes.builder
    vectors = b.bitcast(values, lanes.type.as_pointer())
    parameters = [lanes.splat(parameter) for parameter in parameters]
    slots = [cgutils.alloca_once_value(b, lanes.constant(initial)) for initial in _INITIAL]
    with cgutils.for_range(b, steps) as loop:
        if ahead is not None:
            _prefetch(b, b.add(ahead, b.mul(loop.index, _INT64(_CACHE_LINE))))
        x = b.load(b.gep(vectors, [loop.index]), align=1)
        for slot, value in zip(slots, lanes.step([b.load(slot) for slot in slots], x, *parameters), strict=True):
            b.store(value, slot)
    return lanes.fold([b.load(slot) for slot in slots])


@intrinsic
def scan(typer, values, n, factor, offset, limit, ahead):
    """The eight results of `_INITIAL` as float64, over `n` values, with `d = x * factor + offset`.

    Meanwhile the memory at `ahead` is brought into the cache. That is only a hint, so any address will do.
    """
    kind, result = values.dtype, types.UniTuple(types.float64, len(_INITIAL))

    def generate(context, builder, signature, args):
        values, n, *parameters, ahead = args
        scalar = context.get_value_type(kind)
        wide, single = _Lanes(builder, scalar, _CACHE_LINE * 8 // kind.bitwidth), _Lanes(builder, scalar, 1)
        steps, rest = builder.udiv(n, _INT64(wide.count)), builder.urem(n, _INT64(wide.count))
        body = _loop(wide, values, steps, parameters, ahead)
        tail = _loop(single, builder.gep(values, [builder.sub(n, rest)]), rest, parameters)
        sums = [builder.extract_element(value, _INT32(0)) for value in single.combine(body, tail)]
        return context.make_tuple(builder, result, [context.cast(builder, s, kind, types.float64) for s in sums])

    return result(values, types.int64, kind, kind, kind, types.int64), generate
