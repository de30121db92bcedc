"""Folds constant scales and shifts, batch norms among them, into the weights and bias before or after them."""

from functools import partial

import numpy as np

from encircle.analysis.cancellation import (
    Rounding,
    layer_takes_input_scale,
    layer_takes_output_scale,
    layer_takes_shift,
)
from encircle.analysis.intervals import interval_of
from encircle.analysis.masks import SMALLEST_FILL
from encircle.analysis.patterns import is_per_channel, is_weight, with_constant
from encircle.ir import FLOAT32, Builder, Op, Value
from encircle.ir.compact_weights import compact_of
from encircle.ir.operators import LAYERS
from encircle.passes.rewriting import Replacement, Rules

_ABSORBING = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_LARGEST_HALF = 2**15
"""A shift that is moved before a small scale must still fit float16, in which GPUs compute."""
_REACH = 6
"""A scalar factor is carried back through this many operators, in search of weights."""


def after_layers(rounding: Rounding) -> Rules:
    rules = Rules()
    rules.on("ADD", "SUB")(partial(shift_into_bias, rounding=rounding))
    rules.on("MUL", "DIV")(partial(scale_into_weights, rounding=rounding))
    return rules


def before_layers(rounding: Rounding) -> Rules:
    rules = Rules()
    rules.on(*_ABSORBING)(partial(absorb_input, rounding=rounding))
    rules.on("CONV_2D", "FULLY_CONNECTED")(absorb_reversal)
    rules.on("TRANSPOSE")(hoist_above_affine)
    return rules


def shift_into_bias(b: Builder, op: Op, rounding: Rounding) -> Replacement:
    x, addend = op.inputs if op.kind == "SUB" or not is_weight(op.inputs[0]) else op.inputs[::-1]
    layer = _plain_layer(x)
    if not layer or x.shape != op.output.shape or not is_weight(addend) or not is_per_channel(addend):
        return None
    if rounding is Rounding.ALL_TENSORS and _may_be_mask(addend):  # Calibration takes it apart later.
        return None
    bias = _bias(b, layer)
    if addend.is_constant and bias.is_constant:
        bias = b.binary(op.kind, bias, _vector(b, addend))
    elif bias.scalar == 0 and op.kind == "ADD" and addend.size == bias.size:
        bias = _vector(b, addend)  # A quantized bias stays quantized.
    else:
        return None
    b.origin = layer.origin
    return b.redo(layer, *layer.inputs[:2], bias, **op.attrs)


def _may_be_mask(addend: Value) -> bool:
    return addend.is_constant and not addend.array.all() and bool(np.abs(addend.array).max() >= SMALLEST_FILL)


def scale_into_weights(b: Builder, op: Op, rounding: Rounding) -> Replacement:
    found = _scaling(b, op)
    if found is None or not layer_takes_output_scale(op, found[1].array, rounding):
        return None
    return _scaled(b, *found, _REACH)


def _scaled(b: Builder, x: Value, scale: Value, depth: int) -> Value | None:
    """Return `x * scale` at no cost, or None if there are no weights to take the scale."""
    if (layer := _plain_layer(x)) and _owns_weights(layer):
        source, weights, *bias = layer.inputs
        along = scale if layer.kind == "DEPTHWISE_CONV_2D" else b.unsqueeze(scale, *range(1, weights.rank))
        b.origin = layer.origin
        return b.redo(layer, source, b.mul(weights, along), *(b.mul(part, scale) for part in bias))[0]
    if not depth or scale.size != 1:
        return None
    if (shift := x.made_only_by("ADD")) and (found := with_constant(shift)):
        scaled = _scaled(b, found[0], scale, depth - 1)
        return scaled and b.add(scaled, b.mul(found[1], b.reshape(scale, ())))
    if op := x.made_only_by("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "BATCH_MATMUL"):
        for position, operand in enumerate(op.inputs):
            if op.inputs.count(operand) == 1 and (scaled := _scaled(b, operand, scale, depth - 1)):
                b.origin = op.origin
                return b.redo(op, *op.inputs[:position], scaled, *op.inputs[position + 1 :])[0]
    return None


def absorb_input(b: Builder, op: Op, rounding: Rounding) -> Replacement:
    """Take a scale or shift of the input into the layer, if all its users can. Only then does its operator go."""
    pad = op.inputs[0].made_only_by("PAD")
    x, (weights, *bias) = (pad or op).inputs[0], op.inputs[1:]
    affine = x.made_by("ADD", "SUB", "MUL", "DIV")
    if affine is None or (pad and pad.attrs["paddings"][-1] != (0, 0)):
        return None

    def rescaled(source: Value, scale: Value) -> Replacement:
        return b.redo(op, b.redo(pad, source)[0] if pad else source, b.mul(weights, scale), *bias)

    def harmless_scaling(scaling: Op) -> tuple[Value, Value] | None:
        found = _scaling(b, scaling)
        return found if found and layer_takes_input_scale(found[0], found[1].array, rounding) else None

    alone = len(x.users) == 1 and _can_absorb(op)
    if scaling := harmless_scaling(affine):
        return rescaled(*scaling) if alone or all(map(_takes_scale, x.users)) else None
    shifting = _shifting(b, affine)
    if shifting is None or not layer_takes_shift(affine, shifting[1].array, rounding):
        return None
    source, shift = shifting
    if all(map(_takes_shift, x.users)):
        return b.redo(op, source, weights, b.add(_bias(b, op), _response(b, op, shift)))
    # Padding is not shifted, so the shift stays. But x*s + t = (x + t/s)*s frees a scale from behind it.
    inner = source.made_only_by("MUL", "DIV")
    scaling = harmless_scaling(inner) if alone and inner else None
    if scaling and interval_of(early_shift := b.div(shift, scaling[1])).magnitude <= _LARGEST_HALF:
        return rescaled(b.add(scaling[0], early_shift), scaling[1])
    return None


def absorb_reversal(b: Builder, op: Op) -> Replacement:
    """Reverse the weights in place of the input's channels, as from RGB to BGR."""
    pad = op.inputs[0].made_only_by("PAD")
    reversal = (pad or op).inputs[0].made_only_by("REVERSE_V2")
    if not (reversal and reversal.attrs["axes"] == (op.inputs[0].rank - 1,) and _can_absorb(op)):
        return None
    if pad and pad.attrs["paddings"][-1] != (0, 0):
        return None
    source = b.redo(pad, *reversal.inputs)[0] if pad else reversal.inputs[0]
    return b.redo(op, source, b.reverse(op.inputs[1], -1), *op.inputs[2:])


def hoist_above_affine(b: Builder, op: Op) -> Replacement:
    """Transpose before the scale and shift of an input's channels, which brings those next to the first layer."""
    affine = op.inputs[0].made_only_by("ADD", "SUB", "MUL", "DIV")
    if not affine or not (found := with_constant(affine)):
        return None
    constant = b.redo(op, b.with_rank(found[1], op.output.rank))[0]
    if not is_per_channel(constant):
        return None
    moved = b.redo(op, found[0])[0]
    b.origin = affine.origin
    return b.redo(affine, moved, _vector(b, constant))


def _response(b: Builder, layer: Op, shift: Value) -> Value:
    """Return what each output channel gains when `shift` is added to the input channels."""
    weights = layer.inputs[1]
    if layer.kind == "DEPTHWISE_CONV_2D":
        return b.mul(b.reduce("SUM", weights, (0, 1, 2), keep_dims=False), shift)
    column = b.unsqueeze(b.broadcast_to(shift, weights.shape[-1:]), 1)
    return b.reduce("SUM", b.matmul(weights, column), range(1, weights.rank), keep_dims=False)


def _can_absorb(op: Op) -> bool:
    """Return whether `op` is a layer whose weights may change and have an index for each input channel (no groups)."""
    return op.kind in _ABSORBING and _owns_weights(op) and op.inputs[1].shape[-1] == op.inputs[0].shape[-1]


def _takes_shift(op: Op) -> bool:
    return _can_absorb(op) and (op.attrs.get("padding") != "SAME" or op.inputs[1].shape[1:3] == (1, 1))


def _takes_scale(op: Op) -> bool:
    """Return whether `op` is such a layer, or a shift that is about to go into the layers after it."""
    shifts = op.kind in ("ADD", "SUB") and with_constant(op)
    return all(map(_takes_shift, op.output.users)) if shifts else _can_absorb(op)


def _plain_layer(x: Value) -> Op | None:
    return x.made_only_by(*LAYERS, unfused=True) if x.dtype == FLOAT32 else None


def _owns_weights(layer: Op) -> bool:
    """Return whether the weights may change. Shared ones would then be stored twice, and compact ones as floats."""
    weights = layer.inputs[1]
    return all(x.is_constant for x in layer.inputs[1:]) and len(weights.users) == 1 and not compact_of(weights)


def _scaling(b: Builder, op: Op) -> tuple[Value, Value] | None:
    """Return the tensor that `op` scales, and the factors as a vector."""
    found = with_constant(op)
    if not found or op.kind not in ("MUL", "DIV") or not _is_finite_vector(found[1]):
        return None
    scale = _vector(b, found[1] if op.kind == "MUL" else b.div(1, found[1]))
    return (found[0], scale) if _is_finite_vector(scale) else None


def _shifting(b: Builder, op: Op) -> tuple[Value, Value] | None:
    found = with_constant(op)
    if not found or op.kind not in ("ADD", "SUB") or not _is_finite_vector(found[1]):
        return None
    return found[0], _vector(b, found[1] if op.kind == "ADD" else b.emit("NEG", found[1]))


def _is_finite_vector(constant: Value) -> bool:
    return constant.dtype == FLOAT32 and is_per_channel(constant) and bool(np.isfinite(constant.array).all())


def _vector(b: Builder, constant: Value) -> Value:
    return b.reshape(constant, [constant.size])


def _bias(b: Builder, layer: Op) -> Value:
    return layer.inputs[2] if len(layer.inputs) > 2 else b.full(layer.output.shape[-1:], 0, layer.output.dtype)
