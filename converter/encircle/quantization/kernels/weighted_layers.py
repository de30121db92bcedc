"""Emits the integer kernels of convolutions, FULLY_CONNECTED and LSTM, whose weights and biases have own rules."""

import numpy as np

from encircle.errors import Caution
from encircle.ir import INT8, INT16, INT32, INT64, UINT8, Array, DType, Op, Quantization, Value
from encircle.ir.operators.network import GATES
from encircle.ir.quantize_in_float import limits
from encircle.passes.rewriting import Replacement
from encircle.quantization.kernels.accumulators import layer_can_overflow, needs_wide_bias
from encircle.quantization.kernels.availability import takes_per_channel
from encircle.quantization.kernels.integer_builder import IntegerBuilder, as_float_constant
from encircle.quantization.qparams import (
    CHANNEL_AXES,
    QParams,
    along_axis,
    downstream_qparams,
    quantized_constant,
    symmetric_quantization,
    symmetric_zero_point,
    upstream_qparams,
)
from encircle.quantization.weights.rounding import nearest_integers
from encircle.targets.decompositions.network import convolve_each_group

_MAX_MULTIPLIER = 256
"""XNNPACK fails to prepare a layer whose accumulator has this many times the scale of its result."""
_CROWDING_BIAS = 2**30
"""onnxruntime's quantizer gives a channel whose weights have vanished a bias that nearly fills the accumulator."""


def integer_layer(q: IntegerBuilder, op: Op) -> Replacement:
    source, result = upstream_qparams(op.inputs[0]), downstream_qparams(op.outputs)
    weights = _quantized_weights(q, op.inputs[1], CHANNEL_AXES[op.kind])
    if not source or not result or not weights or not weights.quantization:
        return None
    if weights.quantization.axis is not None and (q.per_tensor or not takes_per_channel(q.target, op, source.dtype)):
        weights = _with_one_scale(q, weights)
    return _layer_with_weights(q, op, weights, source, result)


def _layer_with_weights(q: IntegerBuilder, op: Op, weights: Value, source: QParams, result: QParams) -> Replacement:
    x, _, *float_biases = op.inputs
    assert weights.quantization
    dtype = UINT8 if weights.dtype == UINT8 else source.dtype
    bias_scales = np.float32(source.scale) * np.array(weights.quantization.scales, np.float32)
    fits = bias_scales.min() > 0 and bias_scales.max() < _MAX_MULTIPLIER * result.scale
    if not fits or not q.has_kernel(op.kind, dtype, source, result):
        return None
    assert weights.constant
    if dtype == INT16 and not float_biases and needs_wide_bias(weights.constant):
        float_biases = [q.b.full(weights.shape[:1], 0, x.dtype)]
    biases = [quantized_bias(q, bias, bias_scales, INT64 if dtype == INT16 else INT32) for bias in float_biases]
    if None in biases:
        return None
    shifts = sum((bias.constant.load() for bias in biases if bias and bias.constant), np.zeros(()))
    zero_point = weights.quantization.zero_points[0]
    if not layer_can_overflow(weights.constant, zero_point, CHANNEL_AXES[op.kind], shifts, source.dtype):
        return q.compute(op, [q.quantize(x, source, dtype), weights, *filter(None, biases)], result)
    are_crowded = np.abs(shifts.astype(np.float64)) > _CROWDING_BIAS
    if dtype != INT8 or weights.quantization.axis is None or not are_crowded.any():
        return None
    return _layer_with_weights(q, op, _with_doubled_scales(q, weights, are_crowded), source, result)


def _with_doubled_scales(q: IntegerBuilder, weights: Value, channels: Array) -> Value:
    """Make room in the accumulators of these channels. The bit that their weights lose is far below their bias."""
    given = weights.quantization
    assert given and given.axis is not None
    factors = np.where(channels, 2, 1)
    integers = q.b.constant(nearest_integers(weights.array / along_axis(factors, given.axis, weights.rank), 8), INT8)
    scales = tuple((np.array(given.scales) * factors).tolist())
    return quantized_constant(integers.constant, Quantization(scales, given.zero_points, given.axis))


def integer_lstm(q: IntegerBuilder, op: Op) -> Replacement:
    """Emit the int8 kernel of a fused LSTM. Each matrix has one scale, and the writer gives the cell state its own."""
    tensors, result = op.inputs[:-GATES], downstream_qparams(op.outputs)
    all_qparams = list(filter(None, map(upstream_qparams, tensors)))
    if not result or len(all_qparams) < len(tensors) or not q.has_kernel(op.kind, INT8, result, *all_qparams):
        return None
    source, *of_weights = all_qparams
    biases = [
        quantized_bias(q, bias, np.array([source.scale * qparams.scale], np.float32), INT32)
        for bias, qparams in zip(op.inputs[-GATES:], of_weights[:GATES], strict=True)
    ]
    if None in biases or any(qparams.zero_point for qparams in of_weights):
        return None
    quantized = [q.quantize(x, qparams, INT8) for x, qparams in zip(tensors, all_qparams, strict=True)]
    return q.compute(op, [*quantized, *filter(None, biases)], result)


def _quantized_weights(q: IntegerBuilder, weights: Value, channel_axis: int) -> Value | None:
    """Return symmetric weights as int8. Others become uint8, whose older kernels take a zero point but one scale."""
    dequantize = weights.made_by("DEQUANTIZE")
    if not dequantize:
        return None
    stored, given = dequantize.inputs[0], dequantize.attrs["quantization"]
    if not stored.is_constant or stored.dtype.itemsize != 1:
        return None
    if set(given.zero_points) != {symmetric_zero_point(stored.dtype)}:
        qparams = upstream_qparams(weights)
        return qparams and q.quantize(weights, qparams, UINT8)
    if given.axis not in (None, channel_axis):
        return None
    assert stored.constant
    signed = Value.holding(stored.constant)
    if stored.dtype == UINT8:
        signed = q.b.cast(q.b.sub(q.b.cast(signed, INT16), symmetric_zero_point(UINT8)), INT8)
    return quantized_constant(signed.constant, Quantization(given.scales, (0,) * len(given.scales), given.axis))


def _with_one_scale(q: IntegerBuilder, weights: Value) -> Value:
    assert weights.quantization
    assert weights.quantization.axis is not None
    scales = np.array(weights.quantization.scales, np.float32)
    ratios = along_axis(scales / scales.max(), weights.quantization.axis, weights.rank)
    q.b.note(
        Caution(
            "the source has a scale for each channel of its weights, which were rounded again to one for each tensor",
            "narrowed",
        )
    )
    integers = q.b.constant(nearest_integers(weights.array * ratios, 8), INT8)
    return quantized_constant(integers.constant, Quantization((float(scales.max()),), (0,)))


def quantized_bias(q: IntegerBuilder, bias: Value, scales: Array, dtype: DType) -> Value | None:
    """Quantize a bias with the scales of the accumulators. Return None if it is not constant, or would overflow."""
    constant = as_float_constant(q.b, bias)
    if constant is None:
        return None
    integers, (low, high) = np.round(constant.array.astype(np.float64) / scales), limits(dtype)
    if not np.all((low <= integers) & (integers <= high)):
        return None
    return quantized_constant(q.b.constant(integers, dtype).constant, symmetric_quantization(scales, 0))


def split_groups(q: IntegerBuilder, op: Op) -> Replacement:
    """Split a grouped convolution that the target lacks, so that each group's can become an integer kernel."""
    is_quantized = upstream_qparams(op.inputs[0]) and downstream_qparams(op.outputs)
    return convolve_each_group(q.b, *op.inputs, **op.attrs) if is_quantized else None


def slice_weights(q: IntegerBuilder, op: Op) -> Replacement:
    """Fold a slice of dequantized weights, as one group takes, into their integers and their scales."""
    dequantize = op.inputs[0].made_by("DEQUANTIZE")
    if not dequantize:
        return None
    [part] = q.b.redo(op, *dequantize.inputs)
    if not part.is_constant:
        return None
    given: Quantization = dequantize.attrs["quantization"]
    if given.axis is not None:
        channels = slice(*(op.attrs[name][given.axis] for name in ("begin", "end", "strides")))
        given = Quantization(given.scales[channels], given.zero_points[channels], given.axis)
    return q.b.emit("DEQUANTIZE", part, quantization=given)


def average_as_layer(q: IntegerBuilder, op: Op) -> Replacement:
    """Turn an average pool into a depthwise convolution with ones, whose result may have a finer scale."""
    b, x, window = q.b, op.inputs[0], op.attrs["window"]
    channels = x.shape[3]
    if op.attrs["padding"] != "VALID" or not isinstance(channels, int):
        return None
    quantization = Quantization((1 / (window[0] * window[1]),), (0,))
    weights = b.emit("DEQUANTIZE", b.full((1, *window, channels), 1, INT8), quantization=quantization)
    attrs = {name: value for name, value in op.attrs.items() if name != "window"}
    return b.emit("DEPTHWISE_CONV_2D", x, weights, b.full([channels], 0, x.dtype), dilations=(1, 1), **attrs)
