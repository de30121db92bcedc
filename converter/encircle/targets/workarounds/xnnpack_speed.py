"""Spells operators that XNNPACK runs slowly, or leaves to a slow kernel, with others that it runs fast."""

from encircle.ir import FLOAT32, INT8, Builder, Graph, Op, Quantization, Value
from encircle.ir.compact_weights import Codes, compact_of
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.compiled_model import by_phases

_LARGE = 1 << 12
"""With fewer elements, any kernel takes some microseconds."""
_CHANNELS_AT_ONCE = 8
"""XNNPACK's kernels compute at least so many output channels at once."""
_LEVELS = 255


def xnnpack_narrow_upsampling(graph: Graph, target: Target) -> None:
    """Turn a strided TRANSPOSE_CONV with few output channels into a convolution that gives each phase as channels.

    XNNPACK computes the phases one after another, and for each as many channels as its vectors hold.
    """
    if any(map(_is_narrow_upsampling, graph.all_ops())) and _has(target, "CONV_2D", "DEPTH_TO_SPACE", "PAD"):
        rewrite(graph, lambda b, op: by_phases(b, op) if _is_narrow_upsampling(op) else None)


def _is_narrow_upsampling(op: Op) -> bool:
    if op.kind != "TRANSPOSE_CONV" or op.attrs["strides"] == (1, 1) or not op.output.is_static or _is_small(op.output):
        return False
    x, weights, bias = op.inputs
    is_plain = x.dtype == weights.dtype in (FLOAT32, INT8) and not isinstance(compact_of(weights), Codes)
    channels = op.output.shape[-1]
    is_narrow = isinstance(channels, int) and channels < _CHANNELS_AT_ONCE
    return is_plain and is_narrow and bool(weights.constant and bias.constant)


def xnnpack_int8_hard_swish(graph: Graph, target: Target) -> None:
    """Spell an int8 HARD_SWISH, which XNNPACK lacks, as x times a gate whose range ends where ReLU6 does.

    The gate has 8 bits, so the result moves by at most half a level of the gate, times 3.
    """
    if any(map(_is_slow_hard_swish, graph.all_ops())) and _has(target, "ADD", "MUL"):
        rewrite(graph, _gated)


def _is_slow_hard_swish(op: Op) -> bool:
    """Return whether `op` is a large int8 HARD_SWISH in which the gate's rounding is at most one step of the result."""
    if op.kind != "HARD_SWISH" or op.output.dtype != INT8 or _is_small(op.output):
        return False
    before, after = op.inputs[0].quantization, op.output.quantization
    if not (before and after) or before.scales[0] >= 6:  # XNNPACK's ADD refines a scale by less than 256 times.
        return False
    largest = min(before.scales[0] * (128 + abs(before.zero_points[0])), 3)
    return largest * 0.5 / _LEVELS <= after.scales[0]


def _gated(b: Builder, op: Op) -> Replacement:
    if not _is_slow_hard_swish(op):
        return None
    [x] = op.inputs
    clamped = _with(b.emit("ADD", x, _number(b, 3)), _from_zero_to(6))
    gate = _with(b.emit("MUL", clamped, _number(b, 1 / 6)), _from_zero_to(1))
    return _with(b.emit("MUL", x, gate), op.output.quantization)


def _number(b: Builder, number: float) -> Value:
    """Return a positive number as an exact int8 constant."""
    return _with(b.constant([127], INT8), _from_zero_to(number))


def _from_zero_to(high: float) -> Quantization:
    return Quantization((high / _LEVELS,), (-128,))


def _with(value: Value, quantization: Quantization | None) -> Value:
    value.quantization = quantization
    return value


def _is_small(value: Value) -> bool:
    return isinstance(value.size, int) and value.size < _LARGE


def _has(target: Target, *kinds: str) -> bool:
    return all(kind in target.operators and INT8 in target.operators[kind].quantized for kind in kinds)
