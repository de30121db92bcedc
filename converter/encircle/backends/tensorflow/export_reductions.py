"""Operators that combine or rank elements."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from encircle.backends.tensorflow.exporter import Exporters, Tensor, TracedOperator

EXPORTERS = Exporters()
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
