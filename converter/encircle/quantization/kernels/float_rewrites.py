"""Rewrites a QDQ graph into the forms that integer kernels take."""

import numpy as np

from encircle.analysis.patterns import is_per_channel, with_constant
from encircle.errors import Caution
from encircle.ir import FLOAT32, INT8, INT16, Builder, Graph, Op, Value
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.quantization.kernels.integer_builder import as_float_constant
from encircle.quantization.qparams import CHANNEL_AXES, QParams, along_axis, symmetric_quantization, upstream_qparams

_NEVER_NEGATIVE = ("LOGISTIC", "SOFTMAX", "RELU", "RELU6", "RELU_0_TO_1")
_NEARLY_ONE = 0.999

product_rules = Rules()
"""These turn arithmetic that few targets have in integers into MUL. In float, the results would round differently."""
scaling_rules = Rules()


@product_rules.on("NEG")
def negate(b: Builder, op: Op) -> Replacement:
    return b.mul(op.inputs[0], -1)


@product_rules.on("SQUARE", "POW")
def square(b: Builder, op: Op) -> Replacement:
    x, *exponent = (as_float_constant(b, each) or each for each in op.inputs)
    is_square = all(each.scalar == 2 for each in exponent)
    return b.mul(x, x) if is_square and x.shape == op.output.shape else None


@product_rules.on("DIV")
def divide(b: Builder, op: Op) -> Replacement:
    """Multiply by the inverse of a constant divisor, or by the RSQRT where a normalization divides by a root."""
    x, divisor = op.inputs
    if root := divisor.made_by("SQRT"):
        inverse = b.emit("RSQRT", *root.inputs)
    elif constant := as_float_constant(b, divisor):
        inverse = b.div(1, constant)
        if not inverse.is_constant or not np.isfinite(inverse.array).all():
            return None
    else:
        return None
    is_reciprocal = x.scalar == 1 and inverse.shape == op.output.shape and not op.activation
    return inverse if is_reciprocal else b.emit("MUL", x, inverse, **op.attrs)


@scaling_rules.on("MUL")
def fold_factor_into_scales(b: Builder, op: Op) -> Replacement:
    """Fold a constant factor after a layer, as a batch norm leaves one, into the scales of its quantized weights.

    Scales are positive, so a channel with a negative factor has its integers negated.
    """
    found = with_constant(op)
    layer = found[0].made_only_by(*CHANNEL_AXES) if found and is_per_channel(found[1]) else None
    if not found or not layer or layer.activation:
        return None
    x, weights, *bias = layer.inputs
    dequantize, axis = weights.made_only_by("DEQUANTIZE"), CHANNEL_AXES[layer.kind]
    if not dequantize or not all(value.is_constant for value in (*dequantize.inputs, *bias)):
        return None
    stored, given = dequantize.inputs[0], dequantize.attrs["quantization"]
    if stored.dtype != INT8 or any(given.zero_points) or given.axis not in (None, axis):
        return None

    factors = found[1].array.ravel()
    scales = np.array(given.scales, np.float32) * np.abs(factors)
    if not np.all(np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)):
        return None
    if (factors < 0).any():
        signs = along_axis(np.sign(factors).astype(INT8), axis, stored.rank)
        if ((stored.array == -128) & (signs < 0)).any():
            return None
        stored = b.mul(stored, signs)
    b.origin = layer.origin
    biases = [b.mul(each, b.constant(factors, FLOAT32)) for each in bias]
    return b.redo(layer, x, b.emit("DEQUANTIZE", stored, quantization=symmetric_quantization(scales, axis)), *biases)


def make_int16_symmetric(graph: Graph) -> None:
    """Remove the zero points of a source's 16-bit tensors, which kernels do not take. The scales at most double.

    This is done only in a model with a layer that gains from it.
    """
    if not any(op.kind in CHANNEL_AXES and _is_asymmetric(upstream_qparams(op.inputs[0])) for op in graph.all_ops()):
        return
    quantizers = [op for op in graph.all_ops() if op.kind == "QUANTIZE"]
    repeated = {op for op in quantizers if upstream_qparams(op.inputs[0]) == QParams.of(op)}

    def rule(b: Builder, op: Op) -> Replacement:
        if op.kind != "DEQUANTIZE":
            return None
        quantize, qparams = op.inputs[0].made_by("QUANTIZE"), QParams.of(op)
        if not quantize or not qparams or not _is_asymmetric(qparams) or QParams.of(quantize) != qparams:
            return None
        b.note(
            Caution(
                "16-bit tensors with a zero point became symmetric int16, with up to twice the source's scale",
                "narrowed",
            )
        )
        x = quantize.inputs[0] if quantize in repeated else _clamped(b, quantize.inputs[0], *qparams.bounds)
        quantization = QParams.covering(*qparams.bounds, INT16).stored_as(INT16)
        integers = b.emit("QUANTIZE", x, dtype=INT16, quantization=quantization)
        return b.emit("DEQUANTIZE", integers, quantization=quantization)

    rewrite(graph, rule)


def _is_asymmetric(qparams: QParams | None) -> bool:
    return qparams is not None and qparams.dtype == INT16 and qparams.zero_point != 0


def _clamped(b: Builder, x: Value, low: float, high: float) -> Value:
    """Clamp `x` at the bound that is nearer to 0, where a symmetric tensor no longer saturates.

    Quantizers rely on that saturation when they drop a Relu or a Clip.
    """
    if high < -low * _NEARLY_ONE:
        return b.minimum(x, high)
    producer = x.producer
    if producer and (producer.kind in _NEVER_NEGATIVE or producer.activation in _NEVER_NEGATIVE):
        return x
    if low == 0:
        return b.emit("RELU", x)
    return b.maximum(x, low) if -low < high * _NEARLY_ONE else x
