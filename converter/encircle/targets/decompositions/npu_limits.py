"""Emits an operator again on other shapes or strides, for an NPU that takes it only within limits."""

import functools
import itertools
import math
from typing import Any

from encircle.ir import Builder, Shape, Value, dims
from encircle.ir.operators.network import Ints, same_padding, span
from encircle.ir.operators.table import replaced
from encircle.targets.decompositions.movement import with_three_axes
from encircle.targets.decompositions.registry import FLOATS, decomposes
from encircle.targets.spec.npu_forms import LONGEST_AXIS, LONGEST_MEAN, WIDEST_STRIDE


def _largest_factor(number: int, limit: int) -> int:
    return next(factor for factor in range(min(number, limit), 0, -1) if number % factor == 0)


@decomposes("MEAN", of=FLOATS)
def mean_along_the_width(b: Builder, x: Value, *, axes: Ints, keep_dims: bool) -> Value | None:
    """Average each run of neighbouring axes in turn as the width of an image, and a long one in two stages."""
    runs = [[axis for _, axis in run] for _, run in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0])]
    for run in runs:
        rows = with_three_axes(b, x, run[0], run[-1])
        before, length, after = rows.shape
        if not isinstance(length, int) or length == 0:
            return None
        if length > (part := _largest_factor(length, LONGEST_MEAN)):
            means = b.reduce("MEAN", b.reshape(rows, (before * (length // part), part, after)), [1])
            rows = b.reshape(means, (before, length // part, after))
        x = b.reshape(b.reduce("MEAN", rows, [1]), [1 if axis in run else size for axis, size in enumerate(x.shape)])
    return x if keep_dims else b.squeeze(x, *axes)


@decomposes("SOFTMAX")
def softmax_in_parts(b: Builder, x: Value, **attrs: float) -> Value | None:
    count, most = dims.product(x.shape[:-1]), LONGEST_AXIS - 1
    if not isinstance(count, int) or count <= most:
        return None
    parts = b.split(b.reshape(x, (count, x.shape[-1])), 0, [min(most, count - at) for at in range(0, count, most)])
    return b.reshape(b.concat([b.emit("SOFTMAX", part, **attrs) for part in parts], 0), x.shape)


@decomposes("ARG_MAX", of=FLOATS)
def arg_min_of_negatives(b: Builder, x: Value, *, axis: int) -> Value:
    return b.emit("ARG_MIN", b.emit("NEG", x), axis=axis)


@decomposes("STRIDED_SLICE")
def stride_along_the_width(b: Builder, x: Value, *, begin: Shape, end: Shape, strides: Shape) -> Value | None:
    if all(stride == 1 for stride in strides):
        return None
    for axis, bounds in enumerate(zip(begin, end, strides, strict=True)):
        if bounds != (0, x.shape[axis], 1):
            rows = b.slice(with_three_axes(b, x, axis), 1, *bounds)
            x = b.reshape(rows, replaced(x.shape, axis, rows.shape[1]))
    return x


def stride_by_slicing(kind: str, b: Builder, x: Value, *weights: Value, strides: Ints, **attrs: Any) -> Value | None:
    """Compute the windows at a smaller stride, and slice the wanted ones out."""
    if max(strides) <= WIDEST_STRIDE or not x.is_static:
        return None
    spans = list(map(span, attrs.get("window") or weights[0].shape[1:3], attrs.get("dilations", (1, 1))))

    def margin(axis: int, stride: int) -> dims.Dim:
        return same_padding(x.shape[1 + axis], spans[axis], stride)[0] if attrs["padding"] == "SAME" else 0

    def fits(axis: int, step: int) -> bool:
        """Return whether each wanted window is among those at this stride."""
        offset = margin(axis, step) - margin(axis, strides[axis])
        return strides[axis] % step == 0 and offset % step == 0 and dims.at_least(offset, 0)

    steps = [next(step for step in range(WIDEST_STRIDE, 0, -1) if fits(axis, step)) for axis in (0, 1)]
    y = b.emit(kind, x, *weights, strides=tuple(steps), **attrs)
    for axis, (stride, step) in enumerate(zip(strides, steps, strict=True)):
        reach = x.shape[1 + axis] if attrs["padding"] == "SAME" else x.shape[1 + axis] - spans[axis] + 1
        first, skip = (margin(axis, step) - margin(axis, stride)) // step, stride // step
        y = b.slice(y, 1 + axis, first, first + (dims.ceil_divide(reach, stride) - 1) * skip + 1, skip)
    return y


for _kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"):
    decomposes(_kind)(functools.partial(stride_by_slicing, _kind))


@decomposes("AVERAGE_POOL_2D", of=FLOATS)
def average_by_convolving(b: Builder, x: Value, *, window: Ints, padding: str, strides: Ints) -> Value | None:
    """Average by a depthwise convolution, and then correct each window that reaches beyond the image by a factor."""
    if not x.is_static:
        return None
    weights, zeros = b.full((1, *window, x.shape[3]), 1 / math.prod(window), x.dtype), b.full(x.shape[3:], 0, x.dtype)
    y = b.emit("DEPTHWISE_CONV_2D", x, weights, zeros, padding=padding, strides=strides, dilations=(1, 1))
    if padding == "VALID":
        return y
    factors = []
    for size, count, taps, stride in zip(x.shape[1:3], y.shape[1:3], window, strides, strict=True):
        starts = b.sub(b.mul(b.arange(count), stride), same_padding(size, taps, stride)[0])
        inside = b.sub(b.minimum(b.add(starts, taps), size), b.maximum(starts, 0))
        factors.append(b.div(taps, b.cast(inside, x.dtype)))
    return b.mul(y, b.reshape(b.mul(b.unsqueeze(factors[0], 1), factors[1]), (1, *y.shape[1:3], 1)))
