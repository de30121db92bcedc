from collections.abc import Sequence
from dataclasses import replace

from encircle.errors import invalid_unless
from encircle.frontend.lowering.arguments import fixed
from encircle.frontend.lowering.families.convolution import bias_or_zeros, convolve, kernel_of, with_kernel
from encircle.frontend.lowering.registry import lowering
from encircle.frontend.lowering.sliding_windows import (
    SAME_MODES,
    Ints,
    Window,
    channels_first,
    channels_last,
    explicit_windows,
    is_explicit,
    pad_or_crop,
)
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.graph import Value
from encircle.ir.operators.table import replaced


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
        return b.squeeze(_builtin(b, b.unsqueeze(x, 2), b.unsqueeze(weights, 2), bias, [Window(), *windows]), 2)
    return _builtin(b, x, weights, bias, windows)


def _with_margins(window: Window, size: Dim, extra: int, wanted: int | None, auto_pad: str) -> Window:
    """Return `window` with what is cut from each end of the full result. A negative `after` lengthens the result."""
    full = window.extent(size)
    if wanted is not None:
        window = window.padded_by(dims.maximum(full + extra - wanted, 0), auto_pad)
        return replace(window, after=full - window.before - wanted)
    if auto_pad in SAME_MODES:
        window = window.padded_by(dims.maximum(full + extra - size * window.stride, 0), auto_pad)
    return replace(window, after=window.after - extra)


def _builtin(b: Builder, x: Value, weights: Value, bias: Value | None, windows: Sequence[Window]) -> Value:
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
    paddings = [(0, stride - 1 if place == axis + 1 else 0) for place in range(x.rank + 1)]
    return b.reshape(b.pad(b.unsqueeze(x, axis + 1), paddings), replaced(x.shape, axis, x.shape[axis] * stride))
