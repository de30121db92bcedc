"""Keeps quantized weights of 8 bits or fewer as compact constants, which are dequantized only when they are read."""

import numpy as np

from encircle.errors import invalid_unless
from encircle.ir import FLOAT32, INT8, UINT8, Array, Builder, Constant, Value
from encircle.ir.compact_weights import Codes
from encircle.ir.operators.table import replaced
from encircle.ir.quantize_in_float import limits

COARSE_BITS = 4
"""Weights of at most this many bits are far noisier than an input that a kernel quantizes to 8."""
_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}


def is_quantized_constant(codes: Value, *parameters: Value | None) -> bool:
    known = all(each is None or each.is_constant for each in (codes, *parameters))
    return known and codes.dtype.name in _BITS and codes.rank > 1 and codes.size != 0


def compact_weights(
    b: Builder,
    codes: Value,
    scale: Value,
    zero_point: Value | None,
    axis: int,
    block_size: int = 0,
    *,
    bits: int | None = None,
    rounds_input: bool = False,
) -> Value:
    """Dequantize `codes`, for which `is_quantized_constant` holds, to a compact constant.

    Give `bits` if they came packed in bytes.
    """
    assert codes.constant
    shape, bits = codes.constant.shape, bits or _BITS[codes.dtype.name]
    middle = 0 if limits(codes.dtype)[0] else 2 ** (bits - 1)
    block, counts = shape, (1,) * codes.rank
    if block_size:
        block = replaced((1,) * codes.rank, axis, block_size)  # type: ignore[assignment]
        counts = tuple(-(-size // length) for size, length in zip(shape, block, strict=True))
    elif scale.size != 1 or (zero_point and zero_point.size != 1):
        block, counts = replaced(shape, axis, 1), replaced(counts, axis, shape[axis])  # type: ignore[assignment]

    def laid_out(parameter: Value, less: int) -> Constant:
        fits = parameter.size == 1 or parameter.shape == (counts if block_size else (shape[axis],))
        invalid_unless(
            fits, "scales or zero points of shape {} do not fit axis {} of {}", list(parameter.shape), axis, codes
        )
        return Constant.derived(FLOAT32, counts, _laid_out, parameter.constant, counts, less)

    has_zero_points = zero_point.scalar != middle if zero_point else middle != 0
    zero_points = laid_out(zero_point or b.constant(0, FLOAT32), middle) if has_zero_points else None
    signed = Constant.derived(INT8, shape, _signed, codes.constant, middle)
    weights = Codes(signed, laid_out(scale, 0), zero_points, block, bits, rounds_input or bits <= COARSE_BITS).widened()
    # Small weights stay floats, which are exact and cost next to nothing.
    if weights.small and not rounds_input and (block_size or bits < 8):
        weights.compact = None
    return Value.holding(weights)


def _laid_out(parameters: Array, counts: tuple[int, ...], less: int) -> Array:
    numbers = parameters.astype(FLOAT32, copy=False).reshape(counts if parameters.size > 1 else ())
    return np.broadcast_to(numbers - less if less else numbers, counts)


def _signed(codes: Array, middle: int) -> Array:
    if not middle:
        return codes.astype(INT8, copy=False)
    signed: Array = (codes.astype(UINT8, copy=False) - np.uint8(middle)).view(INT8)
    return signed


def unpacked(packed: Value, bits: int, length: int) -> Value:
    """Return the first `length` unsigned numbers of `bits` bits in each row of bytes, lowest bits first."""
    assert packed.constant
    *rows, width = packed.constant.shape
    invalid_unless(packed.dtype == UINT8, "packed numbers are {}, not uint8", packed.dtype)
    invalid_unless(length * bits <= 8 * width, "{} bytes do not hold {} numbers of {} bits", width, length, bits)
    return Value.holding(Constant.derived(UINT8, (*rows, length), _unpacked, packed.constant, bits, length))


def _unpacked(packed: Array, bits: int, length: int) -> Array:
    rows = packed.shape[:-1]
    if 8 % bits:
        digits = np.unpackbits(packed, -1, length * bits, "little").reshape(*rows, length, bits)
        return np.packbits(digits, -1, "little")[..., 0]
    numbers = np.empty((*packed.shape, 8 // bits), UINT8)
    for index in range(8 // bits):
        numbers[..., index] = (packed >> (index * bits)) & (2**bits - 1)
    return numbers.reshape(*rows, -1)[..., :length]
