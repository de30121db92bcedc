"""Lowers convolutions and transposed convolutions over any number of axes."""

import functools
from collections.abc import Sequence

from encircle.errors import invalid_unless
from encircle.frontend.lowering.arguments import fixed
from encircle.frontend.lowering.registry import lowering
from encircle.frontend.lowering.sliding_windows import (
    SAME_LIMIT,
    Ints,
    Window,
    channels_first,
    channels_last,
    pad_for,
    pad_or_crop,
    taps_along,
    windows_over,
)
from encircle.ir.builder import Builder
from encircle.ir.graph import Value
from encircle.ir.operators.table import common_size


@lowering("Conv", limits=f"the weights have a known shape; {SAME_LIMIT}")
def conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    weights = with_kernel(b, weights, kernel_shape)
    windows = windows_over(x, kernel_of(weights), strides, dilations, pads, auto_pad)
    return convolve(b, x, weights, bias, windows, group)


def with_kernel(b: Builder, weights: Value, kernel_shape: Ints) -> Value:
    """Return `weights` with the sizes of `kernel_shape`, since computed weights may have dynamic dimensions."""
    invalid_unless(len(kernel_shape) in (0, weights.rank - 2), "kernel_shape does not suit weights of {}", weights)
    pairs = zip(weights.shape[2:], kernel_shape or weights.shape[2:], strict=True)
    kernel = [common_size(size, taps, "the weights and kernel_shape") for size, taps in pairs]
    return b.reshape(weights, (*weights.shape[:2], *kernel))


def kernel_of(weights: Value) -> Ints:
    return fixed(weights.shape, "the shape of the weights")[2:]


def bias_or_zeros(b: Builder, bias: Value | None, like: Value, channels: int) -> Value:
    return bias or b.full([channels], 0, like.dtype)


def convolve(
    b: Builder, x: Value, weights: Value, bias: Value | None, windows: Sequence[Window], group: int = 1
) -> Value:
    """Convolve `x` with `weights` of shape [out, in / group, *kernel]."""
    outputs, depth = fixed(weights.shape[:2], "the shape of the weights")
    invalid_unless(group > 0 and outputs % group == 0, "{} output channels do not make {} groups", outputs, group)
    channels = common_size(x.shape[1], depth * group, "the channels of the input and of the weights")
    x = b.reshape(x, (x.shape[0], channels, *x.shape[2:]))
    if len(windows) == 1:
        return b.squeeze(convolve(b, b.unsqueeze(x, 2), b.unsqueeze(weights, 2), bias, [Window(), *windows], group), 2)
    if len(windows) == 2:
        kind, order = ("DEPTHWISE_CONV_2D", (1, 2, 3, 0)) if depth == 1 < group else ("CONV_2D", (0, 2, 3, 1))
        return _builtin(b, kind, x, b.transpose(weights, order), bias_or_zeros(b, bias, x, outputs), windows)
    if len(windows) == 3 and group == 1:
        filters = b.transpose(weights, (2, 3, 4, 1, 0))
        return _builtin(b, "CONV_3D", x, filters, bias_or_zeros(b, bias, x, outputs), windows)
    return _by_planes(b, x, weights, bias, windows, group)


def _builtin(b: Builder, kind: str, x: Value, filters: Value, bias: Value, windows: Sequence[Window]) -> Value:
    padded = any((window.before, window.after) != (0, 0) for window in windows)
    same = padded and all(map(Window.is_same, windows, x.shape[2:]))
    y = b.emit(
        kind,
        channels_last(b, x if same else pad_for(b, x, windows)),
        filters,
        bias,
        padding="SAME" if same else "VALID",
        strides=tuple(window.stride for window in windows),
        dilations=tuple(window.dilation for window in windows),
    )
    return channels_first(b, y)


def _by_planes(
    b: Builder, x: Value, weights: Value, bias: Value | None, windows: Sequence[Window], group: int
) -> Value:
    """Sum convolutions with one axis fewer, one for each tap of the first axis, which joins the batch."""
    first, *others = windows
    padded = pad_for(b, x, [first, *[Window()] * len(others)])
    batch, count = x.shape[0], first.count(x.shape[2])
    parts = []
    for tap, seen in enumerate(taps_along(b, b.move_axis(padded, 2, 1), 1, first)):
        planes = b.reshape(seen, (batch * count, *seen.shape[2:]))
        parts.append(convolve(b, planes, b.gather(weights, tap, 2), None if tap else bias, others, group))
    total = functools.reduce(b.add, parts)
    return b.move_axis(b.reshape(total, (batch, count, *total.shape[1:])), 1, 2)


@lowering("CausalConvWithState", limits="the weights have a known shape")
def causal_conv_with_state(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    invalid_unless(activation in ("none", "silu", "swish"), "'{}' is not an activation of this operator", activation)
    invalid_unless(weights.rank == 3, "the weights are {}, but must have three axes", weights)
    channels, _, taps = fixed(weights.shape, "the shape of the weights")
    window = Window(taps, dilation=dilation)
    history = b.concat([past, x], 2) if past else pad_or_crop(b, x, [(window.reach - 1, 0)])
    y = x if x.shape[2] == 0 else b.reshape(convolve(b, history, weights, bias, [window], channels), x.shape)
    present = b.slice(history, 2, x.shape[2], x.shape[2] + window.reach - 1)
    return y if activation == "none" else b.mul(y, b.emit("LOGISTIC", y)), present
