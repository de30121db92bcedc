"""Convolutions, pooling, matrix products, normalization and resizing."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from encircle.backends.tensorflow.exporter import Exporters, Tensor, TracedOperator, size_of

EXPORTERS = Exporters()
EXPORTERS.add_plain(LOG_SOFTMAX=tf.nn.log_softmax)


def _biased(x: Tensor, bias: Tensor) -> Tensor:
    return x if bias is None else tf.nn.bias_add(x, bias)


def _strides(operator: TracedOperator) -> list[int]:
    return [1, operator.options.strideH, operator.options.strideW, 1]


def _dilations(operator: TracedOperator) -> list[int]:
    return [1, operator.options.dilationHFactor, operator.options.dilationWFactor, 1]


@EXPORTERS.of("CONV_2D")
def conv_2d(operator: TracedOperator, x: Tensor, weights: Tensor, bias: Tensor = None) -> Tensor:
    kernel = tf.transpose(weights, [1, 2, 3, 0])
    return _biased(tf.nn.conv2d(x, kernel, _strides(operator), operator.padding, dilations=_dilations(operator)), bias)


@EXPORTERS.of("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(operator: TracedOperator, x: Tensor, weights: Tensor, bias: Tensor = None) -> Tensor:
    kernel = tf.reshape(weights, [*weights.shape[1:3], x.shape[3], -1])
    strides, dilations = _strides(operator), _dilations(operator)
    if strides[1] == strides[2] and max(dilations) == 1:
        return _biased(tf.nn.depthwise_conv2d(x, kernel, strides, operator.padding), bias)

    # TensorFlow's kernel takes neither unequal strides nor strides with dilation: pick from the dense result.
    dense = tf.nn.depthwise_conv2d(x, kernel, [1, 1, 1, 1], operator.padding, dilations=dilations[1:3])
    top, left = (
        _first_window(size_of(x, axis), (weights.shape[axis] - 1) * dilations[axis] + 1, strides[axis])
        if operator.padding == "SAME"
        else 0
        for axis in (1, 2)
    )
    return _biased(dense, bias)[:, top :: strides[1], left :: strides[2]]


def _first_window(size: Tensor, window: int, stride: int) -> Tensor:
    """The index, in a SAME convolution of stride 1, of the first window that one of `stride` computes."""
    padding = window - 1 - (size - 1) % stride
    larger = max if isinstance(padding, int) else tf.maximum
    return (window - 1) // 2 - larger(padding, 0) // 2


@EXPORTERS.of("TRANSPOSE_CONV")
def transpose_conv(operator: TracedOperator, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor = None) -> Tensor:
    kernel = tf.transpose(weights, [1, 2, 0, 3])
    return _biased(tf.nn.conv2d_transpose(x, kernel, shape, _strides(operator), operator.padding), bias)


@EXPORTERS.of("CONV_3D")
def conv_3d(operator: TracedOperator, x: Tensor, kernel: Tensor, bias: Tensor = None) -> Tensor:
    options = operator.options
    strides = [1, options.strideD, options.strideH, options.strideW, 1]
    dilations = [1, options.dilationDFactor, options.dilationHFactor, options.dilationWFactor, 1]
    return _biased(tf.nn.conv3d(x, kernel, strides, operator.padding, dilations=dilations), bias)


@EXPORTERS.of("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    operator: TracedOperator, shape: Tensor, kernel: Tensor, x: Tensor, bias: Tensor = None
) -> Tensor:
    options = operator.options
    strides = [1, options.strideD, options.strideH, options.strideW, 1]
    dilations = [1, options.dilationDFactor, options.dilationHFactor, options.dilationWFactor, 1]
    return _biased(tf.nn.conv3d_transpose(x, kernel, shape, strides, operator.padding, dilations=dilations), bias)


def pool(function: Callable[..., Tensor], operator: TracedOperator, x: Tensor) -> Tensor:
    window = [1, operator.options.filterHeight, operator.options.filterWidth, 1]
    return function(x, window, _strides(operator), operator.padding)


def resize(function: Callable[..., Tensor], operator: TracedOperator, x: Tensor, size: Tensor) -> Tensor:
    options = operator.options
    resized = function(
        images=x, size=size, align_corners=options.alignCorners, half_pixel_centers=options.halfPixelCenters
    )
    return tf.cast(resized, x.dtype)


EXPORTERS.update(
    AVERAGE_POOL_2D=partial(pool, tf.nn.avg_pool2d),
    MAX_POOL_2D=partial(pool, tf.nn.max_pool2d),
    RESIZE_BILINEAR=partial(resize, tf.raw_ops.ResizeBilinear),
    RESIZE_NEAREST_NEIGHBOR=partial(resize, tf.raw_ops.ResizeNearestNeighbor),
)


@EXPORTERS.of("FULLY_CONNECTED")
def fully_connected(operator: TracedOperator, x: Tensor, weights: Tensor, bias: Tensor = None) -> Tensor:
    rows = tf.reshape(x, [-1, size_of(weights, 1)])
    product = _biased(tf.matmul(rows, weights, transpose_b=True), bias)
    if not operator.options.keepNumDims or x.shape.rank == 2:
        return product
    return tf.reshape(product, [*(size_of(x, axis) for axis in range(x.shape.rank - 1)), size_of(weights, 0)])


@EXPORTERS.of("BATCH_MATMUL")
def batch_matmul(operator: TracedOperator, x: Tensor, y: Tensor) -> Tensor:
    return tf.matmul(x, y, adjoint_a=operator.options.adjX, adjoint_b=operator.options.adjY)


@EXPORTERS.of("SOFTMAX")
def softmax(operator: TracedOperator, x: Tensor) -> Tensor:
    return tf.nn.softmax(x if operator.options.beta == 1 else x * operator.options.beta)


@EXPORTERS.of("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(operator: TracedOperator, x: Tensor) -> Tensor:
    options = operator.options
    return tf.nn.local_response_normalization(x, options.radius, options.bias, options.alpha, options.beta)
