"""Convolutions, pools, resizing and matrix products. Images are channels-last; `padding` is SAME or VALID."""

from collections.abc import Sequence

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import Array
from encircle.ir.graph import Value
from encircle.ir.operators.table import Result, broadcast_shapes, common_size, operator

Ints = tuple[int, ...]
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
RESIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")


def span(kernel: Dim, dilation: int) -> Dim:
    """How far a dilated kernel reaches."""
    return (kernel - 1) * dilation + 1


def same_padding(size: Dim, reach: Dim, stride: int) -> tuple[Dim, Dim]:
    """What SAME adds before and after an axis: the odd element goes to the end."""
    total = dims.maximum((dims.ceil_divide(size, stride) - 1) * stride + reach - size, 0)
    return total // 2, total - total // 2


def _windows(x: Value, kernel: Sequence[Dim], padding: str, strides: Ints, dilations: Ints) -> Shape:
    invalid_unless(min(strides + dilations) > 0, "strides and dilations must be positive")
    sizes = tuple(
        dims.ceil_divide(size if padding == "SAME" else size - span(taps, dilation) + 1, stride)
        for size, taps, stride, dilation in zip(x.shape[1:-1], kernel, strides, dilations, strict=True)
    )
    fits = not any(dims.at_least(0, size) for size in sizes)
    invalid_unless(fits, "a window of {} does not fit an image of {}", list(kernel), list(x.shape[1:-1]))
    return (x.shape[0], *sizes)


def _channels(count: Dim, bias: Value | None) -> Dim:
    return common_size(count, bias.size, "output channels and bias") if bias else count


@operator("CONV_2D")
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


@operator("DEPTHWISE_CONV_2D")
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


@operator("CONV_3D")
def conv_3d(x: Value, weights: Value, bias: Value, *, padding: str, strides: Ints, dilations: Ints) -> Result:
    """Weights are [depth, height, width, in, out]."""
    common_size(x.shape[4], weights.shape[3], "input channels and weights")
    return x.dtype, (*_windows(x, weights.shape[:3], padding, strides, dilations), _channels(weights.shape[4], bias))


@operator("TRANSPOSE_CONV", operands=("shape", 1, 0, 2))
@operator("CONV_3D_TRANSPOSE", operands=("shape", 1, 0, 2))
def transposed_conv(
    x: Value, weights: Value, bias: Value, *, shape: Shape, padding: str, strides: Ints, activation: str | None = None
) -> Result:
    """Weights are [out, height, width, in], or [depth, height, width, out, in]."""
    common_size(x.shape[-1], weights.shape[-1], "input channels and weights")
    _channels(shape[-1], bias)
    return x.dtype, shape


@operator(*POOLS)
def pool(x: Value, *, window: Ints, padding: str, strides: Ints, activation: str | None = None) -> Result:
    """Padding is no part of any window, nor of the average's divisor."""
    return x.dtype, (*_windows(x, window, padding, strides, (1, 1)), x.shape[3])


@operator(*RESIZES, operands=(0, "size"))
def resize(x: Value, *, size: Shape, align_corners: bool, half_pixel_centers: bool) -> Result:
    return x.dtype, (x.shape[0], *size, x.shape[3])


@operator("FULLY_CONNECTED")
def fully_connected(
    x: Value, weights: Value, bias: Value | None = None, *, activation: str | None = None, keep_num_dims: bool = False
) -> Result:
    """Weights are [out, in]. The leading axes of `x` are kept; `keep_num_dims` has the file say so of a matrix too."""
    common_size(x.shape[-1], weights.shape[1], "the inner sizes of the product")
    return x.dtype, (*x.shape[:-1], _channels(weights.shape[0], bias))


def _matmul(x: Array, y: Array, adj_x: bool, adj_y: bool) -> Array:
    product: Array = (x.mT if adj_x else x) @ (y.mT if adj_y else y)
    return product


@operator("BATCH_MATMUL", evaluate=_matmul)
def batch_matmul(x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Result:
    """Both have two axes or more."""
    invalid_unless(x.dtype == y.dtype, "operands have different types: {} and {}", x.dtype, y.dtype)
    rows, inner_x = x.shape[:-3:-1] if adj_x else x.shape[-2:]
    inner_y, columns = y.shape[:-3:-1] if adj_y else y.shape[-2:]
    common_size(inner_x, inner_y, "the inner sizes of the product")
    return x.dtype, (*broadcast_shapes(x.shape[:-2], y.shape[:-2]), rows, columns)
