"""Reads and replaces the weights of float layers, counts their work, and tells which operators treat rows as a whole.

A row is what lies along the last axis: the channels of a pixel, or the features of a token.
"""

import math

import numpy as np

from encircle.ir import FLOAT32, Array, Constant, Op, Value
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.kernels.availability import takes_per_channel
from encircle.quantization.qparams import CHANNEL_AXES, channels_of

_SPATIAL = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")


def is_editable(op: Op | None, calib: Calibration) -> bool:
    """Return whether `op` is a layer with float weights of its own. Changing shared ones would store them twice."""
    if op is None or op.kind not in CHANNEL_AXES or op.origin in calib.keep_float or op.inputs[0].constant:
        return False
    weights = op.inputs[1]
    has_constants = all(x.is_constant and x.dtype == FLOAT32 and x.size for x in op.inputs[1:])
    return has_constants and len(weights.users) == 1 and isinstance(op.inputs[0].shape[-1], int)


def linear_producer(x: Value, calib: Calibration) -> Op | None:
    """Return the editable layer that computes `x`, if it has no fused activation."""
    layer = x.made_by(*CHANNEL_AXES, unfused=True)
    return layer if is_editable(layer, calib) else None


def has_one_scale(layer: Op, calib: Calibration) -> bool:
    is_per_tensor = calib.per_tensor or not takes_per_channel(calib.target, layer, calib.dtype)
    return is_per_tensor and channels_of(layer.output) > 1


def mixes_all_channels(layer: Op) -> bool:
    """Return whether the weights are [outputs, ..., inputs], which rules out depthwise and grouped layers."""
    return layer.kind != "DEPTHWISE_CONV_2D" and layer.inputs[1].shape[-1] == layer.inputs[0].shape[-1]


def float_constant(array: Array) -> Value:
    return Value.holding(Constant.of(np.asarray(array), FLOAT32))


def bias_of(layer: Op) -> Array:
    bias = layer.inputs[2].array if len(layer.inputs) > 2 else np.float32(0)
    return np.broadcast_to(bias, channels_of(layer.output))


def set_weights(layer: Op, weights: Array, bias: Array) -> None:
    layer.set_inputs([layer.inputs[0], float_constant(weights), float_constant(bias)])


def unname(*tensors: Value) -> None:
    """Take the ONNX names from tensors whose contents have changed, so that verification does not compare them."""
    for x in tensors:
        x.name = x.order = None


def moves_rows(op: Op) -> bool:
    """Return whether `op` only picks, joins or sums whole rows, and so commutes with any linear map of the rows."""
    if not op.inputs or not op.outputs or not op.inputs[0].rank:
        return False
    x, last = op.inputs[0], op.inputs[0].rank - 1
    match op.kind:
        case "RESHAPE":
            return x.shape[-1:] == op.output.shape[-1:]
        case "TRANSPOSE":
            return bool(op.attrs["perm"][-1] == last)
        case "CONCATENATION" | "SPLIT" | "SPLIT_V" | "GATHER":
            return bool(op.attrs["axis"] != last)
        case "MEAN" | "SUM":
            return last not in op.attrs["axes"]
        case "PAD":
            return bool(op.attrs["paddings"][-1] == (0, 0))
        case "STRIDED_SLICE":
            return x.shape[-1:] == op.output.shape[-1:] and op.attrs["strides"][-1] == 1
    return op.kind in _SPATIAL and not op.activation


def multiply_adds(op: Op) -> float:
    """Count the multiply-adds of a layer or a matrix product. A dynamic dimension counts as 1."""
    return terms_per_sum(op) * static_product(*op.output.shape)


def terms_per_sum(op: Op) -> float:
    if op.kind == "BATCH_MATMUL":
        return static_product(op.inputs[0].shape[-2 if op.attrs["adj_x"] else -1])
    if op.kind in CHANNEL_AXES:
        return static_product(*op.inputs[1].shape) / static_product(op.output.shape[-1])
    return 0


def static_product(*sizes: object) -> float:
    return math.prod(size for size in sizes if isinstance(size, int))
