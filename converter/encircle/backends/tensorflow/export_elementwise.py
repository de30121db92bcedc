"""Operators that work on each element alone."""

import tensorflow as tf

from encircle.backends.tensorflow.exporter import Exporters, Tensor, TracedOperator

EXPORTERS = Exporters()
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
