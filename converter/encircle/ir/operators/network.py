"""Declares convolutions, pools, resizing, matrix products, normalizations and the LSTM.

Images are channels-last, and `padding` is SAME or VALID.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import dims
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import INT16, Array
from encircle.ir.graph import Op, Value
from encircle.ir.operators.table import Axes, Effect, Result, Scales, broadcast_shapes, common_size, operator
from encircle.ir.operators.versions import (
    INT8_THEN_INT16,
    always,
    has_attribute,
    has_many_scales,
    hybrid,
    hybrid_per_channel,
    input_of,
)
from encircle.ir.operators.windows import Border, Slide, Window

Ints = tuple[int, ...]
_layer = partial(operator, effect=Effect.COMPUTES, fuses_clamp=True, scales=Scales.WEIGHTED, channel_axis=0)
_int4_weights = input_of(1, "int4")


def span(kernel: Dim, dilation: int) -> Dim:
    """Return how many elements a dilated kernel spans."""
    return (kernel - 1) * dilation + 1


def kernel_of(op: Op) -> Shape:
    """Return the taps of a convolution or a pool along each axis of the image."""
    return op.attrs.get("window") or op.inputs[1].shape[slice(3) if op.inputs[1].rank == 5 else slice(1, 3)]


def spans_of(op: Op) -> list[Dim]:
    """Return how many elements the window of a convolution or a pool spans along each axis of the image."""
    return list(map(span, kernel_of(op), op.attrs.get("dilations", (1, 1, 1))))


def same_padding(size: Dim, reach: Dim, stride: int) -> tuple[Dim, Dim]:
    """Return what SAME adds before and after an axis. The odd element goes to the end."""
    total = dims.maximum((dims.ceil_divide(size, stride) - 1) * stride + reach - size, 0)
    return total // 2, total - total // 2


def _windows(x: Value, kernel: Sequence[Dim], padding: str, strides: Ints, dilations: Ints) -> Shape:
    invalid_unless(min(strides + dilations) > 0, "strides and dilations must be positive")
    sizes = tuple(
        dims.ceil_divide(size if padding == "SAME" else size - span(taps, dilation) + 1, stride)
        for size, taps, stride, dilation in zip(x.shape[1:-1], kernel, strides, dilations, strict=True)
    )
    fits = not any(dims.at_least(0, size) for size in sizes)
    unsupported_unless(fits, f"a window of {list(kernel)} does not fit an image of {list(x.shape[1:-1])}")
    return (x.shape[0], *sizes)


def _window(op: Op, kernel: Sequence[Dim], dilations: Ints, border: Border) -> Window:
    slides = []
    for size, taps, dilation, stride in zip(
        op.inputs[0].shape[1:3], kernel, dilations, op.attrs["strides"], strict=True
    ):
        reach = span(taps, dilation)
        before = same_padding(size, reach, stride)[0] if op.attrs["padding"] == "SAME" else 0
        slides.append(Slide(dims.stored_size(reach), stride, dims.stored_size(before)))
    return Window(tuple(slides), border)


def _conv_window(op: Op) -> Window:
    return _window(op, op.inputs[1].shape[1:3], op.attrs["dilations"], Border.ZEROS)


def _pool_window(op: Op) -> Window:
    return _window(op, op.attrs["window"], (1, 1), Border.SKIPPED)


def _channels(count: Dim, bias: Value | None) -> Dim:
    return common_size(count, bias.size, "output channels and bias") if bias else count


def _is_grouped(op: Op) -> bool:
    return op.inputs[0].shape[3] != op.inputs[1].shape[3]


@_layer(
    "CONV_2D",
    Axes.FIXED,
    window=_conv_window,
    options="Conv2D",
    versions={2: hybrid, 3: "int8", 4: "int16", 5: hybrid_per_channel, 6: _is_grouped, 7: _int4_weights},
)
def conv(
    x: Value,
    weights: Value,
    bias: Value,
    *,
    padding: str,
    strides: Ints,
    dilations: Ints,
    activation: str | None = None,
) -> Result:
    """Weights are [out, height, width, in / groups]."""
    whole = not dims.differ(x.shape[3] % weights.shape[3], 0)
    invalid_unless(whole, "the input has {} channels and the weights take {}", x.shape[3], weights.shape[3])
    return x.dtype, (*_windows(x, weights.shape[1:3], padding, strides, dilations), _channels(weights.shape[0], bias))


def _is_dilated(op: Op) -> bool:
    return any(dilation > 1 for dilation in op.attrs["dilations"])


@_layer(
    "DEPTHWISE_CONV_2D",
    Axes.FIXED,
    channel_axis=3,
    window=_conv_window,
    options="DepthwiseConv2D",
    implied=lambda op: {"depth_multiplier": op.output.shape[3] // op.inputs[0].shape[3]},
    versions={2: _is_dilated, 3: "int8", 4: hybrid, 5: "int16", 6: hybrid_per_channel, 7: _int4_weights},
)
def depthwise_conv(
    x: Value,
    weights: Value,
    bias: Value,
    *,
    padding: str,
    strides: Ints,
    dilations: Ints,
    activation: str | None = None,
) -> Result:
    """Weights are [1, height, width, in * multiplier]."""
    return x.dtype, (*_windows(x, weights.shape[1:3], padding, strides, dilations), _channels(weights.shape[3], bias))


@operator("CONV_3D", Axes.FIXED, Effect.COMPUTES, options="Conv3D")
def conv_3d(x: Value, weights: Value, bias: Value, *, padding: str, strides: Ints, dilations: Ints) -> Result:
    """Weights are [depth, height, width, in, out]."""
    common_size(x.shape[4], weights.shape[3], "input channels and weights")
    return x.dtype, (*_windows(x, weights.shape[:3], padding, strides, dilations), _channels(weights.shape[4], bias))


@_layer(
    "TRANSPOSE_CONV",
    Axes.FIXED,
    operands=("shape", 1, 0, 2),
    options="TransposeConv",
    versions={3: always},  # Version 3 brought the bias.
    fuses_clamp=False,  # OpenVINO and OpenCV drop it silently, and the GPU and ONE's calibration refuse it.
)
@operator("CONV_3D_TRANSPOSE", Axes.FIXED, Effect.COMPUTES, operands=("shape", 1, 0, 2), options="Conv3D")
def transposed_conv(x: Value, weights: Value, bias: Value, *, shape: Shape, padding: str, strides: Ints) -> Result:
    """Weights are [out, height, width, in], or [depth, height, width, out, in]."""
    common_size(x.shape[-1], weights.shape[-1], "input channels and weights")
    _channels(shape[-1], bias)
    return x.dtype, shape


_pool = partial(operator, fuses_clamp=True, window=_pool_window, options="Pool2D", versions=INT8_THEN_INT16)


@_pool("AVERAGE_POOL_2D", Axes.FIXED, Effect.COMPUTES, scales=Scales.DICTATED)
@_pool("MAX_POOL_2D", Axes.FIXED, Effect.ORDERS, scales=Scales.SHARED)
def pool(x: Value, *, window: Ints, padding: str, strides: Ints, activation: str | None = None) -> Result:
    """Padded elements are ignored, and do not count toward an average's divisor."""
    return x.dtype, (*_windows(x, window, padding, strides, (1, 1)), x.shape[3])


@operator(
    "RESIZE_BILINEAR",
    Axes.FIXED,
    Effect.COMPUTES,
    scales=Scales.DICTATED,
    operands=(0, "size"),
    options="ResizeBilinear",
    versions={2: "int8", 3: has_attribute("half_pixel_centers"), 4: "int16"},
)
@operator(
    "RESIZE_NEAREST_NEIGHBOR",
    Axes.FIXED,
    Effect.MOVES,
    scales=Scales.SHARED,
    operands=(0, "size"),
    options="ResizeNearestNeighbor",
    versions={2: "int8", 3: has_attribute("half_pixel_centers", "align_corners"), 4: "int16"},
)
def resize(x: Value, *, size: Shape, align_corners: bool, half_pixel_centers: bool) -> Result:
    return x.dtype, (x.shape[0], *size, x.shape[3])


def _keeps_axes(op: Op) -> bool:
    return op.inputs[0].rank != 2 or bool(op.attrs.get("keep_num_dims"))


def _needs_later_channel_scales(op: Op) -> bool:
    """Per-channel scales for int16 came without a version of their own, and older kernels take the first for all."""
    return hybrid_per_channel(op) or (op.inputs[0].dtype == INT16 and has_many_scales(op.inputs[1]))


@_layer(
    "FULLY_CONNECTED",
    Axes.LAST,
    options="FullyConnected",
    implied=lambda op: {"keep_num_dims": _keeps_axes(op)},
    versions={
        3: hybrid,
        4: "int8",
        5: _keeps_axes,
        7: "int16",
        9: has_attribute("asymmetric_quantize_inputs"),
        10: _int4_weights,
        12: _needs_later_channel_scales,
        13: lambda op: _int4_weights(op) and op.output.dtype == INT16,
    },
)
def fully_connected(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    activation: str | None = None,
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Result:
    """Weights are [out, in]. The leading axes of `x` are kept. `keep_num_dims` sets that option even for a matrix."""
    common_size(x.shape[-1], weights.shape[1], "the inner sizes of the product")
    return x.dtype, (*x.shape[:-1], _channels(weights.shape[0], bias))


def _matmul(x: Array, y: Array, adj_x: bool, adj_y: bool) -> Array:
    """For a single column, BLAS would wake threads that spin for longer than the product takes."""
    x, y = x.mT if adj_x else x, y.mT if adj_y else y
    product: Array = np.einsum("...ij,...jk", x, y) if y.shape[-1] == 1 else x @ y
    return product


@operator(
    "BATCH_MATMUL",
    Axes.MATRICES,
    Effect.MODULAR,
    evaluate=_matmul,
    scales=Scales.FREE,
    options="BatchMatMul",
    versions=INT8_THEN_INT16,
)
def batch_matmul(x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Result:
    """Both operands have two axes or more."""
    invalid_unless(x.dtype == y.dtype, "operands have different types: {} and {}", x.dtype, y.dtype)
    rows, inner_x = x.shape[:-3:-1] if adj_x else x.shape[-2:]
    inner_y, columns = y.shape[:-3:-1] if adj_y else y.shape[-2:]
    common_size(inner_x, inner_y, "the inner sizes of the product")
    return x.dtype, (*broadcast_shapes(x.shape[:-2], y.shape[:-2]), rows, columns)


@operator("INSTANCE_NORM", Axes.FIXED, Effect.COMPUTES, options="InstanceNorm")
def instance_norm(x: Value, gamma: Value, beta: Value, *, epsilon: float) -> Result:
    """Only Circle has it.

    `x` is [batch, height, width, channels], or [batch, channels, length]. `gamma` and `beta` have an entry for each
    channel.
    """
    return x.dtype, x.shape


@operator("RMS_NORM", Axes.LAST, Effect.COMPUTES, options="RmsNorm")
def rms_norm(x: Value, gamma: Value, *, epsilon: float) -> Result:
    """Only Circle has it. `gamma` has an entry for each index of the last axis."""
    return x.dtype, x.shape


SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
GATES = 4


@operator(
    SEQUENCE_LSTM,
    Axes.FIXED,
    Effect.COMPUTES,
    scales=Scales.GATED,
    options="UnidirectionalSequenceLSTM",
    implied=lambda op: {"activation": "TANH", "time_major": True},
)
def sequence_lstm(x: Value, *parameters: Value) -> Result:
    """`x` is [steps, batch, features], and the state starts at zero. The kernel keeps it until the app resets it.

    Four weights for `x` follow, four for the last output, and four biases: of the input, forget, cell and output gates.
    """
    common_size(x.shape[2], parameters[0].shape[1], "the input's features and the weights")
    return x.dtype, (*x.shape[:2], parameters[0].shape[0])
