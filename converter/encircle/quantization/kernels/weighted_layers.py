"""Integer kernels for convolutions and FULLY_CONNECTED, whose weights and bias have rules of their own."""

from functools import partial
from typing import cast

import numpy as np

from encircle.ir.constants import Constant
from encircle.ir.dtypes import INT8, INT16, INT32, INT64, UINT8, Array, DType
from encircle.ir.graph import Op, Quantization, Value
from encircle.ir.operators import OPERATORS
from encircle.ir.quantize_in_float import limits
from encircle.passes.rewriting import Replacement
from encircle.quantization.kernels.integer_builder import Integers, annotated, known_floats
from encircle.quantization.kernels.qparams import destination, grid_of, middle
from encircle.targets.decompositions.network import convolve_each_group
from encircle.targets.spec.target import Target

CHANNEL_AXES = {kind: row.channel_axis for kind, row in OPERATORS.items() if row.channel_axis is not None}
"""The axis of the weights that may have a scale for each index."""
_LARGEST_GAIN = 256
"""XNNPACK fails to start a layer where one step of the sum is this many steps of the result."""


def channels_of(x: Value) -> int:
    """The size of the last axis, or 0 if there is none or it is open."""
    return x.shape[-1] if x.rank and isinstance(x.shape[-1], int) else 0


def layer(q: Integers, op: Op) -> Replacement:
    x, real_weights, *real_bias = op.inputs
    source, result = grid_of(x), destination(op)
    weights = _weights(q, real_weights, CHANNEL_AXES[op.kind])
    if not source or not result or not weights or not weights.quantization:
        return None
    if weights.quantization.axis is not None and (q.per_tensor or not takes_channels(q.target, op, source.dtype)):
        weights = _with_one_scale(q, weights)
    assert weights.quantization
    dtype = UINT8 if weights.dtype == UINT8 else source.dtype
    sum_scales = np.float32(source.scale) * np.array(weights.quantization.scales, np.float32)
    fits = sum_scales.min() > 0 and sum_scales.max() < _LARGEST_GAIN * result.scale
    if not fits or not q.has(op.kind, dtype, source, result):
        return None
    bias = [bias_in_steps(q, each, sum_scales, INT64 if dtype == INT16 else INT32) for each in real_bias]
    if None in bias:
        return None
    return q.compute(op, [q.stored(x, source, dtype), weights, *filter(None, bias)], result)


def split_groups(q: Integers, op: Op) -> Replacement:
    """For a target without grouped convolutions. Each group's is then a kernel."""
    is_rounded = grid_of(op.inputs[0]) and destination(op)
    return convolve_each_group(q.b, *op.inputs, **op.attrs) if is_rounded else None


def _weights(q: Integers, real: Value, channel_axis: int) -> Value | None:
    """As int8 if they are symmetric. Only the older uint8 kernels take a zero point, and those only one scale."""
    dequantize = real.made_by("DEQUANTIZE")
    if not dequantize or not (stored := dequantize.inputs[0]).is_constant or stored.dtype.itemsize != 1:
        return None
    given: Quantization = dequantize.attrs["quantization"]
    if set(given.zero_points) != {middle(stored.dtype)}:
        grid = grid_of(real)
        return grid and q.stored(real, grid, UINT8)
    if given.axis not in (None, channel_axis):
        return None
    assert stored.constant
    signed = Value.holding(stored.constant)
    if stored.dtype == UINT8:
        signed = q.b.cast(q.b.sub(q.b.cast(signed, INT16), middle(UINT8)), INT8)
    return annotated(signed, Quantization(given.scales, (0,) * len(given.scales), given.axis))


def takes_channels(target: Target, layer: Op, dtype: DType) -> bool:
    """Whether the integer kernel of this float layer may have a scale for each channel."""

    def kernel(scale_count: int) -> Op:
        x, weights = (
            Value(dtype, layer.inputs[0].shape),
            Value.holding(Constant(INT8, shape, partial(np.zeros, shape, INT8))),
        )
        op = Op(
            layer.kind,
            [x, weights, *(Value(INT32, bias.shape) for bias in layer.inputs[2:])],
            layer.attrs,
            layer.origin,
        )
        op.outputs = [Value(dtype, layer.output.shape)]
        x.quantization = op.output.quantization = Quantization((1.0,), (0,))
        weights.quantization = Quantization((1.0,) * scale_count, (0,) * scale_count, axis if scale_count > 1 else None)
        return op

    axis, shape = CHANNEL_AXES[layer.kind], cast(tuple[int, ...], layer.inputs[1].shape)
    consumer = target if target.takes(kernel(1)) else target.host
    return consumer.takes(kernel(shape[axis])) or not consumer.takes(kernel(1))


def _with_one_scale(q: Integers, weights: Value) -> Value:
    assert weights.quantization
    assert weights.quantization.axis is not None
    scales = np.array(weights.quantization.scales, np.float32)
    shares = (scales / scales.max()).reshape(-1, *[1] * (weights.rank - weights.quantization.axis - 1))
    q.b.note("the source has a scale for each channel of its weights, which were rounded again to one for each tensor")
    return annotated(q.b.constant(np.rint(weights.array * shares), INT8), Quantization((float(scales.max()),), (0,)))


def bias_in_steps(q: Integers, real: Value, scales: Array, dtype: DType) -> Value | None:
    """In steps of the sums that it is added to. A bias that came as such integers gets them back."""
    constant = known_floats(q.b, real)
    if constant is None:
        return None
    steps, (low, high) = np.round(constant.array.astype(np.float64) / scales), limits(dtype)
    if not np.all((low <= steps) & (steps <= high)):
        return None
    quantization = Quantization(tuple(scales.tolist()), (0,) * len(scales), 0 if len(scales) > 1 else None)
    return annotated(q.b.constant(steps, dtype), quantization)


def slice_weights(q: Integers, op: Op) -> Replacement:
    """The part of quantized weights that one group takes is cut out now, with its scales."""
    dequantize = op.inputs[0].made_by("DEQUANTIZE")
    if not dequantize or not (part := q.b.redo(op, *dequantize.inputs)[0]).is_constant:
        return None
    given: Quantization = dequantize.attrs["quantization"]
    if given.axis is not None:
        channels = slice(*(op.attrs[name][given.axis] for name in ("begin", "end", "strides")))
        given = Quantization(given.scales[channels], given.zero_points[channels], given.axis)
    return q.b.emit("DEQUANTIZE", part, quantization=given)


def average_as_layer(q: Integers, op: Op) -> Replacement:
    """The pooling kernel keeps its input's grid. A depthwise convolution with ones can round to a finer one."""
    x, window = op.inputs[0], op.attrs["window"]
    channels = x.shape[3]
    if op.attrs["padding"] != "VALID" or not isinstance(channels, int):
        return None
    b, share = q.b, Quantization((1 / (window[0] * window[1]),), (0,))
    ones = b.emit("DEQUANTIZE", b.full((1, *window, channels), 1, INT8), quantization=share)
    settings = {name: setting for name, setting in op.attrs.items() if name != "window"}
    return b.emit("DEPTHWISE_CONV_2D", x, ones, b.full([channels], 0, x.dtype), dilations=(1, 1), **settings)
