"""Decides whether a constant shift or scale can go into a layer without costing digits.

A layer that takes in the shift of its input sums large terms that then cancel, and one that takes in uneven scales has
weights of very different sizes. Either is harmless only where the source loses about as many digits by itself.
"""

from enum import Enum, auto

import numpy as np

from encircle.analysis.norms import match_norm
from encircle.ir import Array, Op, Value, is_float
from encircle.ir.operators import COPYING, Effect
from encircle.ir.roles import data_operands, effect_of


class Rounding(Enum):
    """Says what is quantized or rounded after the folding, beyond what float32 does."""

    NOTHING = auto()
    WEIGHTS = auto()
    """The weights are quantized, and integer kernels also quantize each row of their input."""
    ALL_TENSORS = auto()


_LARGEST_SHIFT = 16
"""Even where folding is as exact as the source, the two differ by float32's rounding of the shift."""
_LARGEST_GAIN = 4
"""Scales that differ by this factor cost the smallest weights two bits."""
_SCALING = ("MUL", "DIV")
_AFFINE = ("ADD", "SUB", *_SCALING)
_EXACT = ("ADD", "SUB", "ABS", "NEG", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")
"""These may give their operands' digits unchanged."""
_WHOLE = ("CAST", "CEIL", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "ROUND", "SIGN")
_HORIZON = 8


def layer_takes_shift(shifting: Op, shift: Array, rounding: Rounding) -> bool:
    """Return whether the layer behind `shifting` may read that operator's operand, and add the shift to its bias."""
    x = shifting.inputs[0]
    if _holds_pixels(_before(x, _SCALING)):
        return True
    if np.abs(shift).max(initial=0) > _LARGEST_SHIFT:
        return False
    if rounding is Rounding.NOTHING:
        return _is_rounded(x, _HORIZON)
    return _is_rounded_anyway(x, rounding) or _is_centred_by_statistics(shifting, shift)


def layer_takes_input_scale(x: Value, scale: Array, rounding: Rounding) -> bool:
    """Return whether the layer that reads `x * scale` may read `x`, and multiply its weights."""
    if _holds_pixels(_before(x, _AFFINE)):
        return True
    if not _keeps_exponents(np.abs(scale).max(initial=0, keepdims=True), rounding):
        return False
    is_even = np.abs(scale).max() <= _LARGEST_GAIN * np.abs(scale).min()
    return rounding is Rounding.NOTHING or is_even or _is_rounded_anyway(x, rounding)


def layer_takes_output_scale(scaling: Op, scale: Array, rounding: Rounding) -> bool:
    """Return whether the layer before `scaling` may multiply its weights by `scale`.

    Each output channel is quantized by itself, so only the range of float16 matters. A batch norm restores that range.
    """
    if rounding is Rounding.WEIGHTS and scaling.origin.op_type != "BatchNormalization":
        return _keeps_exponents(scale, rounding)
    return bool(np.abs(scale).max(initial=0) <= 2.0**60)


def _keeps_exponents(scale: Array, rounding: Rounding) -> bool:
    """Return whether `scale` is moderate enough for weights, or the scales of their blocks, in float16."""
    limit = 2.0**8 if rounding is Rounding.WEIGHTS else 2.0**60
    return bool(((1 / limit <= np.abs(scale)) & (np.abs(scale) <= limit)).all())


def _before(x: Value, kinds: tuple[str, ...]) -> Value:
    """Return the tensor from which `x` comes by moves, and by these operators with a constant."""
    for _ in range(_HORIZON):
        op = x.made_by(*COPYING, *kinds, unfused=True)
        if op is None or not all(each.is_constant for each in op.inputs[1:]):
            break
        x = op.inputs[0]
    return x


def _holds_pixels(x: Value) -> bool:
    """Return whether `x` holds 8-bit values. They are 1/255 of their range apart, so no shift reveals finer digits."""
    if cast := x.made_by("CAST"):
        return cast.inputs[0].dtype.itemsize == 1
    image = x.graph.interface.image if x.graph and not x.producer else None
    return image is not None and image.name == x.name


def _is_rounded(x: Value, horizon: int) -> bool:
    """Return whether float32 has rounded `x` in the source, which has then lost the digits that folding would lose."""
    op = x.producer
    if op is None or not horizon or op.graphs or op.kind in _WHOLE:
        return False
    if op.kind in ("MAXIMUM", "MINIMUM") and any(each.constant for each in op.inputs):
        return False  # It gives its limit exactly, and a shift may cancel that.
    if op.kind in _SCALING and op.inputs[1].is_constant:
        has_power_of_two = (np.abs(np.frexp(op.inputs[1].array)[0]) == 0.5).any()
        return not has_power_of_two or _is_rounded(op.inputs[0], horizon - 1)
    if op.kind in _EXACT or effect_of(op) in (Effect.MOVES, Effect.ORDERS):
        operands = [each for each in data_operands(op) if not each.constant and is_float(each.dtype)]
        quantifier = any if op.kind in ("ADD", "SUB") else all
        return quantifier(_is_rounded(each, horizon - 1) for each in operands)
    return True


def _is_rounded_anyway(x: Value, rounding: Rounding) -> bool:
    """Return whether quantization costs `x` as many digits as the folding would.

    A calibrated model quantizes all that it computes, and a normalized row fills its range in any mode.
    """
    if rounding is Rounding.ALL_TENSORS:
        return _before(x, _AFFINE).producer is not None
    op = _before(x, _SCALING).producer
    return op is not None and match_norm(op) is not None


def _is_centred_by_statistics(shifting: Op, shift: Array) -> bool:
    """Return whether this is a batch norm's small shift, which is the mean in units of the measured deviation."""
    return shifting.origin.op_type == "BatchNormalization" and bool(np.abs(shift).max() <= _LARGEST_GAIN)
