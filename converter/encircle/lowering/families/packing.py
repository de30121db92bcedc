"""Codes of a few bits, packed into words. Both directions spell numbers out as digits, and regroup the digits."""

from onnx import TensorProto

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import INT32, INT64, UINT8, DType
from encircle.ir.graph import Value
from encircle.lowering.arguments import one_size
from encircle.lowering.registry import lowering, refuse
from encircle.lowering.tensors import declared_type

_LIMITS = "a group of codes takes at most 31 bits"

refuse("DequantizePacked", because="no kernel reads GGUF blocks; store the weights for DequantizeLinear instead")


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
    """As int32, the lowest of each word first."""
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
    """Each number along the last axis as `count` digits, the lowest first."""
    shifted = b.binary("FLOOR_DIV", b.unsqueeze(x, -1), _powers(b, base, count, x.dtype))
    return b.reshape(b.binary("FLOOR_MOD", shifted, base), (*x.shape[:-1], x.shape[-1] * count))


def _numbers(b: Builder, digits: Value, base: int, count: int) -> Value:
    """Joins digits into numbers again. Zeros fill up the last number."""
    *rows, length = digits.shape
    numbers = dims.ceil_divide(length, count)
    filled = b.pad(digits, [*[(0, 0)] * len(rows), (0, numbers * count - length)])
    terms = b.mul(b.reshape(filled, (*rows, numbers, count)), _powers(b, base, count, digits.dtype))
    return b.reduce("SUM", terms, [-1], keep_dims=False)


def _powers(b: Builder, base: int, count: int, dtype: DType) -> Value:
    return b.constant([base**place for place in range(count)], dtype)
