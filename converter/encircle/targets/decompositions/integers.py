"""Decomposes integer arithmetic that kernels lack, exactly over the whole range of the type."""

import numpy as np

from encircle.analysis.intervals import interval_of
from encircle.ir import (
    BOOL,
    FLOAT32,
    INT8,
    INT32,
    INT64,
    UINT8,
    Builder,
    Dim,
    DType,
    Quantization,
    Value,
    is_float,
    is_integer,
)
from encircle.ir.dtypes import UINT64, lowest
from encircle.targets.decompositions.casts import bitcast, wrapped
from encircle.targets.decompositions.registry import FLOATS, INTEGERS, SIGNED, decomposes

_LONGEST_TABLE = 1 << 16


def _count(b: Builder, condition: Value, like: Value) -> Value:
    """Return 1 where the condition holds and 0 elsewhere, in the type of `like`."""
    return b.cast(condition, like.dtype)


@decomposes("SELECT_V2", of=SIGNED)
def select(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    chosen = _count(b, condition, x)
    return b.add(b.mul(chosen, x), b.mul(b.sub(1, chosen), y))


@decomposes("MAXIMUM", of=INTEGERS)
def maximum(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.less(x, y), y, x)


@decomposes("MINIMUM", of=INTEGERS)
def minimum(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.less(x, y), x, y)


def _rounds_down(b: Builder, x: Value, y: Value, remainder: Value) -> Value:
    """Return 1 where the quotient is negative and not whole, since there FLOOR_DIV gives one less than DIV."""
    signs_differ = b.binary("NOT_EQUAL", b.less(x, 0), b.less(y, 0))
    return _count(b, b.binary("LOGICAL_AND", signs_differ, b.binary("NOT_EQUAL", remainder, 0)), x)


def _is_natural(*values: Value) -> bool:
    return all(interval_of(value).low >= 0 for value in values)


@decomposes("DIV", of=SIGNED)
def divide(b: Builder, x: Value, y: Value) -> Value:
    floor = b.binary("FLOOR_DIV", x, y)
    return floor if _is_natural(x, y) else b.add(floor, _rounds_down(b, x, y, b.sub(x, b.mul(floor, y))))


@decomposes("FLOOR_DIV", of=SIGNED)
def floor_divide(b: Builder, x: Value, y: Value) -> Value:
    truncated = b.div(x, y)
    if _is_natural(x, y):
        return truncated
    return b.sub(truncated, _rounds_down(b, x, y, b.sub(x, b.mul(truncated, y))))


@decomposes("FLOOR_DIV", of=SIGNED)
def floor_divide_by_estimates(b: Builder, x: Value, y: Value) -> Value:
    """Divide `x` less its remainder by `y`. Each division in float32 finds 21 more bits of the quotient."""
    remainder = b.binary("FLOOR_MOD", x, y)
    correction = _rounds_down(b, x, y, remainder)
    rest, quotient = b.sub(x, b.sub(remainder, b.mul(correction, y))), b.emit("NEG", correction)
    divisor = b.cast(y, FLOAT32)
    for shortfall in (2**-22, 0, 0):  # The first estimate must not round up beyond the type.
        estimate = b.mul(b.div(b.cast(rest, FLOAT32), divisor), 1 - shortfall)
        part = b.cast(b.emit("ROUND", estimate), x.dtype)
        rest, quotient = b.sub(rest, b.mul(part, y)), b.add(quotient, part)
    return quotient


@decomposes("DIV", of=SIGNED)
def divide_by_table(b: Builder, x: Value, y: Value) -> Value | None:
    """Look the quotient up if the divisor is one number and `x` has few values, as the result of ARG_MAX has."""
    low, high = interval_of(x)
    if x.dtype != INT32 or not y.scalar or high - low >= _LONGEST_TABLE:
        return None
    quotients = b.div(b.constant(np.arange(int(low), int(high) + 1), INT32), int(y.scalar))
    return b.broadcast_to(b.gather(quotients, b.sub(x, int(low)), 0), y.shape)


@decomposes("DIV", of=SIGNED)
def divide_bit_by_bit(b: Builder, x: Value, y: Value) -> Value | None:
    """Find all bits of the quotient side by side, from remainders alone, for a target whose floats may be rounded.

    Bit n is set if the remainder by 2**(n + 1) times the divisor reaches half of that. Both operands are made negative,
    as the lowest integer has no positive counterpart.
    """
    if x.dtype not in (INT32, INT64):
        return None
    width, least = 8 * x.dtype.itemsize, lowest(x.dtype)
    dividend, divisor = (b.unsqueeze(b.minimum(each, b.sub(0, each)), -1) for each in (x, y))
    worths = np.array([1 << bit for bit in range(width)], UINT64).astype(x.dtype)
    lowest_divisors = np.array([least // (1 << bit) for bit in range(width)] + [0])
    has_half, has_whole = (b.binary("GREATER_EQUAL", divisor, lowest_divisors[at : at + width]) for at in (0, 1))
    half = b.mul(divisor, worths)
    remainder = b.binary("FLOOR_MOD", dividend, b.select(has_whole, b.add(half, half), least))
    reaches_half = b.binary("LESS_EQUAL", b.select(has_whole, remainder, dividend), half)
    bits = _count(b, b.binary("LOGICAL_AND", has_half, reaches_half), x)
    size = b.reduce("SUM", b.mul(bits, worths), [-1], keep_dims=False)
    return b.select(b.binary("NOT_EQUAL", b.less(x, 0), b.less(y, 0)), b.sub(0, size), size)


@decomposes("DIV", of="u")
@decomposes("FLOOR_DIV", of="u")
def divide_unsigned(b: Builder, x: Value, y: Value) -> Value | None:
    """Divide half of `x`, which fits int64, double the quotient, and add 1 where that is too small."""
    if x.dtype != UINT64:
        return None
    dividend, divisor = bitcast(b, x, INT64), bitcast(b, y, INT64)
    top_bit = b.mul(_count(b, b.less(dividend, 0), dividend), lowest(INT64))
    half = b.sub(b.binary("FLOOR_DIV", dividend, 2), top_bit)
    doubled = b.mul(b.binary("FLOOR_DIV", half, divisor), b.mul(_count(b, b.less(0, divisor), divisor), 2))
    rest = bitcast(b, b.sub(dividend, b.mul(doubled, divisor)), UINT64)
    return bitcast(b, b.add(doubled, _count(b, b.binary("GREATER_EQUAL", rest, y), doubled)), UINT64)


@decomposes("FLOOR_MOD", of=INTEGERS)
def floor_modulo(b: Builder, x: Value, y: Value) -> Value:
    return b.sub(x, b.mul(b.binary("FLOOR_DIV", x, y), y))


@decomposes("POW", of=SIGNED)
def power(b: Builder, x: Value, y: Value) -> Value:
    """Square and multiply. A large exponent overflows unless the base is 0, 1 or -1, so only its parity is kept."""
    width = 8 * x.dtype.itemsize
    exponent = b.cast(b.minimum(y, b.add(b.binary("FLOOR_MOD", y, 2), width - 2)), INT32)
    result = b.like(1, x)
    for bit in reversed(range((width - 1).bit_length())):
        is_set = b.less((1 << bit) - 1, exponent)
        exponent = b.sub(exponent, b.mul(_count(b, is_set, exponent), 1 << bit))
        result = b.mul(b.mul(result, result), b.select(is_set, x, 1))
    return result


@decomposes("RANGE", of=SIGNED)
def range_by_counting(b: Builder, start: Value, limit: Value, delta: Value, *, length: Dim | None) -> Value | None:
    """Compute an int64 range from an int32 one, since the number of elements always fits int32."""
    if start.dtype != INT64 or length is not None:
        return None
    count = b.sub(limit, start) if delta.scalar == 1 else b.sub(0, b.binary("FLOOR_DIV", b.sub(start, limit), delta))
    steps = b.emit("RANGE", b.constant(0, INT32), b.cast(count, INT32), b.constant(1, INT32), length=None)
    return b.add(b.mul(b.cast(steps, INT64), delta), start)


@decomposes("CAST", of=FLOATS)
def cast_by_comparing(b: Builder, x: Value, *, dtype: DType) -> Value | None:
    return b.binary("NOT_EQUAL", x, 0) if dtype == BOOL and x.dtype == FLOAT32 else None


@decomposes("CAST")
def cast_through_int64(b: Builder, x: Value, *, dtype: DType) -> Value | None:
    """Cast from or to uint64 by reading its bits as int64, since no kernel has that cast."""
    if x.dtype == UINT64:
        signed = bitcast(b, x, INT64)
        if not is_float(dtype):
            return b.cast(signed, dtype)
        top = b.mul(b.cast(b.less(signed, 0), FLOAT32), 2.0**64)
        return b.cast(b.add(b.cast(signed, FLOAT32), top), dtype)
    if dtype != UINT64:
        return None
    if is_float(x.dtype):
        x = b.cast(x, FLOAT32)
        x = b.select(b.less(x, 2.0**63), x, b.sub(x, 2.0**64))
    return bitcast(b, b.cast(x, INT64), UINT64)


@decomposes("CAST")
def wrap_then_cast(b: Builder, x: Value, *, dtype: DType) -> Value | None:
    """Wrap the values around before the cast, for a kernel that takes narrow integers but does not wrap them."""
    if not is_integer(dtype) or dtype.itemsize >= INT32.itemsize or interval_of(x).fits(dtype):
        return None
    return b.cast(wrapped(b, x, dtype), dtype)


def _with_unit_scale(value: Value) -> Value:
    value.quantization = Quantization((1.0,), (0,))
    return value


@decomposes("CAST")
def cast_by_dequantizing(b: Builder, x: Value, *, dtype: DType) -> Value | None:
    """Read int8 or uint8 with a scale of 1, for runtimes that take these types only as quantized tensors."""
    if x.dtype not in (INT8, UINT8):
        return None
    stored = _with_unit_scale(b.emit("RESHAPE", x, shape=x.shape))
    return b.cast(b.cast(b.emit("DEQUANTIZE", stored), INT32), dtype)


@decomposes("CAST")
def cast_by_quantizing(b: Builder, x: Value, *, dtype: DType) -> Value | None:
    if dtype not in (INT8, UINT8):
        return None
    whole = b.cast(wrapped(b, x, dtype), FLOAT32)
    return _with_unit_scale(b.emit("QUANTIZE", whole, dtype=dtype, quantization=None))


@decomposes("CAST", of=INTEGERS)
def cast_integers_by_comparing(b: Builder, x: Value, *, dtype: DType) -> Value | None:
    return b.binary("NOT_EQUAL", x, 0) if dtype == BOOL else None
