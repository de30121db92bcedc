"""Splits the sums that could overflow the accumulator of their integer kernel into shorter ones."""

import math

import numpy as np

from encircle.ir import Builder, DType, Op, Value, dims
from encircle.passes.rewriting import Replacement
from encircle.quantization.kernels.accumulators import most_terms, sum_can_overflow, terms_of, weight_budget
from encircle.quantization.qparams import CHANNEL_AXES
from encircle.quantization.weights.rounding import INT8_MAX, int8_scales
from encircle.targets.decompositions.movement import with_three_axes


def split_long_sum(b: Builder, op: Op, dtype: DType) -> Replacement:
    """Return the result of `op` from shorter sums, if it is too long for `dtype`. Those may need to be split again."""
    if op.kind in CHANNEL_AXES:
        result = _layer_in_halves(b, op) if _has_too_many_weights(op, dtype) else None
    elif not isinstance(terms_of(op), int) or not sum_can_overflow(op, dtype):
        return None
    elif op.kind == "BATCH_MATMUL":
        result = _product_in_halves(b, op)
    elif op.kind == "AVERAGE_POOL_2D":
        result = _pool_by_axis(b, op)
    else:
        result = _reduction_in_stages(b, op, most_terms(op.kind, dtype))
    return b.emit(op.activation, result) if result and op.activation else result


def _reduction_in_stages(b: Builder, op: Op, limit: int) -> Value:
    """Reduce one axis after the other, and a long one in rows that are padded with zeros to equal length."""
    x, axes = op.inputs[0], op.attrs["axes"]
    for axis in axes:
        length = x.shape[axis]
        assert isinstance(length, int)
        if length <= limit:
            x = b.reduce(op.kind, x, [axis]) if length > 1 else x
            continue
        count = math.ceil(length / limit)
        padding = -length % count
        padded = b.pad(with_three_axes(b, x, axis), [(0, 0), (0, padding), (0, 0)])
        before, _, after = padded.shape
        rows = b.reduce(op.kind, b.reshape(padded, (before * count, (length + padding) // count, after)), [1])
        total = b.reduce(op.kind, b.reshape(rows, (before, count, after)), [1])
        if op.kind == "MEAN" and padding:
            total = b.mul(total, (length + padding) / length)
        x = b.reshape(total, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return b.reshape(x, op.output.shape)


def _pool_by_axis(b: Builder, op: Op) -> Value | None:
    """Average the columns and then the rows. That is exact with padding too, since a window stays a rectangle."""
    x, padding = op.inputs[0], op.attrs["padding"]
    (height, width), (down, across) = op.attrs["window"], op.attrs["strides"]
    if padding == "VALID" and x.shape[1:3] == (height, width):
        return b.reduce("MEAN", x, [1, 2])
    if 1 in (height, width):
        return None
    columns = b.emit(op.kind, x, window=(height, 1), strides=(down, 1), padding=padding)
    return b.emit(op.kind, columns, window=(1, width), strides=(1, across), padding=padding)


def _product_in_halves(b: Builder, op: Op) -> Value:
    x, y = op.inputs
    lefts = _halves(b, x, x.rank - (2 if op.attrs["adj_x"] else 1))
    rights = _halves(b, y, y.rank - (1 if op.attrs["adj_y"] else 2))
    return b.add(*(b.redo(op, left, right)[0] for left, right in zip(lefts, rights, strict=True)))


def _has_too_many_weights(layer: Op, dtype: DType) -> bool:
    """Return whether the weights of some channel can fill their half of the accumulator. The bias has the other."""
    weights, axis, budget = layer.inputs[1], CHANNEL_AXES[layer.kind], weight_budget(dtype) / 2
    others = tuple(other for other in range(weights.rank) if other != axis)
    terms = dims.product(weights.shape[other] for other in others)
    if not weights.is_constant or not isinstance(terms, int) or terms * INT8_MAX <= budget:
        return False
    return bool((np.abs(weights.array).sum(others) > budget * int8_scales(weights.array, axis).ravel()).any())


def _layer_in_halves(b: Builder, layer: Op) -> Value | None:
    """Add up two layers that each read half of the input channels. Only the first has the bias."""
    x, weights, *bias = layer.inputs
    if layer.kind == "DEPTHWISE_CONV_2D" or x.shape[-1] != weights.shape[-1] or x.shape[-1] == 1:
        return None
    attrs = {name: value for name, value in layer.attrs.items() if name != "activation"}
    biases = bias, [b.full(each.shape, 0, each.dtype) for each in bias]
    halves = zip(_halves(b, x, x.rank - 1), _halves(b, weights, weights.rank - 1), biases, strict=True)
    return b.add(*(b.emit(layer.kind, part, own, *shift, **attrs) for part, own, shift in halves))


def _halves(b: Builder, x: Value, axis: int) -> list[Value]:
    length = x.shape[axis]
    return [b.slice(x, axis, 0, length // 2), b.slice(x, axis, length // 2, length)]
