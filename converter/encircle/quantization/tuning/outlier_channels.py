"""Gives the few channels of a feed-forward block that grow huge a branch of their own, and so a scale of their own.

Equalization cannot narrow them, since no factor passes through GELU. The two branches have the multiply-adds of one.
"""

import numpy as np

from encircle.ir import Array, Builder, Graph, Op, Value
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.heuristics import MIN_OUTLIER_GAIN, MIN_OUTLIER_ROWS
from encircle.quantization.tuning.float_layers import bias_of, float_constant, is_editable, linear_producer


def separate_outlier_channels(graph: Graph, calib: Calibration) -> bool:
    """Split each FULLY_CONNECTED, GELU and FULLY_CONNECTED that has such channels, and add up the two results."""
    if calib.widens_to_float:
        return False
    chosen = {op: outliers for op in graph.ops if (outliers := _outliers_before(op, calib)) is not None}

    def split(b: Builder, op: Op) -> Replacement:
        if op not in chosen:
            return None
        usual = _branch(b, op, ~chosen[op], bias_of(op))
        return b.add(usual, _branch(b, op, chosen[op], np.zeros_like(bias_of(op))))

    rewrite(graph, split)
    return bool(chosen)


def _outliers_before(layer: Op, calib: Calibration) -> Array | None:
    """Return the mask of the channels whose separation lowers the rounding noise most, if that is worth it."""
    if layer.kind != "FULLY_CONNECTED" or not is_editable(layer, calib) or layer.activation:
        return None
    gelu = layer.inputs[0].made_only_by("GELU")
    first = linear_producer(gelu.inputs[0], calib) if gelu else None
    if not gelu or not first or first.kind != layer.kind or len(first.output.users) > 1:
        return None
    extremes = calib.observations.extremes.get(gelu.output)
    if gelu.origin in calib.keep_float or not extremes or extremes.rows < MIN_OUTLIER_ROWS:
        return None
    highs = np.sort(extremes.high.clip(min=0).astype(np.float64))[::-1]
    counts = np.arange(len(highs))
    noises = counts * highs[0] ** 2 + (len(highs) - counts) * highs**2
    best = int(noises.argmin())
    return extremes.high > highs[best] if MIN_OUTLIER_GAIN * noises[best] < noises[0] else None


def _branch(b: Builder, last: Op, channels: Array, bias: Array) -> Value:
    """Emit the block that ends in `last`, with only these of its inner channels."""
    gelu = last.inputs[0].producer
    first = gelu and gelu.inputs[0].producer
    assert gelu
    assert first
    b.origin = first.origin
    weights, shifts = float_constant(first.inputs[1].array[channels]), float_constant(bias_of(first)[channels])
    [inner] = b.redo(first, first.inputs[0], weights, shifts)
    b.origin = gelu.origin
    [activated] = b.redo(gelu, inner)
    b.origin = last.origin
    return b.redo(last, activated, float_constant(last.inputs[1].array[:, channels]), float_constant(bias))[0]
