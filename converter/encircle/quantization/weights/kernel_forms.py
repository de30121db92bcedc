"""Codes in each form that a kernel reads, with what must be added around it since no form has zero points."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from encircle.ir.compact_weights import Codes
from encircle.ir.constants import Constant
from encircle.ir.dtypes import FLOAT16, FLOAT32, INT8, Array, DType
from encircle.ir.graph import Blocks, Quantization, Value

INT4: DType = np.dtype(ml_dtypes.int4)
_LITERT_BLOCKS = (256, 128, 64, 32)
"""XNNPACK takes these. LiteRT's own kernel also takes 16, and is 200 times slower."""
_GGML_BLOCK = 32
_TINY = np.finfo(FLOAT32).tiny


class Stored(NamedTuple):
    """real = weights * factors + offsets. Weights in blocks are padded to a whole number of them."""

    weights: Value
    factors: Constant | None = None
    """One for each channel."""
    offsets: Constant | None = None
    """A matrix with a number for each of the equally long runs into which it divides a row of the weights."""


def forms_of(given: Codes, axis: int, listed: tuple[str, ...]) -> Iterator[Stored]:
    """Those of the `listed` forms that hold the codes as they are, best first. Channels lie along `axis`."""
    for name, form in _FORMS.items():
        if name in listed and (stored := form(given, axis)):
            yield stored


def _int4_blocks(given: Codes, axis: int) -> Stored | None:
    """Scales must be positive. s * c is |s| * (~c + 1) for a negative s, and ~c has four bits where -c has not."""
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
    return Stored(_quantized(codes, Quantization((), (), blocks=Blocks(size, magnitudes))), offsets=offsets)


def _ggml(dtype: DType, bits: int) -> Callable[[Codes, int], Stored | None]:
    def form(given: Codes, axis: int) -> Stored | None:
        size = _block_size(given, axis, (_GGML_BLOCK,))
        if given.bits > bits or not size:
            return None
        scales, zero_points = _by_block(given, size)
        codes = Constant.derived(dtype, (scales.shape[0], scales.shape[1] * size), _padded, given.codes, size, dtype)
        blocks = Blocks(size, Constant.derived(FLOAT16, scales.shape, _halves, scales), ggml=True)
        offsets = Constant.derived(FLOAT32, scales.shape, _offsets, scales, zero_points, False)
        weights = _quantized(codes, Quantization((), (), blocks=blocks))
        return Stored(weights, offsets=offsets if _has_zero_points(given) else None)

    return form


def _int8_channels(given: Codes, axis: int) -> Stored | None:
    if not has_channel_scales(given, axis) or not ((scales := _by_channel(given.scales, given, axis)) >= _TINY).all():
        return None
    quantization = Quantization(tuple(scales.tolist()), (0,) * len(scales), axis)
    return Stored(_quantized(bytes_of(given), quantization), offsets=_channel_offsets(given, axis))


def _int8(given: Codes, axis: int) -> Stored | None:
    """The kernel has one scale, so those of the channels multiply its result."""
    if not has_channel_scales(given, axis):
        return None
    scales, offsets = _by_channel(given.scales, given, axis), _channel_offsets(given, axis)
    if scales.min() == scales.max() >= _TINY:
        return Stored(_quantized(bytes_of(given), Quantization((scales.item(0),), (0,))), offsets=offsets)
    return Stored(_quantized(bytes_of(given), Quantization((1.0,), (0,))), Constant.of(scales), offsets)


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
    """LiteRT's own kernels negate weights, which fails for -128. Where that much noise is allowed, it becomes -127."""
    return Constant.derived(INT8, given.codes.shape, _negatable, given.codes) if given.rounds_input else given.codes


def _negatable(codes: Array) -> Array:
    negatable: Array = np.maximum(codes, -127)
    return negatable


def quantization_of(given: Codes, axis: int) -> Quantization | None:
    """For DEQUANTIZE, which takes positive scales and whole zero points. `given` has channel scales."""
    scales = given.scales.load().ravel()
    zero_points = given.zero_points.load().ravel() if given.zero_points else np.zeros_like(scales)
    whole = np.clip(np.rint(zero_points), -128, 127)
    if not ((whole == zero_points) & (scales >= _TINY)).all():
        return None
    return Quantization(tuple(scales.tolist()), tuple(map(int, whole)), axis if given.axes else None)


def _has_zero_points(given: Codes) -> bool:
    return bool(given.zero_points and given.zero_points.load().any())


def _quantized(codes: Constant, quantization: Quantization) -> Value:
    value = Value.holding(codes)
    value.quantization = quantization
    return value


def _by_channel(parameters: Constant, given: Codes, axis: int) -> Array:
    return np.broadcast_to(parameters.load().ravel(), given.codes.shape[axis])


def _channel_offsets(given: Codes, axis: int) -> Constant | None:
    if not given.zero_points or not _has_zero_points(given):
        return None
    return Constant.of((-_by_channel(given.scales, given, axis) * _by_channel(given.zero_points, given, axis))[:, None])


def _block_size(given: Codes, axis: int, sizes: tuple[int, ...]) -> int | None:
    """The largest that lies within the source's blocks, for a matrix whose scales survive as float16."""
    if len(given.block) != 2 or axis != 0:
        return None
    scales = given.scales.load()
    if not np.abs(_halves(scales) - scales).max() <= 2**-10 * np.abs(scales).max():
        return None
    length = given.block[1] if 1 in given.axes else given.codes.shape[1] + -given.codes.shape[1] % sizes[-1]
    return next((size for size in sizes if length % size == 0), None)


def _by_block(given: Codes, size: int) -> tuple[Constant, Constant | None]:
    """The scale and the zero point for each run of `size` in each row."""
    shape = given.codes.shape[0], -(-given.codes.shape[1] // size)

    def repeated(parameters: Constant) -> Constant:
        return Constant.derived(FLOAT32, shape, _repeated, parameters, given.block, shape, size)

    return repeated(given.scales), given.zero_points and repeated(given.zero_points)


def _repeated(parameters: Array, block: tuple[int, int], shape: tuple[int, int], size: int) -> Array:
    rows, columns = np.arange(shape[0]) // block[0], np.arange(shape[1]) * size // block[1]
    return parameters.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def _halves(scales: Array) -> Array:
    with np.errstate(over="ignore"):
        return scales.astype(FLOAT16)


def _positive_halves(scales: Array) -> Array:
    positive: Array = np.maximum(np.abs(_halves(scales)), np.finfo(FLOAT16).smallest_subnormal)
    return positive


def _signs(scales: Array) -> Array:
    signs: Array = np.sign(_halves(scales)).astype(INT8)
    return signs


def _offsets(scales: Array, zero_points: Array | None, flips: bool) -> Array:
    steps = (flips & (scales < 0)) + (0 if zero_points is None else zero_points)
    offsets: Array = (-_halves(scales).astype(FLOAT32) * steps).astype(FLOAT32)
    return offsets


def _padded(codes: Array, size: int, dtype: DType) -> Array:
    padded = np.zeros((len(codes), codes.shape[1] + -codes.shape[1] % size), INT8)
    padded[:, : codes.shape[1]] = codes
    if dtype == INT4:
        padded &= 15
    return padded.view(dtype)


def _with_positive_scales(codes: Array, signs: Array, size: int) -> Array:
    """A block whose scale is 0 gets the least one, and codes of 0."""
    blocks = _padded(codes, size, INT8).reshape(*signs.shape, size)
    blocks ^= -(signs < 0).astype(INT8)[..., None]
    blocks &= 15 * (signs != 0).astype(INT8)[..., None]
    return blocks.reshape(len(codes), -1).view(INT4)
