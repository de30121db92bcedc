"""Weights of few bits, with a scale for each block."""

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir.builder import Builder, axis_of
from encircle.ir.dtypes import FLOAT32, UINT8
from encircle.ir.graph import Value
from encircle.lowering.arguments import fixed
from encircle.lowering.families.qlinear import in_float
from encircle.lowering.registry import lowering
from encircle.lowering.scope import Node
from encircle.lowering.small_weights import are_codes, coded_weights, unpacked

_CONSTANT = "the weights, their scales and their zero points are constants"
_INT8_ACCURACY = 4
"""The `accuracy_level` that lets the input be rounded to 8 bits."""


@lowering("com.microsoft::MatMulNBits", limits=_CONSTANT)
def matmul(
    b: Builder,
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
    node: Node,
) -> Value:
    """`groups` names the block of each column, for weights whose columns were rounded in another order."""
    invalid_unless(min(K, N, block_size) > 0 and 1 < bits <= 8, "K, N, block_size or bits is out of range")
    unsupported_unless(not weight_prepacked, "weight_prepacked is not supported: it lays the weights out for one GPU")
    known = all(each is None or each.is_constant for each in (packed, scales, zero_points, groups))
    unsupported_unless(known, "its weights, scales or zero points are not constant")
    count = -(-K // block_size)
    codes, scales = unpacked(_rows(b, packed, N), bits, K), _rows(b, scales, N)
    zero_points = _rows(b, zero_points, N) if zero_points else b.constant(2 ** (bits - 1), FLOAT32)
    if zero_points.dtype == UINT8:
        zero_points = unpacked(zero_points, bits, count)
    if groups and not np.array_equal(places := groups.array.ravel()[:K], in_order := np.arange(K) // block_size):
        invalid_unless(len(places) == K and 0 <= places.min() <= places.max() < count, "g_idx names no blocks")
        order = np.argsort(places, kind="stable")
        if np.array_equal(places[order], in_order):
            x, codes = b.gather(x, order, -1), b.gather(codes, order, 1)
        else:
            scales, block_size = b.gather(scales, places, 1), 1
            zero_points = b.gather(zero_points, places, 1) if zero_points.rank else zero_points
    rounds_input = accuracy_level == _INT8_ACCURACY
    weights = coded_weights(b, codes, scales, zero_points, 1, block_size, bits=bits, rounds_input=rounds_input)
    y = in_float(b, node, "MatMul", x, b.transpose(weights, (1, 0)))
    return b.add(y, bias) if bias else y


def _rows(b: Builder, x: Value, count: int) -> Value:
    [size] = fixed([x.size], "the number of weights")
    invalid_unless(size and size % count == 0, "{} does not have {} rows", x, count)
    return b.reshape(x, (count, size // count))


@lowering("com.microsoft::GatherBlockQuantized", limits=_CONSTANT)
def gather(
    b: Builder,
    table: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
    node: Node,
) -> Value:
    """Bytes hold unsigned codes, packed along the last axis, whose zero point is by default the middle."""
    unsupported_unless(are_codes(table, scales, zero_points), "its table is no constant matrix of integers")
    invalid_unless(block_size > 0 and bits in (2, 4, 8) and scales.rank, "block_size, bits or the scales do not fit")
    axis, is_packed = axis_of(quantize_axis, table.rank), table.dtype == UINT8
    if is_packed:
        width, count = fixed([table.shape[-1], scales.shape[-1]], "the size of the table")
        table = unpacked(table, bits, width * 8 // bits)
        zero_points = unpacked(zero_points, bits, count) if zero_points else b.constant(2 ** (bits - 1), FLOAT32)
    weights = coded_weights(b, table, scales, zero_points, axis, block_size, bits=bits if is_packed else None)
    return in_float(b, node, "Gather", weights, indices, axis=gather_axis)
