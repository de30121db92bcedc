"""What onnxruntime's dynamic quantizer makes of fused embeddings, attention and LSTM."""

from typing import Any

from encircle.errors import InvalidModelError, invalid_unless, unsupported_unless
from encircle.ir.builder import Builder
from encircle.ir.graph import Value
from encircle.lowering.arguments import fixed
from encircle.lowering.domains.microsoft.attention import LIMITS
from encircle.lowering.domains.microsoft.normalization import embed
from encircle.lowering.families.dynamic_products import FINER_ROUNDING, dynamic_weights
from encircle.lowering.families.quantize import dequantize, unrounded
from encircle.lowering.registry import lowering
from encircle.lowering.scope import Node
from encircle.lowering.small_weights import are_codes, coded_weights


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
    if real := unrounded(node, x, x_scale, x_zero):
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
    """`rest` are three tables, gamma and beta, then the mask, then the five scales and the five zero points."""
    invalid_unless(len(rest) == 16, "it has {} inputs, not 18", len(rest) + 2)
    words, places, segments, gamma, beta = (
        _real(b, *parts) for parts in zip(rest[:5], rest[6:11], rest[11:], strict=True)
    )
    if not (words and places and gamma and beta):
        raise InvalidModelError("a table, gamma, beta or one of their scales is missing")
    return embed(b, input_ids, segment_ids, words, places, segments, gamma, beta, rest[5], epsilon=epsilon)[:2]


def _real(b: Builder, codes: Value | None, scale: Value | None, zero_point: Value | None) -> Value | None:
    if not (codes and scale):
        return None
    if are_codes(codes, scale, zero_point):
        return coded_weights(b, codes, scale, zero_point, 0)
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
    """`rest` are LSTM's five optional inputs, then the scale and zero point of each of the two matrices."""
    invalid_unless(len(rest) == 9, "it has {} inputs, not 12", len(rest) + 3)
    b.note(FINER_ROUNDING)
    matrices = _gates(b, weights, *rest[5:7]), _gates(b, recurrence, *rest[7:])
    attributes = {"activation_alpha": activation_alpha, "activation_beta": activation_beta, "activations": activations}
    settings = {"clip": clip, "direction": direction, "hidden_size": hidden_size, "input_forget": input_forget}
    return Node("LSTM", node.outputs, node.scope).lower(b, [x, *matrices, *rest[:5]], attributes | settings)


def _gates(b: Builder, codes: Value, scale: Value | None, zero_point: Value | None) -> Value:
    """From [directions, inputs, gates] to LSTM's order, with each row of the result as a block."""
    invalid_unless(scale and zero_point and codes.rank == 3, "its weights lack an axis, a scale or a zero point")
    assert scale and zero_point
    unsupported_unless(are_codes(codes, scale, zero_point), "its weights must be constant and of 8 bits")
    directions, depth, gates = fixed(codes.shape, "the shape of the weights")
    scale, zero_point = (
        b.broadcast_to(b.reshape(each, (directions, each.size // directions, 1)), (directions, gates, 1))
        for each in (scale, zero_point)
    )
    return coded_weights(b, b.transpose(codes, (0, 2, 1)), scale, zero_point, 2, depth, rounds_input=True)
