"""Layers that read integer weights directly. Their kernels round the input to 8 bits, and are several times faster."""

from encircle.ir.builder import Builder
from encircle.ir.compact import Codes
from encircle.ir.constants import Constant
from encircle.ir.dtypes import FLOAT16
from encircle.ir.graph import Op, Value
from encircle.quantization.small.forms import Stored, forms_of
from encircle.quantization.small.rounding import to_halves
from encircle.targets.target import Target

_GGML_RANK = 4


def integer_layer(b: Builder, op: Op, given: Codes, axis: int, target: Target) -> Value | None:
    """`op` with the codes in the best form that the target takes."""
    for stored in forms_of(given, axis, target.weight_forms(op.kind)):
        fits = op.kind == "FULLY_CONNECTED" or not stored.offsets
        if fits and (result := _layer(b, op, stored, target)):
            return result
    return None


def _layer(b: Builder, op: Op, stored: Stored, target: Target) -> Value | None:
    x, real, *bias = op.inputs
    assert stored.weights.quantization
    blocks, settings = stored.weights.quantization.blocks, dict(op.attrs)
    is_ggml = bool(blocks and blocks.ggml)
    if is_ggml and x.rank > _GGML_RANK:
        x = b.reshape(x, (x.size // x.shape[-1], x.shape[-1]))
    x = b.pad(x, [(0, 0)] * (x.rank - 1) + [(0, stored.weights.shape[-1] - real.shape[-1])])
    if op.kind == "FULLY_CONNECTED" and not blocks:
        settings["asymmetric_quantize_inputs"] = True
    # GGML's kernel has no bias. No kernel for blocks has an activation: LiteRT's own drops it without a word.
    late_bias = bias if is_ggml or stored.factors else []
    activation = settings.pop("activation", None) if blocks or stored.factors or stored.offsets else None
    y = b.emit(op.kind, x, stored.weights, *_early_bias(b, op, bias, late_bias), **settings)
    assert y.producer
    if not target.takes(y.producer):
        return None
    if stored.factors:
        y = b.mul(y, Value.holding(stored.factors))
    if stored.offsets:
        y = b.add(y, _response_to(b, x, stored.offsets, target))
    for addend in late_bias:
        y = y if addend.scalar == 0 else b.add(y, addend)
    return b.reshape(b.emit(activation, y) if activation else y, op.output.shape)


def _early_bias(b: Builder, op: Op, bias: list[Value], late_bias: list[Value]) -> list[Value]:
    """A convolution cannot do without one."""
    if not late_bias:
        return bias
    return [] if op.kind == "FULLY_CONNECTED" else [b.full(bias[0].shape, 0, bias[0].dtype)]


def _response_to(b: Builder, x: Value, offsets: Constant, target: Target) -> Value:
    """A number that is added to a run of weights meets the sum of that run of the input."""
    runs = offsets.shape[1]
    if runs == 1:
        sums = b.reduce("SUM", x, [-1])
    else:
        sums = b.reduce("SUM", b.reshape(x, (*x.shape[:-1], runs, x.shape[-1] // runs)), [-1], keep_dims=False)
    return b.emit("FULLY_CONNECTED", sums, halved(offsets, target))


def halved(offsets: Constant, target: Target) -> Value:
    """Those of blocks need no more than the float16 of the blocks' scales."""
    halves = offsets.shape[1] > 1 and target.takes_quantized("DEQUANTIZE", FLOAT16) and to_halves(offsets)
    return Value.holding(halves.widened() if halves else offsets)
