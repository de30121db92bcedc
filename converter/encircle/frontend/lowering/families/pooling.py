"""Lowers pools over any number of axes. A window is a box, so its axes can be pooled one after another."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from encircle.errors import invalid_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.families.normalization import p_root, power_of_magnitude
from encircle.frontend.lowering.helpers.arguments import sizes
from encircle.frontend.lowering.helpers.sliding_windows import (
    SAME_LIMIT,
    Ints,
    Window,
    channels_first,
    channels_last,
    explicit_windows,
    pad_for,
    tap_indices,
    taps_along,
    windows_over,
)
from encircle.ir import FLOAT32, INT32, INT64, Builder, Dim, Value, dims
from encircle.ir.dtypes import lowest

MAX, AVERAGE = "MAX_POOL_2D", "AVERAGE_POOL_2D"
LOWEST = float(np.finfo(np.float32).min)
"""A running maximum starts here, both in onnxruntime and in TFLite."""


@lowering("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return b.reduce("MEAN", x, range(2, x.rank))


@lowering("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return b.reduce("REDUCE_MAX", x, range(2, x.rank))


@lowering("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: float = 2) -> Value:
    return p_root(b, b.reduce("SUM", power_of_magnitude(b, x, p), range(2, x.rank)), p)


@lowering("MaxPool", limits=SAME_LIMIT)
def max_pool(
    b: Builder,
    x: Value,
    *,
    node: Node,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> tuple[Value, ...]:
    windows = _rounded(x, windows_over(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode)
    if node.wants(1):  # This computes in floats, where no integer ties with the padding.
        largest, indices = _largest_with_indices(b, b.cast(x, FLOAT32), windows, storage_order)
        return b.cast(largest, x.dtype), b.cast(indices, INT64)
    fill = max(lowest(x.dtype), LOWEST)
    if x.made_by("RELU", "RELU6") and all(window.dilation == 1 for window in windows):
        fill = 0  # XNNPACK pads only with zeros, which serve as well where nothing is negative.
    return (_same_pool(b, MAX, x, windows) or _pool(b, MAX, pad_for(b, x, windows, fill), windows),)


@lowering("AveragePool", limits=SAME_LIMIT)
def average_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    given = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _rounded(x, given, ceil_mode)
    if count_include_pad:  # The explicit padding counts, but not what ceil_mode adds.
        x = pad_for(b, x, given)
        windows = [w._replace(before=0, after=w.after - asked.after) for w, asked in zip(windows, given, strict=True)]
    if average := _same_pool(b, AVERAGE, x, windows):
        return average
    average = _pool(b, AVERAGE, pad_for(b, x, windows), windows)
    corrections = [
        b.reshape(_correction(b, window, x.shape[axis]), (average.shape[axis],) + (1,) * (x.rank - 1 - axis))
        for axis, window in enumerate(windows, 2)
        if (window.before, window.after) != (0, 0)
    ]
    return b.mul(average, functools.reduce(b.mul, corrections)) if corrections else average


@lowering("LpPool", limits=SAME_LIMIT)
def lp_pool(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows = _rounded(x, windows_over(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode)
    average = _pool(b, AVERAGE, pad_for(b, power_of_magnitude(b, x, p), windows), windows)
    return p_root(b, b.mul(average, math.prod(kernel_shape)), p)


def _rounded(x: Value, windows: list[Window], ceil_mode: int) -> list[Window]:
    """Return the windows with `ceil_mode` as padding: a partial last one is kept if it starts in the input."""
    if not ceil_mode:
        return windows
    rounded = []
    for window, size in zip(windows, x.shape[2:], strict=True):
        room = dims.minimum(window.after + window.stride - 1, window.reach - 1)
        longer = window._replace(after=room)
        rounded.append(window if longer.count_on(size) == window.count_on(size) else longer)
    return rounded


def _correction(b: Builder, window: Window, size: Dim) -> Value:
    """Return for each window the factor that takes the padding out of its average."""
    indices = tap_indices(b, window, window.count_on(size))
    inside = b.cast(b.equal(indices, b.clip(indices, 0, size - 1)), FLOAT32)
    return b.div(window.taps, b.maximum(b.reduce("SUM", inside, [1]), 1))


def _same_pool(b: Builder, kind: str, x: Value, windows: Sequence[Window]) -> Value | None:
    """Return one builtin pool with SAME padding if that gives these windows, else None."""
    padded = any((window.before, window.after) != (0, 0) for window in windows)
    plain = len(windows) <= 2 and all(window.dilation == 1 for window in windows)
    same = padded and plain and all(map(Window.is_same, windows, x.shape[2:]))
    return _builtin(b, kind, x, windows, "SAME") if same else None


def _pool(b: Builder, kind: str, padded: Value, windows: Sequence[Window]) -> Value:
    plain = list(windows)
    for axis, window in enumerate(windows):
        if window.dilation > 1 or window.taps == 1 < window.stride:
            taps = taps_along(b, padded, axis + 2, window)
            combined = functools.reduce(b.maximum if kind == MAX else b.add, taps)
            padded = combined if kind == MAX else b.mul(combined, 1 / window.taps)
            plain[axis] = Window()
    return _builtin(b, kind, padded, plain, "VALID")


def _builtin(b: Builder, kind: str, x: Value, windows: Sequence[Window], padding: str) -> Value:
    if all(window.taps == window.stride == 1 for window in windows):
        return x
    if len(windows) == 1:
        return b.squeeze(_builtin(b, kind, b.unsqueeze(x, 2), [Window(), *windows], padding), 2)
    if len(windows) > 2:
        return _by_planes(b, kind, x, windows)
    taps, strides = tuple(window.taps for window in windows), tuple(window.stride for window in windows)
    return channels_first(b, b.emit(kind, channels_last(b, x), window=taps, padding=padding, strides=strides))


def _by_planes(b: Builder, kind: str, x: Value, windows: Sequence[Window]) -> Value:
    """Pool with the first spatial axis in the batch, and then along that axis."""
    batch, channels, depth, *others = x.shape
    planes = b.reshape(b.move_axis(x, 2, 1), (batch * depth, channels, *others))
    planes = _builtin(b, kind, planes, windows[1:], "VALID")
    area = planes.shape[2:]
    rows = b.move_axis(b.reshape(planes, (batch, depth, channels, dims.product(area))), 1, 2)
    rows = _builtin(b, kind, rows, [windows[0], Window()], "VALID")
    return b.reshape(rows, (*rows.shape[:3], *area))


def _largest_with_indices(b: Builder, x: Value, windows: Sequence[Window], column_major: int) -> tuple[Value, Value]:
    """Return each window's maximum and its index. The last axis goes first, so that the first element wins a tie."""
    order = (0, 1, *range(x.rank - 1, 1, -1)) if column_major else range(x.rank)
    indices = b.transpose(b.reshape(b.arange(x.size), [x.shape[axis] for axis in order]), order)
    x, indices = pad_for(b, x, windows, LOWEST), pad_for(b, indices, windows)
    for axis, window in reversed(list(enumerate(windows, 2))):
        (x, indices), *rivals = zip(taps_along(b, x, axis, window), taps_along(b, indices, axis, window), strict=True)
        for rival, rival_indices in rivals:
            x, indices = b.maximum(x, rival), b.select(b.less(x, rival), rival_indices, indices)
    return x, indices


@lowering("MaxUnpool")
def max_unpool(
    b: Builder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes = zip(explicit_windows(kernel_shape, strides, (), pads), x.shape[2:], strict=True)
    shape = (*x.shape[:2], *(window.extent(size) - window.before - window.after for window, size in axes))
    if output_shape:
        shape = sizes(b, output_shape)
        invalid_unless(len(shape) == x.rank, "output_shape has {} sizes for {} axes", len(shape), x.rank)
    # Overlapping windows can name one index twice. The last of them wins, where a scatter would add them up.
    flat_indices = b.reshape(b.cast(indices, INT32), [x.size])
    writers = b.emit("UNSORTED_SEGMENT_MAX", b.add(b.arange(x.size), 1), flat_indices, count=dims.product(shape))
    values = b.pad(b.reshape(x, [x.size]), [(1, 0)])
    return b.reshape(b.gather(values, b.maximum(writers, 0), 0), shape)
