"""Decomposes convolutions, resizing, matrix products and the fused LSTM."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from encircle.analysis.intervals import EXACT_IN_FLOAT32, interval_of
from encircle.analysis.patterns import is_weight
from encircle.ir import FLOAT32, INT32, Builder, Dim, Shape, Value, dims
from encircle.ir.operators.network import GATES, SEQUENCE_LSTM, Ints, same_padding, span
from encircle.ir.operators.table import broadcast_shapes, replaced
from encircle.targets.decompositions.casts import convert
from encircle.targets.decompositions.registry import FLOATS, INTEGERS, decomposes

_MOST_UNFOLDED = 1024
_MOST_LSTM_STEPS = 1000
_LONGEST_RESIZED = 1024
"""The work of resizing by matrix products grows with the square of an axis."""


@decomposes("CONV_2D")
def convolve_each_group(b: Builder, x: Value, weights: Value, bias: Value, **attrs: object) -> Value | None:
    groups = x.shape[3] // weights.shape[3]
    if not isinstance(groups, int) or groups == 1:
        return None
    b.graph.allowance.require_operators(groups)
    count = weights.shape[0] // groups
    results = []
    for group, part in enumerate(b.split(x, 3, [weights.shape[3]] * groups)):
        own = [b.slice(operand, 0, group * count, (group + 1) * count) for operand in (weights, bias)]
        results.append(b.emit("CONV_2D", part, *own, **attrs))
    return b.concat(results, 3)


@decomposes("CONV_2D")
def pad_then_convolve(
    b: Builder, x: Value, weights: Value, bias: Value, *, padding: str, strides: Ints, dilations: Ints
) -> Value | None:
    if padding != "SAME":
        return None
    margins = map(same_padding, x.shape[1:3], map(span, weights.shape[1:3], dilations), strides)
    padded = b.pad(x, [(0, 0), *margins, (0, 0)])
    return b.emit("CONV_2D", padded, weights, bias, padding="VALID", strides=strides, dilations=dilations)


def add_bias_apart(
    kind: str, b: Builder, x: Value, weights: Value, bias: Value | None = None, **attrs: object
) -> Value | None:
    if bias is None or (bias.is_constant and kind != "FULLY_CONNECTED"):
        return None
    zeros = [] if kind == "FULLY_CONNECTED" else [b.full(bias.shape, 0, bias.dtype)]
    return b.add(b.emit(kind, x, weights, *zeros, **attrs), bias)


for _kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"):
    decomposes(_kind)(functools.partial(add_bias_apart, _kind))


@decomposes("DEPTHWISE_CONV_2D")
def repeat_channels_first(b: Builder, x: Value, weights: Value, bias: Value, **attrs: object) -> Value | None:
    multiplier = weights.shape[3] // x.shape[3]
    if multiplier == 1:
        return None
    repeated = b.gather(x, b.binary("FLOOR_DIV", b.arange(weights.shape[3]), multiplier), 3)
    return b.emit("DEPTHWISE_CONV_2D", repeated, weights, bias, **attrs)


@decomposes("CONV_3D")
def convolve_each_depth(
    b: Builder, x: Value, weights: Value, bias: Value, *, padding: str, strides: Ints, dilations: Ints
) -> Value | None:
    """Convolve in 2D, with the frames that a window covers as the channels of one image."""
    taps, stride, dilation = weights.shape[0], strides[0], dilations[0]
    if not isinstance(taps, int):
        return None
    n, depth, height, width, channels = x.shape
    frames = b.reshape(x, (n, depth, height * width, channels))
    if padding == "SAME":
        frames = b.pad(frames, [(0, 0), same_padding(depth, span(taps, dilation), stride), (0, 0), (0, 0)])
    starts = frames.shape[1] - span(taps, dilation) + 1
    stacked = b.concat([b.slice(frames, 1, tap * dilation, tap * dilation + starts, stride) for tap in range(taps)], 3)
    images = b.reshape(stacked, (n * stacked.shape[1], height, width, taps * channels))
    filters = b.reshape(b.transpose(weights, (4, 1, 2, 0, 3)), (weights.shape[4], *weights.shape[1:3], taps * channels))
    y = b.emit("CONV_2D", images, filters, bias, padding=padding, strides=strides[1:], dilations=dilations[1:])
    return b.reshape(y, (n, stacked.shape[1], *y.shape[1:]))


def _spread(b: Builder, x: Value, kernel: Shape, shape: Shape, padding: str, strides: Ints) -> Value:
    """Put zeros between and around the elements of `x`, so that a plain convolution of it has the shape `shape`."""
    margins: list[tuple[Dim, Dim]] = []
    for axis, (taps, stride) in enumerate(zip(kernel, strides, strict=True), 1):
        before, size, after = dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])
        spaced = b.pad(b.reshape(x, (before * size, 1, after)), [(0, 0), (0, stride - 1), (0, 0)])
        x = b.reshape(spaced, replaced(x.shape, axis, size * stride))
        leading = taps - 1 - (same_padding(shape[axis], taps, stride)[0] if padding == "SAME" else 0)
        trailing = shape[axis] + taps - 1 - leading - size * stride
        x = b.slice(x, axis, 0, size * stride + dims.minimum(trailing, 0))
        margins.append((leading, dims.maximum(trailing, 0)))
    return b.pad(x, [(0, 0), *margins, (0, 0)])


@decomposes("TRANSPOSE_CONV")
def transposed_conv_without_overlap(
    b: Builder, x: Value, weights: Value, bias: Value, *, shape: Shape, padding: str, strides: Ints
) -> Value | None:
    """Compute one square block of the result from each input pixel, if the windows do not overlap."""
    side = strides[0]
    if (*weights.shape[1:3], *strides) != (side,) * 4 or shape[1:3] != (x.shape[1] * side, x.shape[2] * side):
        return None
    filters = b.reshape(b.transpose(weights, (1, 2, 0, 3)), (side * side * shape[3], 1, 1, x.shape[3]))
    biases = b.concat([bias] * side**2, 0)
    blocks = b.emit("CONV_2D", x, filters, biases, padding="VALID", strides=(1, 1), dilations=(1, 1))
    return b.emit("DEPTH_TO_SPACE", blocks, block_size=side) if side > 1 else blocks


@decomposes("TRANSPOSE_CONV")
def transposed_conv_then_crop(
    b: Builder, x: Value, weights: Value, bias: Value, *, shape: Shape, padding: str, strides: Ints
) -> Value | None:
    if padding != "SAME":
        return None
    kernel = weights.shape[1:3]
    starts = [same_padding(*axis)[0] for axis in zip(shape[1:3], kernel, strides, strict=True)]
    reached = [(size - 1) * stride + taps for size, taps, stride in zip(x.shape[1:3], kernel, strides, strict=True)]
    whole = (shape[0], *map(dims.maximum, reached, shape[1:3]), shape[3])
    y = b.emit("TRANSPOSE_CONV", x, weights, bias, shape=whole, padding="VALID", strides=strides)
    return b.slice(b.slice(y, 1, starts[0], starts[0] + shape[1]), 2, starts[1], starts[1] + shape[2])


@decomposes("TRANSPOSE_CONV")
def transposed_conv(
    b: Builder, x: Value, weights: Value, bias: Value, *, shape: Shape, padding: str, strides: Ints
) -> Value:
    spread = _spread(b, x, weights.shape[1:3], shape, padding, strides)
    mirrored = functools.reduce(b.reverse, (1, 2), weights)
    return b.emit("CONV_2D", spread, mirrored, bias, padding="VALID", strides=(1, 1), dilations=(1, 1))


@decomposes("CONV_3D_TRANSPOSE")
def transposed_conv_3d(
    b: Builder, x: Value, weights: Value, bias: Value, *, shape: Shape, padding: str, strides: Ints
) -> Value:
    spread = _spread(b, x, weights.shape[:3], shape, padding, strides)
    mirrored = b.transpose(functools.reduce(b.reverse, (0, 1, 2), weights), (0, 1, 2, 4, 3))
    return b.emit("CONV_3D", spread, mirrored, bias, padding="VALID", strides=(1, 1, 1), dilations=(1, 1, 1))


def _scale(b: Builder, size: Dim, wanted: Dim, align_corners: bool) -> Value:
    """Return the ratio of the input's size to the result's, rounded to float32 as the kernels do."""
    steps = (size - 1, dims.maximum(wanted - 1, 1)) if align_corners else (size, wanted)
    return b.div(*(b.cast(b.constant(count, INT32), FLOAT32) for count in steps))


@decomposes("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(b: Builder, x: Value, *, size: Shape, align_corners: bool, half_pixel_centers: bool) -> Value:
    for axis, wanted in enumerate(size, 1):
        if wanted != x.shape[axis]:
            centres = b.add(b.cast(b.arange(wanted), FLOAT32), 0.5 * half_pixel_centers)
            sources = b.add(b.mul(centres, _scale(b, x.shape[axis], wanted, align_corners)), 0.5 * align_corners)
            x = b.gather(x, b.minimum(b.cast(sources, INT32), x.shape[axis] - 1), axis)
    return x


@decomposes("RESIZE_BILINEAR", of=FLOATS)
def resize_bilinear(b: Builder, x: Value, *, size: Shape, align_corners: bool, half_pixel_centers: bool) -> Value:
    shift = 0.5 * half_pixel_centers
    for axis, wanted in enumerate(size, 1):
        if wanted != x.shape[axis]:
            centres = b.add(b.cast(b.arange(wanted), FLOAT32), shift)
            sources = b.maximum(b.sub(b.mul(centres, _scale(b, x.shape[axis], wanted, align_corners)), shift), 0)
            floor = b.emit("FLOOR", sources)
            indices = [b.minimum(b.add(b.cast(floor, INT32), step), x.shape[axis] - 1) for step in (0, 1)]
            before, after = (b.gather(x, index, axis) for index in indices)
            share = b.reshape(b.sub(sources, floor), replaced((1, 1, 1, 1), axis, wanted))
            x = b.add(b.mul(before, b.sub(1, share)), b.mul(after, share))
    return x


def resize_by_products(
    resize: Callable[..., Value], b: Builder, x: Value, *, size: Shape, **attrs: Any
) -> Value | None:
    """Resize by a matrix product for each axis, as the last resort of a target that cannot gather.

    The matrix is what `resize` makes of the identity.
    """
    for axis, wanted in enumerate(size, 1):
        length = x.shape[axis]
        if not isinstance(length, int) or not isinstance(wanted, int) or length > _LONGEST_RESIZED:
            return None
        if wanted != length:
            identity = b.constant(np.eye(length).reshape(1, length, 1, length), FLOAT32)
            matrix = b.reshape(resize(b, identity, size=(wanted, 1), **attrs), (wanted, length))
            x = b.move_axis(b.emit("FULLY_CONNECTED", b.move_axis(x, axis, -1), matrix), -1, axis)
    return x


decomposes("RESIZE_BILINEAR", of=FLOATS)(functools.partial(resize_by_products, resize_bilinear))
decomposes("RESIZE_NEAREST_NEIGHBOR", of=FLOATS)(functools.partial(resize_by_products, resize_nearest))


def _swapped(b: Builder, x: Value, swap: bool = True) -> Value:
    return b.move_axis(x, -1, -2) if swap else x


@decomposes("BATCH_MATMUL", of=INTEGERS)
def integer_matmul_in_floats(b: Builder, x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value | None:
    """Multiply integers as floats, in pieces so short that float32 holds each sum exactly."""
    x, y = _swapped(b, x, adj_x), _swapped(b, y, adj_y)
    inner = x.shape[-1]
    step = int(EXACT_IN_FLOAT32 // max(interval_of(x).times(interval_of(y)).magnitude, 1))
    if not isinstance(inner, int) or step < min(inner, 16) or inner == 0:
        return None
    left, right = convert(b, x, FLOAT32), convert(b, y, FLOAT32)
    pieces = [(start, min(start + step, inner)) for start in range(0, inner, step)]
    products = [b.matmul(b.slice(left, -1, *piece), b.slice(right, -2, *piece)) for piece in pieces]
    return functools.reduce(b.add, [b.cast(b.cast(product, INT32), x.dtype) for product in products])


@decomposes("BATCH_MATMUL", of=INTEGERS)
def integer_matmul(b: Builder, x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value:
    rows, columns = b.unsqueeze(_swapped(b, x, adj_x), -2), b.unsqueeze(_swapped(b, y, not adj_y), -3)
    return b.reduce("SUM", b.mul(rows, columns), [-1], keep_dims=False)


@decomposes("BATCH_MATMUL", of=FLOATS)
def matmul_with_constant_second(b: Builder, x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value | None:
    return _swapped(b, b.matmul(y, x, adj_x=not adj_y, adj_y=not adj_x)) if x.is_constant else None


@decomposes("BATCH_MATMUL", of=FLOATS)
def matmul_of_even_batches(b: Builder, x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value | None:
    """Give both operands one batch axis of equal length. Matrices of `x` that meet the same one of `y` are stacked."""
    if is_weight(y) and dims.product(y.shape[:-2]) == 1:  # That is a FULLY_CONNECTED.
        return None
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = _swapped(b, x, adj_x), b.with_rank(_swapped(b, y, adj_y), len(batch) + 2)
    apart = max((axis + 1 for axis, size in enumerate(y.shape[:-2]) if size != 1), default=0)
    count, (rows, inner), columns = dims.product(batch[:apart]), x.shape[-2:], y.shape[-1]
    left = b.reshape(b.broadcast_to(x, (*batch, rows, inner)), (1, count, dims.product(batch[apart:]) * rows, inner))
    right = b.broadcast_to(b.reshape(y, (*y.shape[:apart], inner, columns)), (*batch[:apart], inner, columns))
    return b.reshape(b.matmul(left, b.reshape(right, (1, count, inner, columns))), (*batch, rows, columns))


@decomposes("BATCH_MATMUL", of=FLOATS)
def unfold_matmul(b: Builder, x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value | None:
    """Emit one FULLY_CONNECTED for each matrix of `y`."""
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    count = dims.product(batch)
    is_shared = dims.product(y.shape[:-2]) == 1
    if not (is_shared or (isinstance(count, int) and 0 < count <= _MOST_UNFOLDED)) or not dims.is_static(y.shape[-2:]):
        return None
    rows, weights = _swapped(b, x, adj_x), _swapped(b, y, not adj_y)
    shape = (*batch, rows.shape[-2], weights.shape[-2])
    if is_shared:
        return b.reshape(b.emit("FULLY_CONNECTED", rows, b.reshape(weights, weights.shape[-2:])), shape)

    def matrices(stack: Value) -> list[Value]:
        *leading, height, width = b.with_rank(stack, len(shape)).shape
        own_count = dims.product(leading)
        assert isinstance(own_count, int)
        parts = b.split(b.reshape(stack, (own_count * height, width)), 0, [height] * own_count)
        indices = b.broadcast_to(b.reshape(b.arange(own_count), leading), batch)
        return [parts[index] for index in indices.array.flat]

    if not dims.is_static(x.shape[:-2] + y.shape[:-2]):
        return None
    products = [b.emit("FULLY_CONNECTED", *pair) for pair in zip(matrices(rows), matrices(weights), strict=True)]
    return b.reshape(b.concat(products, 0), shape)


@decomposes("FULLY_CONNECTED")
def fully_connected(b: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
    product = b.matmul(b.with_rank(x, 2), weights, adj_y=True)
    return b.add(product, bias) if bias else product


@decomposes(SEQUENCE_LSTM)
def unrolled_lstm(b: Builder, x: Value, *parameters: Value) -> Value | None:
    steps, batch, features = x.shape
    if not isinstance(steps, int) or steps > _MOST_LSTM_STEPS:
        return None
    weights, recurrence, bias = (b.concat(parameters[at : at + GATES], 0) for at in range(0, len(parameters), GATES))
    projected = b.emit("FULLY_CONNECTED", b.reshape(x, (steps * batch, features)), weights, bias)
    rows: list[Value] = []
    cell = None
    for sums in b.split(projected, 0, [batch] * steps):
        gates = b.add(sums, b.emit("FULLY_CONNECTED", rows[-1], recurrence)) if rows else sums
        entry, forget, new, exit_ = b.split(gates, 1, [recurrence.shape[1]] * GATES)
        added = b.mul(b.emit("LOGISTIC", entry), b.emit("TANH", new))
        cell = b.add(b.mul(b.emit("LOGISTIC", forget), cell), added) if cell else added
        rows.append(b.mul(b.emit("LOGISTIC", exit_), b.emit("TANH", cell)))
    return b.reshape(b.concat(rows, 0), (steps, batch, recurrence.shape[1]))
