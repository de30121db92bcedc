"""Lowers onnxruntime's operators with weights of few bits, and what its dynamic quantizer writes."""

from typing import Any

import numpy as np

from encircle.errors import InvalidModelError, invalid_unless, unsupported_unless
from encircle.frontend.lowering.domains.microsoft_attention import LIMITS
from encircle.frontend.lowering.domains.microsoft_fused import embed
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node, lower_as
from encircle.frontend.lowering.families.dynamic_quantization import FINER_ROUNDING, dynamic_weights, float_source
from encircle.frontend.lowering.families.quantize import dequantize
from encircle.frontend.lowering.helpers.arguments import fixed
from encircle.frontend.lowering.helpers.quantized_weights import compact_weights, is_quantized_constant, unpacked
from encircle.ir import FLOAT32, UINT8, Builder, Value
from encircle.ir.builder import axis_of

_CONSTANT = "the weights, their scales and their zero points are constants"
_INT8_ACCURACY = 4
"""This `accuracy_level` allows the input to be quantized to 8 bits."""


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
    """Multiply by block-quantized weights. `groups` names the block of each column if the columns were reordered."""
    invalid_unless(min(K, N, block_size) > 0 and 1 < bits <= 8, "K, N, block_size or bits is out of range")
    unsupported_unless(not weight_prepacked, "weight_prepacked is not supported: it lays the weights out for one GPU")
    known = all(each is None or each.is_constant for each in (packed, scales, zero_points, groups))
    unsupported_unless(known, "its weights, scales or zero points are not constant")
    count = -(-K // block_size)
    codes, scales = unpacked(_rows(b, packed, N), bits, K), _rows(b, scales, N)
    zero_points = _rows(b, zero_points, N) if zero_points else b.constant(2 ** (bits - 1), FLOAT32)
    if zero_points.dtype == UINT8:
        zero_points = unpacked(zero_points, bits, count)
    if groups and not np.array_equal(groups.array.ravel()[:K], np.arange(K) // block_size):
        blocks = groups.array.ravel()[:K]
        invalid_unless(len(blocks) == K and 0 <= blocks.min() <= blocks.max() < count, "g_idx names no blocks")
        order = np.argsort(blocks, kind="stable")
        if np.array_equal(blocks[order], np.arange(K) // block_size):
            x, codes = b.gather(x, order, -1), b.gather(codes, order, 1)
        else:
            scales, block_size = b.gather(scales, blocks, 1), 1
            zero_points = b.gather(zero_points, blocks, 1) if zero_points.rank else zero_points
    rounds_input = accuracy_level == _INT8_ACCURACY
    weights = compact_weights(b, codes, scales, zero_points, 1, block_size, bits=bits, rounds_input=rounds_input)
    y = lower_as(b, node, "MatMul", x, b.transpose(weights, (1, 0)))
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
    """Gather from a block-quantized table.

    Bytes hold unsigned values packed along the last axis, centred by default.
    """
    unsupported_unless(is_quantized_constant(table, scales, zero_points), "its table is no constant matrix of integers")
    invalid_unless(block_size > 0 and bits in (2, 4, 8) and scales.rank, "block_size, bits or the scales do not fit")
    axis, is_packed = axis_of(quantize_axis, table.rank), table.dtype == UINT8
    if is_packed:
        width, count = fixed([table.shape[-1], scales.shape[-1]], "the size of the table")
        table = unpacked(table, bits, width * 8 // bits)
        zero_points = unpacked(zero_points, bits, count) if zero_points else b.constant(2 ** (bits - 1), FLOAT32)
    weights = compact_weights(b, table, scales, zero_points, axis, block_size, bits=bits if is_packed else None)
    return lower_as(b, node, "Gather", weights, indices, axis=gather_axis)


@lowering("com.microsoft::QAttention", limits=LIMITS)
def quantized_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    zero_point: Value | None = None,
    past: Value | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> tuple[Value | None, ...]:
    if real := float_source(node, x, x_scale, x_zero):
        matrix = dynamic_weights(b, weights, weight_scale, zero_point, -1, node)
    else:
        real, matrix = dequantize(b, x, x_scale, x_zero), dequantize(b, weights, weight_scale, zero_point, axis=-1)
    return Node("com.microsoft::Attention", node.outputs, node.scope).lower(
        b, [real, matrix, bias, mask, past], attributes
    )


@lowering("com.microsoft::QEmbedLayerNormalization")
def quantized_embed(
    b: Builder, input_ids: Value, segment_ids: Value | None, *rest: Value | None, epsilon: float = 1e-12
) -> tuple[Value, Value]:
    """Lower the quantized embedding.

    `rest` is three tables, gamma, beta, the mask, five scales and five zero points.
    """
    invalid_unless(len(rest) == 16, "it has {} inputs, not 18", len(rest) + 2)
    words, position_table, segments, gamma, beta = (
        _real(b, *parts) for parts in zip(rest[:5], rest[6:11], rest[11:], strict=True)
    )
    if not (words and position_table and gamma and beta):
        raise InvalidModelError("a table, gamma, beta or one of their scales is missing")
    return embed(b, input_ids, segment_ids, words, position_table, segments, gamma, beta, rest[5], epsilon=epsilon)[:2]


def _real(b: Builder, codes: Value | None, scale: Value | None, zero_point: Value | None) -> Value | None:
    if not (codes and scale):
        return None
    if is_quantized_constant(codes, scale, zero_point):
        return compact_weights(b, codes, scale, zero_point, 0)
    return dequantize(b, codes, scale, zero_point)


@lowering("com.microsoft::DynamicQuantizeLSTM", limits="the weights are constant")
def quantized_lstm(
    b: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    *rest: Value | None,
    node: Node,
    hidden_size: int,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    input_forget: int = 0,
) -> tuple[Value | None, ...]:
    """Lower the quantized LSTM. `rest` is LSTM's five optional inputs, then the scale and zero point of each matrix."""
    invalid_unless(len(rest) == 9, "it has {} inputs, not 12", len(rest) + 3)
    b.note(FINER_ROUNDING)
    matrices = _gates(b, weights, *rest[5:7]), _gates(b, recurrence, *rest[7:])
    functions = {"activation_alpha": activation_alpha, "activation_beta": activation_beta, "activations": activations}
    attributes = {"clip": clip, "direction": direction, "hidden_size": hidden_size, "input_forget": input_forget}
    return Node("LSTM", node.outputs, node.scope).lower(b, [x, *matrices, *rest[:5]], functions | attributes)


def _gates(b: Builder, codes: Value, scale: Value | None, zero_point: Value | None) -> Value:
    """Dequantize [directions, inputs, gates] into LSTM's layout, with each row of the result as one block."""
    invalid_unless(scale and zero_point and codes.rank == 3, "its weights lack an axis, a scale or a zero point")
    assert scale and zero_point
    unsupported_unless(is_quantized_constant(codes, scale, zero_point), "its weights must be constant and of 8 bits")
    directions, depth, gates = fixed(codes.shape, "the shape of the weights")
    scale, zero_point = (
        b.broadcast_to(b.reshape(each, (directions, each.size // directions, 1)), (directions, gates, 1))
        for each in (scale, zero_point)
    )
    return compact_weights(b, b.transpose(codes, (0, 2, 1)), scale, zero_point, 2, depth, rounds_input=True)
