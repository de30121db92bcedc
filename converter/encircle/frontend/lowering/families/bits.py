"""Lowers the bitwise operators, and those that pack small integers into words.

They are built from arithmetic, since TFLite has only XOR and a right shift, and ONE has neither.
"""

import numpy as np
from onnx import TensorProto

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering, refuse
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.helpers.arguments import one_size
from encircle.frontend.lowering.helpers.sorting import mirrored
from encircle.frontend.lowering.tensors import declared_type
from encircle.ir import FLOAT32, INT32, INT64, UINT8, Array, Builder, DType, Value, dims, is_float
from encircle.ir.dtypes import UINT64

ON_BITS = {"BitwiseAnd": "LOGICAL_AND", "BitwiseOr": "LOGICAL_OR", "BitwiseXor": "NOT_EQUAL"}
_LIMITS = "a group of codes takes at most 31 bits"
refuse("DequantizePacked", because="no kernel reads GGUF blocks; store the weights for DequantizeLinear instead")


@lowering("BitwiseNot")
def bitwise_not(b: Builder, x: Value) -> Value:
    return mirrored(b, x)


@lowering(*ON_BITS)
def bitwise(b: Builder, x: Value, y: Value, *, node: Node) -> Value:
    if node.op_type == "BitwiseAnd" and (modulus := _modulus_of_mask(y)):
        return b.broadcast_to(b.binary("FLOOR_MOD", x, modulus), y.shape)
    bits = b.binary(ON_BITS[node.op_type], _bits(b, x), _bits(b, y))
    return _total(b, bits, b.constant(_bit_values(x.dtype), _carrier(x.dtype)), x.dtype)


@lowering("BitShift")
def bit_shift(b: Builder, x: Value, y: Value, *, direction: str) -> Value:
    invalid_unless(direction in ("LEFT", "RIGHT"), "'{}' is no direction", direction)
    carrier, width = _carrier(x.dtype), 8 * x.dtype.itemsize
    if direction == "RIGHT" and y.scalar is not None and 0 <= y.scalar < width - 1 and x.dtype != UINT64:
        return b.broadcast_to(b.binary("FLOOR_DIV", x, 2**y.scalar), y.shape)
    # Any amount outside the width shifts everything out, as the width itself does.
    amount = b.cast(y, carrier)
    amount = b.cast(b.select(b.less(amount, 0), width, b.minimum(amount, width)), INT32)
    if direction == "LEFT":
        factors = b.constant(np.append(_bit_values(x.dtype), np.zeros(1, x.dtype)), carrier)
        return b.cast(b.mul(b.cast(x, carrier), b.gather(factors, amount, 0)), x.dtype)
    shifted_values = _bit_values(x.dtype) >> np.arange(width + 1, dtype=x.dtype)[:, None]
    return _total(b, _bits(b, x), b.gather(b.constant(shifted_values, carrier), amount, 0), x.dtype)


@lowering("BitCast", limits="between integers, bool and float32")
def bit_cast(b: Builder, x: Value, *, to: int) -> Value:
    dtype = declared_type(to)
    kept_as_declared = dtype.kind in "biu" or dtype == FLOAT32
    unsupported_unless(
        kept_as_declared and dtype.itemsize == x.dtype.itemsize, "only integers, bool and float32 keep their bits"
    )
    return b.emit("BITCAST", x, dtype=dtype) if is_float(dtype) != is_float(x.dtype) else b.cast(x, dtype)


def _modulus_of_mask(mask: Value) -> int | None:
    """Return 2**n if `mask` keeps the n lowest bits and its type can hold that number, else None."""
    if mask.scalar is None or mask.dtype == UINT64 or not 0 <= mask.scalar < np.iinfo(mask.dtype).max:
        return None
    modulus = int(mask.scalar) + 1
    return modulus if modulus.bit_count() == 1 else None


def _carrier(dtype: DType) -> DType:
    return INT64 if dtype.itemsize == 8 else INT32


def _bit_values(dtype: DType) -> Array:
    """Return the value of each bit, the lowest first. That of the sign bit is negative."""
    return np.array([1 << bit for bit in range(8 * dtype.itemsize)], UINT64).astype(dtype)


def _bits(b: Builder, x: Value) -> Value:
    """Return the bits of `x` as booleans on a new last axis. A wrapping product moves each bit to the sign bit."""
    carrier = _carrier(x.dtype)
    factors = _bit_values(carrier)[::-1][: 8 * x.dtype.itemsize]
    return b.less(b.mul(b.unsqueeze(b.cast(x, carrier), -1), factors), 0)


def _total(b: Builder, bits: Value, worths: Value, dtype: DType) -> Value:
    return b.cast(b.reduce("SUM", b.mul(b.cast(bits, worths.dtype), worths), [-1], keep_dims=False), dtype)


@lowering("Pack", limits=_LIMITS)
def pack(
    b: Builder,
    x: Value,
    *,
    axis: int = -1,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 1,
    output_type: int = TensorProto.UINT8,
) -> Value:
    radix, dtype = radix or 2**bits, declared_type(output_type)
    groups = _numbers(b, b.cast(b.move_axis(x, axis, -1), INT32), radix, group_size)
    stream = _digits(b, groups, 2, _width(radix, group_size))
    octets = _numbers(b, stream, 2, 8)
    words = octets if dtype == UINT8 else _numbers(b, b.cast(octets, INT64), 256, dtype.itemsize)
    return b.move_axis(b.cast(words, dtype), -1, axis)


@lowering("Unpack", limits=_LIMITS)
def unpack(
    b: Builder, x: Value, count: Value, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 1
) -> Value:
    radix, words = radix or 2**bits, b.move_axis(x, axis, -1)
    stream = _digits(b, _octets(b, words), 2, 8)
    codes = _digits(b, _numbers(b, stream, 2, _width(radix, group_size)), radix, group_size)
    return b.move_axis(b.cast(b.slice(codes, -1, 0, one_size(b, count, "the count")), UINT8), -1, axis)


def _octets(b: Builder, words: Value) -> Value:
    """Return the bytes of `words` as int32, the lowest of each word first."""
    if words.dtype == UINT8:
        return b.cast(words, INT32)
    # Rounding down gives a negative number the digits of its two's complement.
    return _digits(b, b.emit("BITCAST", words, dtype=INT32), 256, words.dtype.itemsize)


def _width(radix: int, group_size: int) -> int:
    invalid_unless(radix > 1 and group_size > 0, "it needs bits, or radix and group_size")
    width: int = (radix**group_size - 1).bit_length()
    unsupported_unless(width < 32, f"a group of codes takes {width} bits, and int32 holds 31")
    return width


def _digits(b: Builder, x: Value, base: int, count: int) -> Value:
    """Expand each number along the last axis into `count` digits, the lowest first."""
    shifted = b.binary("FLOOR_DIV", b.unsqueeze(x, -1), _powers(b, base, count, x.dtype))
    return b.reshape(b.binary("FLOOR_MOD", shifted, base), (*x.shape[:-1], x.shape[-1] * count))


def _numbers(b: Builder, digits: Value, base: int, count: int) -> Value:
    """Join each `count` digits along the last axis into a number. The last number is padded with zeros."""
    *rows, length = digits.shape
    numbers = dims.ceil_divide(length, count)
    filled = b.pad(digits, [*[(0, 0)] * len(rows), (0, numbers * count - length)])
    terms = b.mul(b.reshape(filled, (*rows, numbers, count)), _powers(b, base, count, digits.dtype))
    return b.reduce("SUM", terms, [-1], keep_dims=False)


def _powers(b: Builder, base: int, count: int, dtype: DType) -> Value:
    return b.constant([base**index for index in range(count)], dtype)
