"""Chooses the scales of weights and rounds them to nearest, for every mode and every pass that needs it.

The results are lazy: the integers are computed from the floats when they are loaded.
"""

from collections.abc import Iterator

import numpy as np

from encircle.ir import FLOAT16, FLOAT32, INT8, INT16, Array, Constant, DType
from encircle.ir.compact_weights import Codes, Halves, Ints, spread
from encircle.quantization.heuristics import INT4_CLIPPING_RATIOS

BLOCK = 32
"""So many int4 weights along a row share a scale."""
INT8_MAX = 127
"""Kernels need int8 weights to be symmetric, so scales leave -128 unused."""
_CHUNK = 2**18
"""So many weights are worked on at a time, so that no second copy of a large tensor is made."""
_TINY = np.finfo(FLOAT32).tiny


def nearest_integers(values: Array, bits: int) -> Array:
    """Round to the nearest signed integers of this many bits, with saturation. The result still has a float type."""
    limit = 2 ** (bits - 1)
    rounded: Array = np.rint(values).clip(-limit, limit - 1)
    return rounded


def int8_scales(weights: Array, axis: int | None) -> Array:
    """Return the least float64 scales that clip no weight: one for each index of `axis`, or one in all."""
    others = tuple(each for each in range(weights.ndim) if each != axis)
    return np.ravel(np.maximum(weights.max(others), -weights.min(others))).astype(np.float64) / INT8_MAX


def to_int8(weights: Constant, scales: Array, axis: int) -> Codes:
    """Round to int8 with these scales: one for each index of `axis`, or one in all."""
    return _along_axis(weights, scales, axis, 8)


def to_int16(weights: Constant, scales: Array, axis: int) -> Codes:
    """Round to int16 with these scales: one for each index of `axis`, or one in all."""
    return _along_axis(weights, scales, axis, 16)


def _along_axis(weights: Constant, scales: Array, axis: int, bits: int) -> Codes:
    shape, block = [1] * len(weights.shape), list(weights.shape)
    if len(scales) == weights.shape[axis]:
        shape[axis], block[axis] = len(scales), 1
    return _to_codes(weights, scales.reshape(shape), tuple(block), bits)


def to_channels(weights: Constant, axis: int) -> Codes | None:
    """Round to int8 with a scale for each index of `axis`. Return None if a weight is not finite, as in a mask."""
    scales = np.maximum(int8_scales(weights.load(), axis), _TINY)
    return to_int8(weights, scales, axis) if np.isfinite(scales).all() else None


def to_blocks(weights: Constant) -> Codes | None:
    """Round a matrix to int4, in blocks along its rows. Return None if a weight is not finite."""
    numbers = weights.load()
    scales = np.concatenate([_block_scales(numbers[rows]) for rows in row_chunks(numbers)])
    return _to_codes(weights, scales, (1, BLOCK), 4) if np.isfinite(scales).all() else None


def to_halves(weights: Constant) -> Halves | None:
    """Round to float16. Return None if a weight would overflow."""
    numbers = weights.load()
    if any((np.isinf(as_float16(numbers[rows])) != np.isinf(numbers[rows])).any() for rows in row_chunks(numbers)):
        return None
    return Halves(Constant.derived(FLOAT16, weights.shape, as_float16, weights))


def as_float16(numbers: Array) -> Array:
    with np.errstate(over="ignore"):
        return numbers.astype(FLOAT16)


def row_chunks(numbers: Array, size: int = _CHUNK) -> Iterator[slice]:
    """Yield slices of the first axis that hold about `size` elements each."""
    count = max(1, size * len(numbers) // numbers.size)
    return (slice(start, start + count) for start in range(0, len(numbers), count))


def _block_scales(rows: Array) -> Array:
    """Return each block's scale of least squared error among a few. It is positive, which spares LiteRT an offset."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(len(rows), -1, BLOCK)
    blocks = np.ascontiguousarray(blocks.transpose(2, 0, 1))  # NumPy reduces the first axis much faster.
    unclipped = np.maximum(np.maximum(blocks.max(0) / 7, blocks.min(0) / -8), _TINY)
    ratios, squared_errors = np.array(INT4_CLIPPING_RATIOS, FLOAT32), []
    with np.errstate(all="ignore"):
        for ratio in ratios:
            errors = blocks / (unclipped * ratio)
            errors -= nearest_integers(errors, 4)
            squared_errors.append(np.einsum("krb,krb->rb", errors, errors) * ratio**2)
    scales: Array = unclipped * ratios[np.argmin(squared_errors, 0)]
    return scales


def _to_codes(weights: Constant, scales: Array, block: Ints, bits: int) -> Codes:
    stored_scales = Constant.of(scales, FLOAT32)
    codes = Constant.derived(_type_of(bits), weights.shape, _nearest_codes, weights, stored_scales, block, bits)
    return Codes(codes, stored_scales, None, block, bits, rounds_input=True)


def _type_of(bits: int) -> DType:
    return INT16 if bits > 8 else INT8


def _nearest_codes(numbers: Array, scales: Array, block: Ints, bits: int) -> Array:
    codes = np.empty(numbers.shape, _type_of(bits))
    for rows in row_chunks(numbers):
        of_rows = scales[rows] if len(scales) > 1 else scales
        codes[rows] = nearest_integers(numbers[rows] / spread(of_rows, block, numbers[rows].shape), bits)
    return codes
