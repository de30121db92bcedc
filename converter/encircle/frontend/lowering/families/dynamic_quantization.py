"""Lowers layers with 8-bit weights whose input the source quantizes in each run.

The input stays float here, since TFLite's hybrid kernels quantize it themselves, and more finely.
"""

from encircle.frontend.lowering.families.qlinear import in_float
from encircle.frontend.lowering.families.quantize import dequantize, unrounded
from encircle.frontend.lowering.registry import lowering
from encircle.frontend.lowering.scope import Node
from encircle.frontend.lowering.small_weights import are_codes, coded_weights
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Value

FINER_ROUNDING = "the source rounds a layer's whole input to one 8-bit scale; this file rounds it as finely or more so"


def dynamic_weights(b: Builder, w: Value, scale: Value, zero_point: Value | None, axis: int, node: Node) -> Value:
    """Return the dequantized `w` of a dynamically quantized layer, marked so that a hybrid kernel may take it."""
    b.note(FINER_ROUNDING)
    if are_codes(w, scale, zero_point):
        return coded_weights(b, w, scale, zero_point, axis % w.rank, rounds_input=True)
    return unrounded(node, w, scale, zero_point) or dequantize(b, w, scale, zero_point, axis=axis)


@lowering("encircle::MatMulInteger", "com.microsoft::DynamicQuantizeMatMul")
def dynamic_matmul(
    b: Builder,
    x: Value,
    w: Value,
    scale: Value,
    zero_point: Value | None = None,
    bias: Value | None = None,
    *,
    node: Node,
) -> Value:
    is_of_columns = scale.shape in ((), (1,), w.shape[-1:]) and w.rank > 1
    weights = dynamic_weights(b, w, scale if is_of_columns else b.constant(1, FLOAT32), zero_point, -1, node)
    y = in_float(b, node, "MatMul", x, weights)
    y = y if is_of_columns else b.mul(y, scale)
    return b.add(y, bias) if bias else y


@lowering("encircle::ConvInteger")
def dynamic_conv(
    b: Builder, x: Value, w: Value, scale: Value, zero_point: Value | None = None, *, node: Node, **attributes: object
) -> Value:
    channels = (1, w.shape[0]) + (1,) * (w.rank - 2)
    is_of_channels = scale.rank <= w.rank and (scale.size == 1 or scale.shape in (channels, channels[1:]))
    factors = b.reshape(scale, [scale.size]) if is_of_channels else b.constant(1, FLOAT32)
    y = in_float(b, node, "Conv", x, dynamic_weights(b, w, factors, zero_point, 0, node), **attributes)
    return y if is_of_channels else b.mul(y, scale)


@lowering("com.microsoft::MatMulIntegerToFloat")
def scaled_matmul(
    b: Builder,
    x: Value,
    w: Value,
    x_scale: Value,
    scale: Value,
    x_zero: Value | None = None,
    zero_point: Value | None = None,
    bias: Value | None = None,
    *,
    node: Node,
) -> Value:
    """Lower MatMulIntegerToFloat, whose two scales onnxruntime takes in either order."""
    for own, other in ((x_scale, scale), (scale, x_scale)):
        if real := unrounded(node, x, own, x_zero):
            return dynamic_matmul(b, real, w, other, zero_point, bias, node=node)
    steps = (dequantize(b, each, _ones(b, zero), zero, axis=-1) for each, zero in ((x, x_zero), (w, zero_point)))
    y = b.mul(in_float(b, node, "MatMul", *steps), b.mul(x_scale, scale))
    return b.add(y, bias) if bias else y


def _ones(b: Builder, zero_point: Value | None) -> Value:
    return b.full(zero_point.shape if zero_point else (), 1, FLOAT32)
