"""Rounds a layer's weights to int8."""

import numpy as np

from encircle.ir.dtypes import FLOAT32, INT8, Array
from encircle.ir.graph import Op
from encircle.quantization.calibration.job import Job, Weights
from encircle.quantization.kernels.qparams import Grid
from encircle.quantization.kernels.weighted_layers import CHANNEL_AXES, takes_channels

STEPS = 127
_BIAS_STEPS = {1: 2.0**30, 2: 2.0**38}
"""By the bytes of an activation: half of what the sums can hold."""
_FINEST = 2.0**-20
"""Of the widest channel's scale. Kernels lose a channel whose own is far smaller."""


def weight_scales(layer: Op, weights: Array, source: Grid, job: Job) -> Array:
    """A bias is counted in steps of input times weight, so a channel whose weights have vanished gets coarser ones."""
    axis = CHANNEL_AXES[layer.kind]
    others = tuple(each for each in range(weights.ndim) if each != axis)
    scales = np.maximum(weights.max(others), -weights.min(others)).astype(np.float64) / STEPS
    if len(layer.inputs) > 2 and layer.inputs[2].is_constant:
        scales = np.maximum(scales, np.abs(layer.inputs[2].array) / (source.scale * _BIAS_STEPS[source.dtype.itemsize]))
    widest = scales.max() or 1.0
    one_scale = job.per_tensor or not takes_channels(job.target, layer, source.dtype)
    return np.array([widest] if one_scale else np.maximum(scales, widest * _FINEST), FLOAT32)


def along_channels(layer: Op, scales: Array) -> Array:
    """The scales in a shape that broadcasts over the weights."""
    return scales.reshape(-1, *[1] * (layer.inputs[1].rank - CHANNEL_AXES[layer.kind] - 1))


def round_to_nearest(layer: Op, source: Grid, job: Job) -> Weights:
    weights = layer.inputs[1].array
    scales = weight_scales(layer, weights, source, job)
    steps = weights / along_channels(layer, scales)
    return Weights(np.rint(steps, out=steps).astype(INT8, order="C"), scales)
