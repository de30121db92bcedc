"""Replaces a float operator by an integer kernel, according to the rule for scales in its row of the operator table."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from encircle.analysis.patterns import is_weight
from encircle.errors import Caution
from encircle.ir import INT8, INT16, DType, Graph, Op, Value
from encircle.ir.operators import OPERATORS, Scales
from encircle.ir.operators.value_rules import CLAMPS
from encircle.passes.rewriting import Replacement
from encircle.quantization.heuristics import MAX_FIXED_SCALE_LOSS, MIN_CONCAT_LEVELS
from encircle.quantization.kernels.accumulators import sum_can_overflow
from encircle.quantization.kernels.integer_builder import IntegerBuilder, as_float_constant, quantized_source
from encircle.quantization.kernels.weighted_layers import average_as_layer, integer_layer, integer_lstm, slice_weights
from encircle.quantization.qparams import (
    CHANNEL_AXES,
    QParams,
    downstream_qparams,
    float_inputs,
    symmetric_zero_point,
    upstream_qparams,
)
from encircle.targets.spec.target import Target

FIXED_RESULTS = {
    ("LOGISTIC", INT8): QParams(INT8, 2**-8, -128),
    ("SOFTMAX", INT8): QParams(INT8, 2**-8, -128),
    ("TANH", INT8): QParams(INT8, 2**-7, 0),
    **{(kind, INT16): QParams(INT16, 2**-15, 0) for kind in ("LOGISTIC", "SOFTMAX", "TANH")},
}
_MULTIPLIER_LIMITS = {
    "ADD": (2**-10, 2**8),
    "SUB": (2**-10, 2**8),
    "LEAKY_RELU": (2**-8, 2**7),
    "HARD_SWISH": (2**-16, 2**7),
    "RSQRT": (2**-8, 2**20),
}
_USUAL_MULTIPLIER_LIMITS = (2**-16, 2**8)


def dictated_result(target: Target, kind: str, wanted: QParams) -> QParams:
    """Return the parameters that the target fixes for a result of `kind` in this type, or else `wanted`."""
    if not (conventions := target.conventions):
        return FIXED_RESULTS.get((kind, wanted.dtype), wanted)
    stored = target.stored_type(wanted.dtype)
    if fixed := conventions.fixed_results.get(kind, {}).get(stored):
        scale, zero_point = fixed
        return QParams(wanted.dtype, float(np.float32(scale)), zero_point - symmetric_zero_point(stored))
    return wanted._replace(scale=float(math.ceil(wanted.scale))) if kind in conventions.whole_scales else wanted


def multiplier_limits(kind: str, dtype: DType) -> tuple[float, float]:
    """Return the range that a kernel takes for the ratio of an effective input scale to its result's scale.

    These are XNNPACK's limits. It has no int16 kernels, and those need far smaller ratios for products.
    """
    low, high = _MULTIPLIER_LIMITS.get(kind, _USUAL_MULTIPLIER_LIMITS)
    if dtype.itemsize > 1:
        low *= 2**-10
    return low, high


def effective_scales(kind: str, sources: Sequence[QParams]) -> list[float]:
    """Return the scales that a kernel converts to its result's: each input's, its inverse root, or a product."""
    scales = [qparams.scale**-0.5 if kind == "RSQRT" else qparams.scale for qparams in sources]
    return [math.prod(scales)] if kind in ("MUL", "BATCH_MATMUL", "PRELU") else scales


def _with_free_scales(q: IntegerBuilder, op: Op) -> Replacement:
    """Emit a kernel that takes any parameters for each input and for its result."""
    result = downstream_qparams(op.outputs)
    if not result:
        return None
    sources = []
    for x in op.inputs:
        qparams = upstream_qparams(x) or _qparams_of_factor(op, x, result.dtype)
        if not qparams:
            return None
        sources.append(qparams)
    dtype = q.kernel_type(op, result, *sources)
    if not dtype or sum_can_overflow(op, result.dtype):
        return None
    low, high = multiplier_limits(op.kind, dtype)
    if not all(low <= scale / result.scale < high for scale in effective_scales(op.kind, sources)):
        return None
    return q.compute(op, [q.quantize(x, qparams, dtype) for x, qparams in zip(op.inputs, sources, strict=True)], result)


def _qparams_of_factor(op: Op, x: Value, dtype: DType) -> QParams | None:
    """Return parameters that represent a MUL's scalar factor exactly, so that the source need not quantize it."""
    factor = x.scalar if op.kind == "MUL" else None
    if not factor or not 2**-64 < abs(factor) < 2**64:
        return None
    return QParams.covering(min(factor, 0), max(factor, 0), dtype)


def _with_dictated_scale(q: IntegerBuilder, op: Op) -> Replacement:
    """Emit a kernel whose result has fixed parameters, or those of its input. The next QUANTIZE then requantizes."""
    source, wanted = upstream_qparams(op.inputs[0]), downstream_qparams(op.outputs)
    if not source or not wanted:
        return None
    result = dictated_result(q.target, op.kind, source)
    if op.kind == "AVERAGE_POOL_2D" and result != wanted and (as_layer := average_as_layer(q, op)):
        return as_layer
    dtype = q.kernel_type(op, source, result, wanted)
    if not dtype or result.scale > MAX_FIXED_SCALE_LOSS * wanted.scale or sum_can_overflow(op, source.dtype):
        return None
    return q.compute(op, q.quantize_inputs(op, dtype), result)


def _with_shared_scale(q: IntegerBuilder, op: Op) -> Replacement:
    """Emit a kernel whose inputs and results share parameters: those of the inputs if they agree, else the result's."""
    if all(map(is_weight, op.inputs)):
        return slice_weights(q, op) if op.kind == "STRIDED_SLICE" else None
    if op.kind in ("MAXIMUM", "MINIMUM") and _is_redundant_limit(q, op):
        return op.inputs[0]
    if not all(x.made_by("DEQUANTIZE") or x.is_constant for x in float_inputs(op)):
        return None
    sources = {upstream_qparams(x) for x in float_inputs(op)}
    keeps_source = len(sources) == 1 and op.activation in (None, "RELU")
    shared = next(iter(sources)) if keeps_source else downstream_qparams(op.outputs)
    dtype = shared and q.kernel_type(op, shared, *filter(None, sources))
    if not shared or not dtype:
        return None
    if op.kind == "CONCATENATION":
        bounds = [qparams.bounds for qparams in map(upstream_qparams, op.inputs) if qparams]
        _warn_of_uneven_concat(q.b.graph, op, [high - low for low, high in bounds], dtype)
    inputs = q.quantize_inputs(op, dtype, shared)
    pads_with_zeros = op.kind == "PADV2" and inputs[1].scalar == shared.stored_as(dtype).zero_points[0]
    if pads_with_zeros and q.has_kernel("PAD", dtype):  # XNNPACK and NPUs take only PAD.
        return q.dequantize(q.b.emit("PAD", inputs[0], **op.attrs), shared)
    return q.compute(op, inputs, shared)


def _is_redundant_limit(q: IntegerBuilder, op: Op) -> bool:
    """Return whether a MAXIMUM or MINIMUM limits its input to a number at which its result saturates anyway."""
    result, limit = downstream_qparams(op.outputs), as_float_constant(q.b, op.inputs[1])
    if not result or not limit or limit.scalar is None or op.inputs[0].shape != op.output.shape:
        return False
    low, high = result.bounds
    return limit.scalar < low + result.scale / 2 if op.kind == "MAXIMUM" else limit.scalar > high - result.scale / 2


def _warn_of_uneven_concat(graph: Graph, op: Op, widths: Sequence[float], dtype: DType) -> None:
    """Warn if a quantized source joins ranges of such different `widths` that one is nearly lost under its scale."""
    narrowest, widest = min(filter(None, widths), default=0), max(widths, default=0)
    levels = 256**dtype.itemsize
    if narrowest and levels * narrowest / widest < MIN_CONCAT_LEVELS:
        left = math.ceil(levels * narrowest / widest)
        graph.note(
            Caution(
                f"warning: Concat '{op.origin.name or op.origin.output}' puts ranges {narrowest:.3g} and {widest:.3g} "
                f"wide under one scale, which leaves the narrow one {left} of {levels} levels; "
                f"end the model before it with --outputs {','.join(x.name for x in op.inputs if x.name)}"
            )
        )


def _clamp(q: IntegerBuilder, op: Op) -> Replacement:
    """Drop a clamp whose result saturates there anyway. Else fuse it into the kernel before it, or emit its own."""
    x, (low, high) = op.inputs[0], CLAMPS[op.kind]
    source, result = upstream_qparams(x), downstream_qparams(op.outputs)
    if not result:
        return None
    if low <= result.bounds[0] and result.bounds[1] <= high:
        return x
    stored = quantized_source(x)
    producer = stored and stored.made_only_by(*CHANNEL_AXES, "ADD", "SUB", "MUL")
    is_fusable = len(x.users) == 1 and source == result and op.kind in q.target.activations
    if is_fusable and producer and OPERATORS[producer.kind].fuses_clamp and not producer.activation:
        q.b.origin = producer.origin
        return q.compute(producer, producer.inputs, result, activation=op.kind)
    # The input is requantized first, since some kernels assume that it has the parameters of their result.
    dtype = source and q.kernel_type(op, result, source)
    return q.compute(op, q.quantize_inputs(op, dtype, result), result) if dtype else None


def integer_arg_search(q: IntegerBuilder, op: Op) -> Replacement:
    """Let ARG_MAX or ARG_MIN read the quantized values, which are in the same order as the real ones."""
    stored = quantized_source(op.inputs[0])
    return q.b.redo(op, stored) if stored and q.has_kernel(op.kind, stored.dtype) else None


_BY_RULE: dict[Scales, Callable[[IntegerBuilder, Op], Replacement]] = {
    Scales.WEIGHTED: integer_layer,
    Scales.GATED: integer_lstm,
    Scales.SHARED: _with_shared_scale,
    Scales.CLAMPED: _clamp,
    Scales.FREE: _with_free_scales,
    Scales.DICTATED: _with_dictated_scale,
}
KERNELS = {kind: _BY_RULE[row.scales] for kind, row in OPERATORS.items() if row.scales}
