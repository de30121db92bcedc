"""Operators that make, pick or rearrange elements."""

import tensorflow as tf

from encircle.backends.tensorflow.exporter import Exporters, Tensor, TracedOperator

EXPORTERS = Exporters()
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
    """TensorFlow's converter makes a SLICE of constant bounds, which fails where one lies beyond an open axis."""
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
