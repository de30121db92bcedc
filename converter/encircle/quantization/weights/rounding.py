"""--quantize float16, dynamic-int8 and int4: rounds the weights, and leaves their storage to `storage.py`."""

import math
from collections.abc import Container, Hashable, Iterator

import numpy as np

from encircle.errors import UnsupportedError
from encircle.ir.compact_weights import Codes, Halves, Ints, spread
from encircle.ir.constants import Constant
from encircle.ir.dtypes import FLOAT16, FLOAT32, INT8, Array
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.ir.operators import OPERATORS
from encircle.modes import Mode

BLOCK = 32
_SMALLEST_TABLE = 16384
"""Tables of fewer numbers hold coordinates and the like, rather than what was learned."""
_SLAB = 1 << 18
"""So many weights are worked on at a time, so that no second copy of a large tensor is made."""
_OUTPUT_AXES = {"CONV_3D": 4, "CONV_3D_TRANSPOSE": 3}


def round_weights(graph: Graph, mode: Mode, kept: Container[Origin] = ()) -> None:
    """Weights that two operators share are rounded once, and so stay shared. Integer weights stay as they are."""
    rounded: dict[Hashable, Value] = {}
    for op in graph.all_ops():
        weights, axis = weights_of(op) or (None, 0)
        if (
            weights is None
            or weights.constant is None
            or op.origin in kept
            or isinstance(weights.constant.compact, Codes)
        ):
            continue
        key = weights.constant.key, None if mode.weight_bits == 16 else axis
        if key not in rounded:
            compact = _rounded(op, weights.constant, axis, mode)
            rounded[key] = Value.holding(compact.widened()) if compact else weights
        op.replace_input(weights, rounded[key])


def weights_of(op: Op) -> tuple[Value, int] | None:
    """What `op` has learned, with the axis along which its channels lie."""
    axis, place, least = _OUTPUT_AXES.get(op.kind, OPERATORS[op.kind].channel_axis), 1, 1
    if op.kind == "GATHER":
        axis, place, least = op.attrs["axis"], 0, _SMALLEST_TABLE
    elif op.kind == "BATCH_MATMUL":
        axis = op.inputs[1].rank - 1 - op.attrs["adj_y"]
    if axis is None or not (weights := op.inputs[place]).constant or weights.dtype != FLOAT32:
        return None
    return (weights, axis) if math.prod(weights.constant.shape) >= least else None


def _rounded(op: Op, weights: Constant, axis: int, mode: Mode) -> Halves | Codes | None:
    if mode.weight_bits != 8 and _underflows_float16(weights.load()):  # The scales of blocks are float16 too.
        return to_channels(weights, axis) if mode.weight_bits == 4 else None
    if mode.weight_bits == 16:
        if halves := to_halves(weights):
            return halves
        raise UnsupportedError(f"{op.origin} has weights beyond float16; name it in --keep-float")
    if mode.weight_bits == 4 and len(weights.shape) == 2 and axis == 0 and weights.shape[1] >= BLOCK:
        return to_blocks(weights)
    return to_channels(weights, axis)


def _underflows_float16(numbers: Array) -> bool:
    smallest_normal = np.finfo(FLOAT16).smallest_normal
    return all(np.abs(numbers[rows]).max() < smallest_normal for rows in slabs(numbers))


def to_halves(weights: Constant) -> Halves | None:
    """None if a number would overflow."""
    numbers = weights.load()
    if any((np.isinf(_as_float16(numbers[rows])) != np.isinf(numbers[rows])).any() for rows in slabs(numbers)):
        return None
    return Halves(Constant.derived(FLOAT16, weights.shape, _as_float16, weights))


def to_channels(weights: Constant, axis: int) -> Codes | None:
    """int8 with a scale for each index of `axis`. None for numbers that are not finite, as a mask has them."""
    numbers, others = weights.load(), tuple(each for each in range(len(weights.shape)) if each != axis)
    largest = np.maximum(numbers.max(others, keepdims=True), -numbers.min(others, keepdims=True))
    block = tuple(1 if each == axis else size for each, size in enumerate(weights.shape))
    return _coded(weights, np.maximum(largest / 127, np.finfo(FLOAT32).tiny), block, 8)


def to_blocks(weights: Constant) -> Codes | None:
    """int4 in blocks along the rows of a matrix. The scales are positive, which spares LiteRT a correction."""
    numbers = weights.load()
    return _coded(weights, np.concatenate([block_scales(numbers[rows]) for rows in slabs(numbers)]), (1, BLOCK), 4)


def block_scales(rows: Array) -> Array:
    """Of a few scales that clip each block a little or not at all, the one with the least squared error."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(len(rows), -1, BLOCK)
    blocks = np.ascontiguousarray(blocks.transpose(2, 0, 1))  # NumPy reduces the first axis much faster
    whole = np.maximum(np.maximum(blocks.max(0) / 7, blocks.min(0) / -8), np.finfo(FLOAT32).tiny)
    shares, errors = np.array([1, 0.94, 0.88], FLOAT32), []
    with np.errstate(all="ignore"):
        for share in shares:
            steps = blocks / (whole * share)
            steps -= np.clip(np.rint(steps), -8, 7)
            errors.append(np.einsum("krb,krb->rb", steps, steps) * share**2)
    scales: Array = whole * shares[np.argmin(errors, 0)]
    return scales


def _coded(weights: Constant, scales: Array, block: Ints, bits: int) -> Codes | None:
    if not np.isfinite(scales).all():
        return None
    held = Constant.of(scales, FLOAT32)
    codes = Constant.derived(INT8, weights.shape, _nearest_codes, weights, held, block, bits)
    return Codes(codes, held, None, block, bits, rounds_input=True)


def _nearest_codes(numbers: Array, scales: Array, block: Ints, bits: int) -> Array:
    codes, limit = np.empty(numbers.shape, INT8), 2 ** (bits - 1)
    for rows in slabs(numbers):
        steps = spread(scales[rows] if len(scales) > 1 else scales, block, numbers[rows].shape)
        codes[rows] = np.clip(np.rint(numbers[rows] / steps), -limit, limit - 1)
    return codes


def _as_float16(numbers: Array) -> Array:
    with np.errstate(over="ignore"):
        return numbers.astype(FLOAT16)


def slabs(numbers: Array, size: int = _SLAB) -> Iterator[slice]:
    count = max(1, size * len(numbers) // numbers.size)
    return (slice(start, start + count) for start in range(0, len(numbers), count))
