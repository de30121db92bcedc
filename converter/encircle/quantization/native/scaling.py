"""Folds a constant factor after a layer, as a batch norm leaves one, into the scales of its quantized weights."""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT8
from encircle.ir.graph import Op, Quantization
from encircle.passes.patterns import is_per_channel, with_constant
from encircle.passes.rewriting import Replacement, Rules
from encircle.quantization.native.layers import CHANNEL_AXES

rules = Rules()


@rules.on("MUL")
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
