"""Packs integer weights into the forms that hybrid kernels read.

No form has zero points, so a packing also says what must be multiplied and added after the kernel.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from encircle.ir import FLOAT16, FLOAT32, INT8, Array, Constant, DType, Quantization, Value
from encircle.ir.compact_weights import Codes
from encircle.ir.graph import Blocks
from encircle.quantization.qparams import quantized_constant
from encircle.quantization.weights.rounding import as_float16

INT4: DType = np.dtype(ml_dtypes.int4)
_LITERT_BLOCKS = (256, 128, 64, 32)
"""XNNPACK takes these block sizes. LiteRT's own kernel also takes 16, but is 200 times slower."""
_GGML_BLOCK = 32
_TINY = np.finfo(FLOAT32).tiny


class Packing(NamedTuple):
    """Says that real = weights * factors + offsets. Weights in blocks are padded to a whole number of blocks."""

    weights: Value
    factors: Constant | None = None
    """There is one factor for each output channel."""
    offsets: Constant | None = None
    """The shape is [output channels, blocks], where the blocks divide a row of the weights equally."""


def packings_of(given: Codes, axis: int, listed: tuple[str, ...]) -> Iterator[Packing]:
    """Yield the weights in each `listed` form that needs no new rounding, best first. `axis` has the channels."""
    for name, form in _FORMS.items():
        if name in listed and (packing := form(given, axis)):
            yield packing


def _int4_blocks(given: Codes, axis: int) -> Packing | None:
    """Pack int4 blocks for LiteRT, whose scales must be positive.

    For a negative scale s, s * c is |s| * (~c + 1). Unlike -c, ~c always fits in four bits.
    """
    size = _block_size(given, axis, _LITERT_BLOCKS)
    if given.bits > 4 or not size:
        return None
    scales, zero_points = _by_block(given, size)
    signs = Constant.derived(INT8, scales.shape, _signs, scales)
    shape = (scales.shape[0], scales.shape[1] * size)
    codes = Constant.derived(INT4, shape, _with_positive_scales, given.codes, signs, size)
    magnitudes = Constant.derived(FLOAT16, scales.shape, _positive_halves, scales)
    has_offsets = _has_zero_points(given) or (given.scales.load() < 0).any()
    offsets = Constant.derived(FLOAT32, scales.shape, _offsets, scales, zero_points, True) if has_offsets else None
    return Packing(quantized_constant(codes, Quantization((), (), blocks=Blocks(size, magnitudes))), offsets=offsets)


def _ggml(dtype: DType, bits: int) -> Callable[[Codes, int], Packing | None]:
    def form(given: Codes, axis: int) -> Packing | None:
        size = _block_size(given, axis, (_GGML_BLOCK,))
        if given.bits > bits or not size:
            return None
        scales, zero_points = _by_block(given, size)
        codes = Constant.derived(dtype, (scales.shape[0], scales.shape[1] * size), _padded, given.codes, size, dtype)
        blocks = Blocks(size, Constant.derived(FLOAT16, scales.shape, as_float16, scales), ggml=True)
        offsets = Constant.derived(FLOAT32, scales.shape, _offsets, scales, zero_points, False)
        weights = quantized_constant(codes, Quantization((), (), blocks=blocks))
        return Packing(weights, offsets=offsets if _has_zero_points(given) else None)

    return form


def _int8_channels(given: Codes, axis: int) -> Packing | None:
    if not has_channel_scales(given, axis) or not ((scales := _by_channel(given.scales, given, axis)) >= _TINY).all():
        return None
    quantization = Quantization(tuple(scales.tolist()), (0,) * len(scales), axis)
    return Packing(quantized_constant(bytes_of(given), quantization), offsets=_channel_offsets(given, axis))


def _int8(given: Codes, axis: int) -> Packing | None:
    """Pack int8 for a kernel with one scale. The scales of the channels then multiply its result."""
    if not has_channel_scales(given, axis):
        return None
    scales, offsets = _by_channel(given.scales, given, axis), _channel_offsets(given, axis)
    if scales.min() == scales.max() >= _TINY:
        return Packing(quantized_constant(bytes_of(given), Quantization((scales.item(0),), (0,))), offsets=offsets)
    return Packing(quantized_constant(bytes_of(given), Quantization((1.0,), (0,))), Constant.of(scales), offsets)


_FORMS = {
    "int4_blocks": _int4_blocks,
    "ggml_q4_0": _ggml(INT4, 4),
    "int8_channels": _int8_channels,
    "ggml_q8_0": _ggml(INT8, 8),
    "int8": _int8,
}


def has_channel_scales(given: Codes, axis: int) -> bool:
    return not given.axes or (given.axes == (axis,) and given.block[axis] == 1)


def bytes_of(given: Codes) -> Constant:
    """Return the int8 weights, with -127 for -128 where that noise is allowed: LiteRT's own kernels negate weights."""
    return Constant.derived(INT8, given.codes.shape, _negatable, given.codes) if given.rounds_input else given.codes


def _negatable(codes: Array) -> Array:
    negatable: Array = np.maximum(codes, -127)
    return negatable


def quantization_of(given: Codes, axis: int) -> Quantization | None:
    """Return per-channel parameters for DEQUANTIZE, or None unless scales are positive and zero points are int8."""
    scales = given.scales.load().ravel()
    zero_points = given.zero_points.load().ravel() if given.zero_points else np.zeros_like(scales)
    whole = np.clip(np.rint(zero_points), -128, 127)
    if not ((whole == zero_points) & (scales >= _TINY)).all():
        return None
    return Quantization(tuple(scales.tolist()), tuple(map(int, whole)), axis if given.axes else None)


def _has_zero_points(given: Codes) -> bool:
    return bool(given.zero_points and given.zero_points.load().any())


def _by_channel(parameters: Constant, given: Codes, axis: int) -> Array:
    return np.broadcast_to(parameters.load().ravel(), given.codes.shape[axis])


def _channel_offsets(given: Codes, axis: int) -> Constant | None:
    if not given.zero_points or not _has_zero_points(given):
        return None
    return Constant.of((-_by_channel(given.scales, given, axis) * _by_channel(given.zero_points, given, axis))[:, None])


def _block_size(given: Codes, axis: int, sizes: tuple[int, ...]) -> int | None:
    """Return the first of `sizes` that divides the source's blocks, for a matrix whose scales fit float16."""
    if len(given.block) != 2 or axis != 0:
        return None
    scales = given.scales.load()
    if not np.abs(as_float16(scales) - scales).max() <= 2**-10 * np.abs(scales).max():
        return None
    length = given.block[1] if 1 in given.axes else given.codes.shape[1] + -given.codes.shape[1] % sizes[-1]
    return next((size for size in sizes if length % size == 0), None)


def _by_block(given: Codes, size: int) -> tuple[Constant, Constant | None]:
    """Return the scale and the zero point for each block of `size` in each row."""
    shape = given.codes.shape[0], -(-given.codes.shape[1] // size)

    def repeated(parameters: Constant) -> Constant:
        return Constant.derived(FLOAT32, shape, _repeated, parameters, given.block, shape, size)

    return repeated(given.scales), given.zero_points and repeated(given.zero_points)


def _repeated(parameters: Array, block: tuple[int, int], shape: tuple[int, int], size: int) -> Array:
    rows, columns = np.arange(shape[0]) // block[0], np.arange(shape[1]) * size // block[1]
    return parameters.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def _positive_halves(scales: Array) -> Array:
    positive: Array = np.maximum(np.abs(as_float16(scales)), np.finfo(FLOAT16).smallest_subnormal)
    return positive


def _signs(scales: Array) -> Array:
    signs: Array = np.sign(as_float16(scales)).astype(INT8)
    return signs


def _offsets(scales: Array, zero_points: Array | None, inverts_codes: bool) -> Array:
    """Return what the zero points add to each weight. With `inverts_codes`, negative scales add one scale more."""
    shifts = np.where(scales < 0, int(inverts_codes), 0)
    if zero_points is not None:
        shifts = shifts.astype(zero_points.dtype) + zero_points
    offsets: Array = (-as_float16(scales).astype(FLOAT32) * shifts).astype(FLOAT32)
    return offsets


def _padded(codes: Array, size: int, dtype: DType) -> Array:
    padded = np.zeros((len(codes), codes.shape[1] + -codes.shape[1] % size), INT8)
    padded[:, : codes.shape[1]] = codes
    if dtype == INT4:
        padded &= 15
    return padded.view(dtype)


def _with_positive_scales(codes: Array, signs: Array, size: int) -> Array:
    """Return int4 codes that are inverted where the scale is negative, and 0 where it is 0."""
    blocks = _padded(codes, size, INT8).reshape(*signs.shape, size)
    blocks ^= -(signs < 0).astype(INT8)[..., None]
    blocks &= 15 * (signs != 0).astype(INT8)[..., None]
    return blocks.reshape(len(codes), -1).view(INT4)
