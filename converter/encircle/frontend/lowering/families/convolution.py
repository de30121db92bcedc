"""Lowers convolutions and transposed convolutions over any number of axes."""

import functools
from collections.abc import Sequence

from encircle.errors import invalid_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.helpers.arguments import fixed
from encircle.frontend.lowering.helpers.sliding_windows import (
    SAME_LIMIT,
    SAME_MODES,
    Ints,
    Window,
    channels_first,
    channels_last,
    explicit_windows,
    is_explicit,
    pad_for,
    pad_or_crop,
    taps_along,
    windows_over,
)
from encircle.ir import Builder, Dim, Value, dims
from encircle.ir.operators.table import common_size, replaced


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
    batch, count = x.shape[0], first.count_on(x.shape[2])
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


@lowering("ConvTranspose", limits="the weights have a known shape")
def conv_transpose(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    weights = with_kernel(b, weights, kernel_shape)
    rank = x.rank - 2
    given = explicit_windows(kernel_of(weights), strides, dilations, pads if is_explicit(auto_pad) else ())
    axes = zip(given, x.shape[2:], output_padding or [0] * rank, output_shape[-rank:] or [None] * rank, strict=True)
    windows = [_with_margins(window, size, extra, wanted, auto_pad) for window, size, extra, wanted in axes]
    return convolve_transposed(b, x, weights, bias, windows, group)


def convolve_transposed(
    b: Builder, x: Value, weights: Value, bias: Value | None, windows: Sequence[Window], group: int = 1
) -> Value:
    """Apply a transposed convolution with `weights` of shape [in, out / group, *kernel].

    The windows slide over the result, so their padding is cut from it.
    """
    if group > 1 or len(windows) > 3 or any(window.reach != window.taps for window in windows):
        return _as_convolution(b, x, weights, bias, windows, group)
    if len(windows) == 1:
        return b.squeeze(
            _transposed_builtin(b, b.unsqueeze(x, 2), b.unsqueeze(weights, 2), bias, [Window(), *windows]), 2
        )
    return _transposed_builtin(b, x, weights, bias, windows)


def _with_margins(window: Window, size: Dim, extra: int, wanted: int | None, auto_pad: str) -> Window:
    """Return `window` with what is cut from each end of the full result. A negative `after` lengthens the result."""
    full = window.extent(size)
    if wanted is not None:
        window = window.padded_by(dims.maximum(full + extra - wanted, 0), auto_pad)
        return window._replace(after=full - window.before - wanted)
    if auto_pad in SAME_MODES:
        window = window.padded_by(dims.maximum(full + extra - size * window.stride, 0), auto_pad)
    return window._replace(after=window.after - extra)


def _transposed_builtin(b: Builder, x: Value, weights: Value, bias: Value | None, windows: Sequence[Window]) -> Value:
    axes = list(zip(windows, x.shape[2:], strict=True))
    same = all(_cuts_as_same(window) for window in windows)
    # The kernel itself can lengthen its result by less than a stride.
    extras = [dims.minimum(dims.maximum(-window.after, 0), window.stride - 1) for window in windows]
    if not same and not all(dims.at_least(w.after + extra, 0) for w, extra in zip(windows, extras, strict=True)):
        return _as_convolution(b, x, weights, bias, windows, 1)
    sizes = [
        size * window.stride if same else window.extent(size) + extra
        for (window, size), extra in zip(axes, extras, strict=True)
    ]
    [channels] = fixed(weights.shape[1:2], "the shape of the weights")
    kind, order = ("TRANSPOSE_CONV", (1, 2, 3, 0)) if len(windows) == 2 else ("CONV_3D_TRANSPOSE", (2, 3, 4, 1, 0))
    y = b.emit(
        kind,
        channels_last(b, x),
        b.transpose(weights, order),
        bias_or_zeros(b, bias, x, channels),
        shape=(x.shape[0], *sizes, channels),
        padding="SAME" if same else "VALID",
        strides=tuple(window.stride for window in windows),
    )
    margins = [(-window.before, -window.after - extra) for window, extra in zip(windows, extras, strict=True)]
    return pad_or_crop(b, channels_first(b, y), [] if same else margins)


def _cuts_as_same(window: Window) -> bool:
    overlap = window.taps - window.stride
    return overlap >= 0 and window == window.padded_by(overlap, "SAME_UPPER")


def _as_convolution(
    b: Builder, x: Value, weights: Value, bias: Value | None, windows: Sequence[Window], group: int
) -> Value:
    """Compute a transposed convolution with the mirrored kernel, over the input with zeros between its elements."""
    inputs, depth, *kernel = fixed(weights.shape, "the shape of the weights")
    invalid_unless(inputs % group == 0, "{} input channels do not make {} groups", inputs, group)
    grouped = b.reshape(weights, (group, inputs // group, depth, *kernel))
    filters = b.reshape(b.move_axis(grouped, 2, 1), (group * depth, inputs // group, *kernel))
    plain = []
    for axis, window in enumerate(windows, 2):
        x, filters = _spread(b, x, axis, window.stride), b.reverse(filters, axis)
        before, after = window.reach - 1 - window.before, window.reach - window.stride - window.after
        plain.append(Window(window.taps, 1, window.dilation, before, after))
    return convolve(b, x, filters, bias, plain, group)


def _spread(b: Builder, x: Value, axis: int, stride: int) -> Value:
    """Insert `stride - 1` zeros after each element along `axis`."""
    if stride == 1:
        return x
    paddings = [(0, stride - 1 if index == axis + 1 else 0) for index in range(x.rank + 1)]
    return b.reshape(b.pad(b.unsqueeze(x, axis + 1), paddings), replaced(x.shape, axis, x.shape[axis] * stride))
