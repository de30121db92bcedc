"""Operators that read an image at coordinates which are data: grids and deformable convolution."""

import itertools

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import FLOAT32, is_float
from encircle.ir.graph import Value
from encircle.lowering.families.convolution import convolve, kernel_of, with_kernel
from encircle.lowering.ordering import positions
from encircle.lowering.registry import lowering
from encircle.lowering.resampling import cubic_weight
from encircle.lowering.sampling import Tap, clamped, framed, in_frame, linear_taps, sample
from encircle.lowering.windows import Ints, Window, channels_first, tap_places, windows_over


@lowering("GridSample", limits="floats only")
def grid_sample(
    b: Builder, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    unsupported_unless(is_float(x.dtype), f"{x.dtype} images are not supported")
    invalid_unless(padding_mode in ("zeros", "border", "reflection"), "'{}' is not a padding_mode", padding_mode)
    taps = []
    for size, column in zip(x.shape[2:], reversed(b.split(grid, -1, [1] * (x.rank - 2))), strict=True):
        shifted = b.add(b.squeeze(column, -1), 1)
        doubled = b.mul(shifted, size - 1) if align_corners else b.sub(b.mul(shifted, size), 1)
        neighbours = _neighbours(b, b.mul(doubled, 0.5), mode)
        if padding_mode == "reflection":
            neighbours = [Tap(_reflected(b, tap.places, size, align_corners), tap.weights) for tap in neighbours]
        taps.append([(in_frame if padding_mode == "zeros" else clamped)(b, tap, size) for tap in neighbours])
    images = framed(b, x) if padding_mode == "zeros" else x
    return channels_first(b, sample(b, images, positions(b, x.shape[0], 0, grid.rank - 1), taps))


def _neighbours(b: Builder, coordinates: Value, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [Tap(b.emit("ROUND", coordinates), b.constant(1, FLOAT32))]
    if mode in ("linear", "bilinear"):
        return linear_taps(b, coordinates)
    invalid_unless(mode in ("cubic", "bicubic"), "'{}' is not a mode", mode)
    below = b.emit("FLOOR", coordinates)
    places = [b.add(below, step) for step in (-1, 0, 1, 2)]
    return [Tap(place, cubic_weight(b, b.emit("ABS", b.sub(place, coordinates)), -0.75)) for place in places]


def _reflected(b: Builder, places: Value, size: Dim, align_corners: int) -> Value:
    """The mirrors stand on the centres of the outer pixels with `align_corners`, else on their outer edges."""
    period = dims.maximum(2 * size - 2, 1) if align_corners else 2 * size
    wrapped = b.binary("FLOOR_MOD", places, period)
    return b.minimum(wrapped, b.sub(period if align_corners else period - 1, wrapped))


@lowering("AffineGrid")
def affine_grid(b: Builder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    image = b.as_dims(size)[2:]
    columns = []
    for axis, length in enumerate(image):
        extent = dims.maximum(length - 1, 1) if align_corners else length
        places = b.cast(positions(b, length, axis, len(image)), FLOAT32)
        from_end = b.sub(length - 1, places) if align_corners else b.sub(length, b.add(places, 0.5))
        columns.append(b.broadcast_to(b.sub(1, b.div(b.mul(from_end, 2), extent)), image))
    points = b.stack([*reversed(columns), b.full(image, 1, FLOAT32)], -1)
    moved = b.matmul(b.reshape(points, (1, dims.product(image), len(image) + 1)), theta, adj_y=True)
    return b.reshape(moved, (theta.shape[0], *image, len(image)))


@lowering("DeformConv", limits="the weights have a known shape")
def deform_conv(
    b: Builder,
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Sample what each tap sees, and then convolve with the taps as channels."""
    weights = with_kernel(b, weights, kernel_shape)
    kernel = kernel_of(weights)
    windows = windows_over(x, kernel, strides, dilations, pads)
    batch, channels, *image = x.shape
    counts = list(map(Window.count, windows, image))
    tap_numbers = list(itertools.product(*map(range, kernel)))
    points = (batch * offset_group, len(tap_numbers), *counts)
    shifts = b.reshape(offset, (*points[:2], len(kernel), *counts))
    taps = []
    for axis, (window, size, count) in enumerate(zip(windows, image, counts, strict=True)):
        places = b.gather(b.transpose(tap_places(b, window, count), (1, 0)), [tap[axis] for tap in tap_numbers], 0)
        regular = b.unsqueeze(b.cast(places, FLOAT32), *(other + 1 for other in range(len(kernel)) if other != axis))
        coordinates = b.add(b.gather(shifts, axis, 2), regular)
        taps.append([in_frame(b, tap, size) for tap in linear_taps(b, coordinates)])
    images = b.reshape(x, (points[0], channels // offset_group, *image))
    seen = sample(b, framed(b, images), positions(b, points[0], 0, len(points)), taps)
    if mask:
        seen = b.mul(seen, b.reshape(mask, (*points, 1)))
    columns = b.reshape(channels_first(b, seen), (batch, channels * len(tap_numbers), *counts))
    filters = b.reshape(weights, (weights.shape[0], dims.product(weights.shape[1:]), *[1] * len(kernel)))
    return convolve(b, columns, filters, bias, [Window()] * len(kernel), group)
