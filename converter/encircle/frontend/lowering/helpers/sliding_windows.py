"""Describes the sliding windows of convolutions and pools, one axis at a time. Tensors are [batch, channel, ...]."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import Builder, Dim, Value, dims
from encircle.ir.builder import Operand
from encircle.ir.operators.network import same_padding, span

Ints: TypeAlias = tuple[int, ...]
SAME_MODES = ("SAME_UPPER", "SAME_LOWER")
SAME_LIMIT = "no SAME padding where the stride leaves two or more elements unread at the end"


class Window(NamedTuple):
    """Describes the window on one axis, with the padding `before` and `after`. The default leaves its axis as it is."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def reach(self) -> Dim:
        return span(self.taps, self.dilation)

    def count_on(self, size: Dim) -> Dim:
        """Return how many windows fit an axis of `size`."""
        return (self.before + size + self.after - self.reach) // self.stride + 1

    def extent(self, count: Dim) -> Dim:
        """Return how many elements `count` windows cover, padding included."""
        return (count - 1) * self.stride + self.reach

    def is_same(self, size: Dim) -> bool:
        """Return whether TFLite's SAME padding gives exactly these windows."""
        before, _ = same_padding(size, self.reach, self.stride)
        return self.before == before and self.count_on(size) == dims.ceil_divide(size, self.stride)

    def padded_by(self, total: Dim, auto_pad: str) -> "Window":
        """Return the window with `total` padding. An odd element goes to the end for SAME_UPPER, else to the start."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


def explicit_windows(kernel: Ints, strides: Ints = (), dilations: Ints = (), pads: Ints = ()) -> list[Window]:
    """Return the windows for ONNX's attributes, of which the absent ones are empty."""
    rank = len(kernel)
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * 2 * rank
    invalid_unless(min(kernel + strides + dilations) > 0, "the kernel, strides and dilations must be positive")
    return [Window(*axis) for axis in zip(kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)]


def windows_over(
    x: Value, kernel: Ints, strides: Ints = (), dilations: Ints = (), pads: Ints = (), auto_pad: str = "NOTSET"
) -> list[Window]:
    invalid_unless(
        len(kernel) == x.rank - 2, "a kernel of {} does not suit an input of {}", list(kernel), list(x.shape)
    )
    windows = explicit_windows(kernel, strides, dilations, pads if is_explicit(auto_pad) else ())
    if auto_pad not in SAME_MODES:
        return windows
    return [_padded_as_same(window, size, auto_pad) for window, size in zip(windows, x.shape[2:], strict=True)]


def _padded_as_same(window: Window, size: Dim, auto_pad: str) -> Window:
    # ONNX's formula can give a negative padding. From -2 on, onnxruntime shifts the windows and TensorFlow does not.
    unread = size - window.extent(dims.ceil_divide(size, window.stride))
    agreed = dims.at_least(window.reach + 1, window.stride) or dims.at_least(1, unread)
    unsupported_unless(
        agreed, f"runtimes disagree on {auto_pad} where the stride exceeds the window by two; give explicit pads"
    )
    return window.padded_by(sum(same_padding(size, window.reach, window.stride)), auto_pad)


def is_explicit(auto_pad: str) -> bool:
    invalid_unless(auto_pad in ("", "NOTSET", "VALID", *SAME_MODES), "'{}' is not a value of auto_pad", auto_pad)
    return auto_pad in ("", "NOTSET")


def pad_or_crop(b: Builder, x: Value, margins: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
    """Pad the last axes of `x` by one pair of `margins` each. Negative amounts crop."""
    margins = [(0, 0)] * (x.rank - len(margins)) + list(margins)
    x = b.pad(x, [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in margins], fill)
    for axis, (before, after) in enumerate(margins):
        x = b.slice(x, axis, dims.maximum(-before, 0), x.shape[axis] - dims.maximum(-after, 0))
    return x


def pad_for(b: Builder, x: Value, windows: Sequence[Window], fill: Operand = 0) -> Value:
    return pad_or_crop(b, x, [(window.before, window.after) for window in windows], fill)


def taps_along(b: Builder, padded: Value, axis: int, window: Window) -> list[Value]:
    """Return for each tap the elements that it sees in all windows along `axis`."""
    size = padded.shape[axis]
    starts = range(0, window.taps * window.dilation, window.dilation)
    return [b.slice(padded, axis, start, start + size - window.reach + 1, window.stride) for start in starts]


def tap_indices(b: Builder, window: Window, count: Dim) -> Value:
    """Return the index of each tap of each window on the unpadded axis, as [count, taps]."""
    starts = b.sub(b.mul(b.arange(count), window.stride), window.before)
    return b.add(b.unsqueeze(starts, 1), b.mul(b.arange(window.taps), window.dilation))


def channels_last(b: Builder, x: Value) -> Value:
    return b.move_axis(x, 1, -1)


def channels_first(b: Builder, x: Value) -> Value:
    return b.move_axis(x, -1, 1)


def per_channel(b: Builder, vector: Value, rank: int) -> Value:
    """Reshape `vector` to broadcast along axis 1 of a tensor of `rank` axes."""
    return b.reshape(vector, vector.shape + (1,) * (rank - 1 - vector.rank))
