"""Reads and replaces the weights of float layers, and works on the rows of their inputs."""

import numpy as np

from encircle.ir.constants import Constant
from encircle.ir.dtypes import FLOAT32, Array
from encircle.ir.graph import Op, Value
from encircle.quantization.calibration.job import Job
from encircle.quantization.kernels.weighted_layers import CHANNEL_AXES, channels_of, takes_channels

# Reading and replacing the weights of a float layer.


def is_editable(op: Op | None, job: Job) -> bool:
    """Whether it is a layer with float weights of its own. Changing shared ones would store them twice."""
    if op is None or op.kind not in CHANNEL_AXES or op.origin in job.kept or op.inputs[0].constant:
        return False
    weights = op.inputs[1]
    has_constants = all(x.is_constant and x.dtype == FLOAT32 and x.size for x in op.inputs[1:])
    return has_constants and len(weights.users) == 1 and isinstance(op.inputs[0].shape[-1], int)


def has_one_scale(layer: Op, job: Job) -> bool:
    return channels_of(layer.output) > 1 and (job.per_tensor or not takes_channels(job.target, layer, job.dtype))


def mixes_all_channels(layer: Op) -> bool:
    """Whether its weights are [out, ..., in], which rules out depthwise and grouped layers."""
    return layer.kind != "DEPTHWISE_CONV_2D" and layer.inputs[1].shape[-1] == layer.inputs[0].shape[-1]


def floats(array: Array) -> Value:
    return Value.holding(Constant.of(np.asarray(array), FLOAT32))


def bias_of(layer: Op) -> Array:
    bias = layer.inputs[2].array if len(layer.inputs) > 2 else np.float32(0)
    return np.broadcast_to(bias, channels_of(layer.output))


def set_weights(layer: Op, weights: Array, bias: Array) -> None:
    layer.set_inputs([layer.inputs[0], floats(weights), floats(bias)])


def unname(x: Value) -> None:
    """For a value that no longer holds its ONNX tensor."""
    x.name = x.order = None


# A row is what lies along the last axis: the channels of a pixel, or the features of a token.

_SPATIAL = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")


def moves_rows(op: Op) -> bool:
    """Whether it only picks, joins or sums whole rows. Any linear map of the rows can then go before or after it."""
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
    return op.kind in _SPATIAL and not op.attrs.get("activation")
