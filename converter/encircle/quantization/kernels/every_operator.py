"""Quantizes any operator, for a target whose table `quantization` leaves none in float.

Such a consumer computes each operator on real numbers, so it takes any scales that the table does not fix.
"""

import numpy as np

from encircle.analysis.patterns import is_weight
from encircle.ir import FLOAT32, INT16, INT32, INT64, Array, Constant, DType, Op, Quantization, Value
from encircle.ir.operators import OPERATORS, Scales
from encircle.passes.rewriting import Replacement
from encircle.quantization.kernels.accumulators import layer_can_overflow, sum_can_overflow
from encircle.quantization.kernels.availability import has_channel_scales
from encircle.quantization.kernels.by_scale_rule import KERNELS, dictated_result
from encircle.quantization.kernels.integer_builder import IntegerBuilder, as_float_constant
from encircle.quantization.kernels.weighted_layers import quantized_bias
from encircle.quantization.qparams import (
    CHANNEL_AXES,
    QParams,
    along_axis,
    downstream_qparams,
    float_inputs,
    quantized_constant,
    signed,
    symmetric_zero_point,
    upstream_qparams,
)


def quantized_operator(q: IntegerBuilder, op: Op) -> Replacement:
    """Emit `op` on quantized tensors. Return None if one of them has no parameters, or the target lacks their type."""
    rule = OPERATORS[op.kind].scales
    if rule is Scales.WEIGHTED:
        return _layer(q, op)
    if rule in (Scales.SHARED, Scales.CLAMPED):
        results = KERNELS[op.kind](q, op)
        if results or not all(map(is_weight, op.inputs)):  # What moves a constant and was not folded needs a kernel.
            return results
    return _with_any_scales(q, op)


def _with_any_scales(q: IntegerBuilder, op: Op) -> Replacement:
    """Emit an operator whose tensors each have their own parameters. Its inputs or its result may be no floats."""
    has_float_result = op.output.dtype == FLOAT32
    wanted = [downstream_qparams(op.outputs)] if has_float_result else []
    computed = [upstream_qparams(x) for x in float_inputs(op) if not is_weight(x)]
    all_qparams = list(filter(None, computed + wanted))
    if not all_qparams or len(all_qparams) < len(computed + wanted):
        return None
    dtype = q.kernel_type(op, *all_qparams)
    if not dtype or sum_can_overflow(op, signed(dtype)):
        return None
    inputs = [_operand(q, op, x, dtype) if x.dtype == FLOAT32 else x for x in op.inputs]
    if not has_float_result:
        return q.b.redo(op, *inputs)
    result = dictated_result(q.target, op.kind, all_qparams[-1])
    return q.compute(op, inputs, result, **({"dtype": dtype} if "dtype" in op.attrs else {}))


def _operand(q: IntegerBuilder, op: Op, x: Value, dtype: DType) -> Value:
    """Quantize an operand with its own parameters. A constant that has none of this size gets those of its range."""
    constant, qparams = as_float_constant(q.b, x), upstream_qparams(x)
    if constant and x is not op.inputs[0] and has_channel_scales(q.target, op.kind, dtype, q.per_tensor):
        return _with_scale_for_each_element(np.atleast_1d(constant.array), dtype)
    if constant and not (qparams and q.has_kernel(op.kind, dtype, qparams)):
        low, high = float(constant.array.min(initial=0)), float(constant.array.max(initial=0))
        qparams = QParams.covering(low, high if high > low else 1, signed(dtype))
    assert qparams
    return q.quantize(x, qparams, dtype)


def _with_scale_for_each_element(numbers: Array, dtype: DType) -> Value:
    """Store one number for each channel exactly: its sign as the integer, and its magnitude as the scale."""
    zero_point, scales = symmetric_zero_point(dtype), np.where(numbers == 0, 1, np.abs(numbers)).ravel()
    quantization = Quantization(tuple(scales.tolist()), (zero_point,) * scales.size, numbers.ndim - 1)
    return quantized_constant(Constant.of(np.sign(numbers) + zero_point, dtype), quantization)


def _layer(q: IntegerBuilder, op: Op) -> Replacement:
    """Emit a layer whose weights have the type of its input, with a scale and a zero point for each channel."""
    x, float_weights, *float_biases = op.inputs
    source, result, axis = upstream_qparams(x), downstream_qparams(op.outputs), CHANNEL_AXES[op.kind]
    if not source or not result or not (dtype := q.kernel_type(op, source, result)):
        return None
    if not (weights := _weights_in(dtype, float_weights, axis)):
        return None
    if has_channel_scales(q.target, op.kind, dtype, q.per_tensor):
        weights = _with_scale_for_each_channel(weights, axis)
    assert weights.constant
    assert weights.quantization
    scales = np.float32(source.scale) * np.array(weights.quantization.scales, np.float32)
    biases = [quantized_bias(q, bias, scales, INT64 if dtype == INT16 else INT32) for bias in float_biases]
    if None in biases or not scales.min() > 0:
        return None
    shifts = sum((bias.array for bias in biases if bias), np.zeros(()))
    zero_points = along_axis(np.array(weights.quantization.zero_points, np.int16), axis, weights.rank)
    if dtype != INT16 and layer_can_overflow(weights.constant, zero_points, axis, shifts, source.dtype):
        return None
    return q.compute(op, [q.quantize(x, source, dtype), weights, *filter(None, biases)], result)


def _weights_in(dtype: DType, weights: Value, channel_axis: int) -> Value | None:
    """Return dequantized weights as a tensor of `dtype` that stands for the same numbers, if there is one."""
    dequantize = weights.made_by("DEQUANTIZE")
    if not dequantize or not (codes := dequantize.inputs[0].constant):
        return None
    given: Quantization = dequantize.attrs["quantization"]
    if not given.scales or given.axis not in (None, channel_axis) or codes.dtype.itemsize > dtype.itemsize:
        return None
    if dtype != INT16:
        offsets = (symmetric_zero_point(dtype) - symmetric_zero_point(codes.dtype),) * len(given.scales)
    elif codes.dtype.itemsize == 1 or set(given.zero_points) == {symmetric_zero_point(codes.dtype)}:
        offsets = tuple(-zero_point for zero_point in given.zero_points)
    else:
        return None
    zero_points = tuple(zero_point + offset for zero_point, offset in zip(given.zero_points, offsets, strict=True))
    shifted = Constant.derived(dtype, codes.shape, _shifted, codes, offsets, channel_axis, dtype)
    return quantized_constant(shifted, Quantization(given.scales, zero_points, given.axis))


def _shifted(codes: Array, offsets: tuple[int, ...], axis: int, dtype: DType) -> Array:
    shifted: Array = (codes + along_axis(np.array(offsets, INT32), axis, codes.ndim)).astype(dtype)
    return shifted


def _with_scale_for_each_channel(weights: Value, axis: int) -> Value:
    """Repeat the parameters of a constant along `axis`, if it has only one scale."""
    given = weights.quantization
    assert given
    assert weights.constant
    if given.axis is not None:
        return weights
    count = weights.constant.shape[axis]
    return quantized_constant(weights.constant, Quantization(given.scales * count, given.zero_points * count, axis))
