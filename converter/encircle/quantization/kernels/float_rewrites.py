"""Rewrites a QDQ graph into the forms that integer kernels take."""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT8, INT16
from encircle.ir.graph import Graph, Op, Quantization, Value
from encircle.passes.patterns import is_per_channel, with_constant
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.quantization.kernels.integer_builder import known_floats
from encircle.quantization.kernels.qparams import Grid, grid_of
from encircle.quantization.kernels.weighted_layers import CHANNEL_AXES

# Arithmetic that few targets have in integers, as the products that all have. Floats would round otherwise.

product_rules = Rules()


@product_rules.on("NEG")
def negate(b: Builder, op: Op) -> Replacement:
    return b.mul(op.inputs[0], -1)


@product_rules.on("SQUARE", "POW")
def square(b: Builder, op: Op) -> Replacement:
    x, *exponent = (known_floats(b, each) or each for each in op.inputs)
    return b.mul(x, x) if x.shape == op.output.shape and all(each.scalar == 2 for each in exponent) else None


@product_rules.on("DIV")
def divide(b: Builder, op: Op) -> Replacement:
    """By a constant, or by a root, as a normalization does."""
    x, divisor = op.inputs
    if root := divisor.made_by("SQRT"):
        inverse = b.emit("RSQRT", *root.inputs)
    elif constant := known_floats(b, divisor):
        inverse = b.div(1, constant)
        if not inverse.is_constant or not np.isfinite(inverse.array).all():
            return None
    else:
        return None
    is_reciprocal = x.scalar == 1 and inverse.shape == op.output.shape and not op.attrs.get("activation")
    return inverse if is_reciprocal else b.emit("MUL", x, inverse, **op.attrs)


# Folds a constant factor after a layer, as a batch norm leaves one, into the scales of its quantized weights.

scaling_rules = Rules()


@scaling_rules.on("MUL")
def scale_the_scales(b: Builder, op: Op) -> Replacement:
    """Scales are positive, so a channel with a negative factor has its integers negated."""
    found = with_constant(op)
    layer = found[0].made_only_by(*CHANNEL_AXES) if found and is_per_channel(found[1]) else None
    if not found or not layer or layer.attrs.get("activation"):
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
        signs = np.sign(factors).astype(INT8).reshape(-1, *[1] * (stored.rank - axis - 1))
        if ((stored.array == -128) & (signs < 0)).any():
            return None
        stored = b.mul(stored, signs)
    along = axis if len(scales) > 1 else None
    scaled = Quantization(tuple(scales.tolist()), (0,) * len(scales), along)
    b.origin = layer.origin
    biases = [b.mul(each, b.constant(factors, FLOAT32)) for each in bias]
    return b.redo(layer, x, b.emit("DEQUANTIZE", stored, quantization=scaled), *biases)


# Kernels take 16 bits only without a zero point, so a source's grid that has one becomes a symmetric one.

_NEVER_NEGATIVE = ("LOGISTIC", "SOFTMAX", "RELU", "RELU6", "RELU_0_TO_1")
_SAME_REACH = 0.999


def make_int16_symmetric(graph: Graph) -> None:
    """Only in a model with layers to gain from it. Its steps at most double."""
    if not any(op.kind in CHANNEL_AXES and _asymmetric(grid_of(op.inputs[0])) for op in graph.all_ops()):
        return
    roundings = [op for op in graph.all_ops() if op.kind == "QUANTIZE"]
    repeated = {op for op in roundings if grid_of(op.inputs[0]) == Grid.of(op)}

    def rule(b: Builder, op: Op) -> Replacement:
        rounding, grid = op.inputs[0].made_by("QUANTIZE") if op.kind == "DEQUANTIZE" else None, None
        if not rounding or not (grid := _asymmetric(Grid.of(op))) or Grid.of(rounding) != grid:
            return None
        b.note("16-bit tensors with a zero point became symmetric int16, in steps of up to twice the source's")
        x = rounding.inputs[0] if rounding in repeated else _held_to(b, rounding.inputs[0], *grid.span)
        quantization = Grid.covering(*grid.span, INT16).stored_as(INT16)
        stored = b.emit("QUANTIZE", x, dtype=INT16, quantization=quantization)
        return b.emit("DEQUANTIZE", stored, quantization=quantization)

    rewrite(graph, rule)


def _asymmetric(grid: Grid | None) -> Grid | None:
    return grid if grid and grid.dtype == INT16 and grid.zero_point else None


def _held_to(b: Builder, x: Value, low: float, high: float) -> Value:
    """The grid's nearer end no longer saturates, and quantizers rely on that where they drop a Relu or a Clip."""
    if high < -low * _SAME_REACH:
        return b.minimum(x, high)
    producer = x.producer
    if producer and (producer.kind in _NEVER_NEGATIVE or producer.attrs.get("activation") in _NEVER_NEGATIVE):
        return x
    if low == 0:
        return b.emit("RELU", x)
    return b.maximum(x, low) if -low < high * _SAME_REACH else x
