"""Gives each TFLite operator its form in TensorFlow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import tensorflow as tf

from encircle.backends.flatbuffer.schema import Schema, Table

Tensor = Any
"""This is a TensorFlow tensor, or None for an optional input that is absent."""


@dataclass(frozen=True)
class Subgraph:
    """A branch or loop part: calling it adds its operators to the graph that is being traced."""

    call: Callable[[Sequence[Tensor]], list[Tensor]]
    input_shapes: list[tf.TensorShape]


@dataclass(frozen=True)
class TracedOperator:
    """An operator as its exporter sees it. `output_types` has an entry for each output."""

    schema: Schema
    options: Table
    output_types: list[tf.DType]
    subgraph: Callable[[int], Subgraph]

    @property
    def padding(self) -> str:
        return self.schema.name("Padding", self.options.padding)


Exporter = Callable[..., Tensor]
_Function = TypeVar("_Function", bound=Exporter)


class Exporters(dict[str, Exporter]):
    """Exporters by operator name. Each takes the `TracedOperator` and its inputs, and returns one output or a list."""

    def of(self, *names: str) -> Callable[[_Function], _Function]:
        def register(exporter: _Function) -> _Function:
            self.update(dict.fromkeys(names, exporter))
            return exporter

        return register

    def add_plain(self, **functions: Callable[..., Tensor]) -> None:
        """Add operators that are a TensorFlow function of the same inputs."""
        self.update({name: _ignoring_options(function) for name, function in functions.items()})


def _ignoring_options(function: Callable[..., Tensor]) -> Exporter:
    return lambda _, *inputs: function(*inputs)


def _size_of(x: Tensor, axis: int) -> Tensor:
    """Return the size of an axis: a number if it is known, and else a tensor."""
    return tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]


EXPORTERS = Exporters()


# These operators work on each element alone.

EXPORTERS.add_plain(
    ABS=tf.abs,
    ADD=tf.add,
    ATAN2=tf.atan2,
    CEIL=tf.math.ceil,
    COS=tf.cos,
    DIV=lambda x, y: tf.realdiv(x, y) if x.dtype.is_floating else tf.raw_ops.Div(x=x, y=y),
    ELU=tf.nn.elu,
    EQUAL=tf.equal,
    EXP=tf.exp,
    FLOOR=tf.floor,
    FLOOR_DIV=lambda x, y: tf.raw_ops.FloorDiv(x=x, y=y),
    FLOOR_MOD=tf.math.floormod,
    GREATER=tf.greater,
    GREATER_EQUAL=tf.greater_equal,
    HARD_SWISH=lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
    LESS=tf.less,
    LESS_EQUAL=tf.less_equal,
    LOG=tf.math.log,
    LOGICAL_AND=tf.logical_and,
    LOGICAL_NOT=tf.logical_not,
    LOGICAL_OR=tf.logical_or,
    LOGISTIC=tf.sigmoid,
    MAXIMUM=tf.maximum,
    MINIMUM=tf.minimum,
    MUL=tf.multiply,
    NEG=tf.negative,
    NOT_EQUAL=tf.not_equal,
    POW=tf.pow,
    PRELU=lambda x, slope: tf.nn.relu(x) + -slope * tf.nn.relu(-x),
    RELU=tf.nn.relu,
    RELU6=tf.nn.relu6,
    RELU_0_TO_1=lambda x: tf.maximum(tf.minimum(x, 1.0), 0.0),
    RELU_N1_TO_1=lambda x: tf.maximum(tf.minimum(x, 1.0), -1.0),
    ROUND=tf.round,
    RSQRT=tf.math.rsqrt,
    SELECT_V2=tf.where,
    SIGN=tf.sign,
    SIN=tf.sin,
    SQRT=tf.sqrt,
    SQUARE=tf.square,
    SQUARED_DIFFERENCE=tf.math.squared_difference,
    SUB=tf.subtract,
    TANH=tf.tanh,
)


@EXPORTERS.of("CAST", "QUANTIZE", "DEQUANTIZE")
def cast(operator: TracedOperator, x: Tensor) -> Tensor:
    """The tracer rounds and scales quantized tensors itself, so QUANTIZE and DEQUANTIZE are only casts here."""
    return tf.cast(x, operator.output_types[0])


@EXPORTERS.of("BITCAST")
def bitcast(operator: TracedOperator, x: Tensor) -> Tensor:
    return tf.bitcast(x, operator.output_types[0])


@EXPORTERS.of("GELU")
def gelu(operator: TracedOperator, x: Tensor) -> Tensor:
    return tf.nn.gelu(x, approximate=operator.options.approximate)


@EXPORTERS.of("LEAKY_RELU")
def leaky_relu(operator: TracedOperator, x: Tensor) -> Tensor:
    return tf.nn.leaky_relu(x, operator.options.alpha)


@EXPORTERS.of("MULTINOMIAL")
def multinomial(operator: TracedOperator, logits: Tensor, count: Tensor) -> Tensor:
    options = operator.options
    return tf.raw_ops.Multinomial(
        logits=logits,
        num_samples=tf.reshape(count, []),
        seed=options.seed,
        seed2=options.seed2,
        output_dtype=operator.output_types[0],
    )


@EXPORTERS.of("RANDOM_UNIFORM")
def random_uniform(operator: TracedOperator, shape: Tensor) -> Tensor:
    options = operator.options
    return tf.raw_ops.RandomUniform(shape=shape, dtype=tf.float32, seed=options.seed, seed2=options.seed2)


@EXPORTERS.of("RANDOM_STANDARD_NORMAL")
def random_normal(operator: TracedOperator, shape: Tensor) -> Tensor:
    options = operator.options
    return tf.raw_ops.RandomStandardNormal(shape=shape, dtype=tf.float32, seed=options.seed, seed2=options.seed2)


# These are the convolutions, poolings, matrix products, normalizations and resizings.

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
        _first_window(_size_of(x, axis), (weights.shape[axis] - 1) * dilations[axis] + 1, strides[axis])
        if operator.padding == "SAME"
        else 0
        for axis in (1, 2)
    )
    return _biased(dense, bias)[:, top :: strides[1], left :: strides[2]]


def _first_window(size: Tensor, window: int, stride: int) -> Tensor:
    """Return the index, in a SAME convolution of stride 1, of the first window that one of `stride` computes."""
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
    rows = tf.reshape(x, [-1, _size_of(weights, 1)])
    product = _biased(tf.matmul(rows, weights, transpose_b=True), bias)
    if not operator.options.keepNumDims or x.shape.rank == 2:
        return product
    return tf.reshape(product, [*(_size_of(x, axis) for axis in range(x.shape.rank - 1)), _size_of(weights, 0)])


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


# These operators make, pick or rearrange elements.

EXPORTERS.add_plain(
    BROADCAST_TO=tf.broadcast_to,
    PAD=tf.pad,
    PADV2=lambda x, amounts, value: tf.raw_ops.PadV2(input=x, paddings=amounts, constant_values=tf.reshape(value, [])),
    RANGE=lambda start, limit, delta: tf.range(*(tf.reshape(x, []) for x in (start, limit, delta))),
    RESHAPE=tf.reshape,
    REVERSE_V2=tf.reverse,
    SCATTER_ND=tf.scatter_nd,
    SLICE=tf.slice,
    SQUEEZE=tf.squeeze,
    TILE=tf.tile,
    TRANSPOSE=tf.transpose,
    WHERE=tf.where,
)


@EXPORTERS.of("CONCATENATION")
def concatenation(operator: TracedOperator, *parts: Tensor) -> Tensor:
    return tf.concat(parts, operator.options.axis)


@EXPORTERS.of("SPLIT")
def split(operator: TracedOperator, axis: Tensor, x: Tensor) -> Tensor:
    return tf.split(x, operator.options.numSplits, tf.reshape(axis, []))


@EXPORTERS.of("SPLIT_V")
def split_v(operator: TracedOperator, x: Tensor, sizes: Tensor, axis: Tensor) -> Tensor:
    return tf.split(x, sizes, tf.reshape(axis, []), operator.options.numSplits)


@EXPORTERS.of("SHAPE")
def shape(operator: TracedOperator, x: Tensor) -> Tensor:
    return tf.shape(x, operator.output_types[0])


@EXPORTERS.of("STRIDED_SLICE")
def strided_slice(operator: TracedOperator, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    """TensorFlow's converter makes a SLICE of constant bounds, which fails where one lies beyond a dynamic axis."""
    end_mask, ends, begins = operator.options.endMask, tf.get_static_value(end), tf.get_static_value(begin)
    if ends is not None and begins is not None:
        end_mask |= sum(1 << axis for axis, bound in enumerate(ends) if bound == tf.int32.max)
        bounded = [bool(bound or ~end_mask >> axis & 1) for axis, bound in enumerate(begins)]
        if any(size is None and is_bounded for size, is_bounded in zip(x.shape, bounded, strict=True)):
            end = tf.minimum(end, tf.shape(x))
    return tf.strided_slice(x, begin, end, strides, operator.options.beginMask, end_mask)


@EXPORTERS.of("EMBEDDING_LOOKUP")
def embedding_lookup(operator: TracedOperator, indices: Tensor, table: Tensor) -> Tensor:
    return tf.gather(table, indices)


@EXPORTERS.of("GATHER")
def gather(operator: TracedOperator, x: Tensor, indices: Tensor) -> Tensor:
    return tf.gather(x, indices, axis=operator.options.axis, batch_dims=operator.options.batchDims)


@EXPORTERS.of("MIRROR_PAD")
def mirror_pad(operator: TracedOperator, x: Tensor, amounts: Tensor) -> Tensor:
    return tf.pad(x, amounts, operator.schema.name("MirrorPadMode", operator.options.mode))


@EXPORTERS.of("REVERSE_SEQUENCE")
def reverse_sequence(operator: TracedOperator, x: Tensor, lengths: Tensor) -> Tensor:
    return tf.reverse_sequence(x, lengths, operator.options.seqDim, operator.options.batchDim)


@EXPORTERS.of("DEPTH_TO_SPACE")
def depth_to_space(operator: TracedOperator, x: Tensor) -> Tensor:
    return tf.nn.depth_to_space(x, operator.options.blockSize)


@EXPORTERS.of("SPACE_TO_DEPTH")
def space_to_depth(operator: TracedOperator, x: Tensor) -> Tensor:
    return tf.nn.space_to_depth(x, operator.options.blockSize)


@EXPORTERS.of("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(_: TracedOperator, x: Tensor, update: Tensor, start: Tensor) -> Tensor:
    """TensorFlow has this operator only for XLA, so it is written as a padding and a selection."""
    room = tf.shape(x) - tf.shape(update)
    before = tf.maximum(tf.minimum(tf.cast(start, tf.int32), room), 0)
    amounts = tf.stack([before, room - before], axis=1)
    is_updated = tf.pad(tf.ones_like(update, tf.float32), amounts) > 0
    return tf.where(is_updated, tf.pad(update, amounts), x)


# These operators combine or rank elements.

EXPORTERS.add_plain(
    TOPK_V2=lambda x, count: tf.math.top_k(x, tf.reshape(count, [])),
    UNSORTED_SEGMENT_MAX=tf.math.unsorted_segment_max,
    UNSORTED_SEGMENT_SUM=tf.math.unsorted_segment_sum,
)


def reduce(function: Callable[..., Tensor], operator: TracedOperator, x: Tensor, axes: Tensor) -> Tensor:
    return function(x, axes, keepdims=operator.options.keepDims)


def find_extreme(function: Callable[..., Tensor], operator: TracedOperator, x: Tensor, axis: Tensor) -> Tensor:
    return function(x, tf.reshape(axis, []), output_type=operator.output_types[0])


EXPORTERS.update(
    ARG_MAX=partial(find_extreme, tf.argmax),
    ARG_MIN=partial(find_extreme, tf.argmin),
    MEAN=partial(reduce, tf.reduce_mean),
    REDUCE_ALL=partial(reduce, tf.reduce_all),
    REDUCE_ANY=partial(reduce, tf.reduce_any),
    REDUCE_MAX=partial(reduce, tf.reduce_max),
    REDUCE_MIN=partial(reduce, tf.reduce_min),
    REDUCE_PROD=partial(reduce, tf.reduce_prod),
    SUM=partial(reduce, tf.reduce_sum),
)


@EXPORTERS.of("CUMSUM")
def cumsum(operator: TracedOperator, x: Tensor, axis: Tensor) -> Tensor:
    return tf.cumsum(x, tf.reshape(axis, []), operator.options.exclusive, operator.options.reverse)


@EXPORTERS.of("NON_MAX_SUPPRESSION_V4")
def non_max_suppression(_: TracedOperator, boxes: Tensor, scores: Tensor, *limits: Tensor) -> Tensor:
    count, overlap, score = (tf.reshape(limit, []) for limit in limits)
    return tf.raw_ops.NonMaxSuppressionV4(
        boxes=boxes,
        scores=scores,
        max_output_size=count,
        iou_threshold=overlap,
        score_threshold=score,
        pad_to_max_output_size=True,
    )


# These are the branches and loops.


@EXPORTERS.of("IF")
def branch(operator: TracedOperator, condition: Tensor, *inputs: Tensor) -> Tensor:
    then = operator.subgraph(operator.options.thenSubgraphIndex)
    otherwise = operator.subgraph(operator.options.elseSubgraphIndex)
    return tf.cond(tf.reshape(condition, []), lambda: then.call(inputs), lambda: otherwise.call(inputs))


@EXPORTERS.of("WHILE")
def loop(operator: TracedOperator, *initial: Tensor) -> Tensor:
    condition = operator.subgraph(operator.options.condSubgraphIndex)
    body = operator.subgraph(operator.options.bodySubgraphIndex)
    return tf.while_loop(
        lambda *state: tf.reshape(condition.call(state)[0], []),
        lambda *state: body.call(state),
        list(initial),
        shape_invariants=body.input_shapes,
    )
