"""Lowers the operators that read an image at computed coordinates: region pools, grids, deformable convolution."""

import itertools

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.families.convolution import convolve, kernel_of, with_kernel
from encircle.frontend.lowering.helpers.resampling import (
    Tap,
    clamped,
    cubic_weight,
    float_range,
    framed,
    in_frame,
    linear_taps,
    sample,
)
from encircle.frontend.lowering.helpers.sliding_windows import Ints, Window, channels_first, tap_indices, windows_over
from encircle.frontend.lowering.helpers.sorting import positions
from encircle.ir import FLOAT32, INT32, Builder, Dim, Value, dims, is_float


@lowering("RoiAlign")
def roi_align(
    b: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    node: Node,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    invalid_unless(mode in ("avg", "max"), "'{}' is not a mode", mode)
    centred = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    left, top, right, bottom = _columns(b, b.sub(b.mul(rois, spatial_scale), 0.5 if centred else 0), 4)
    taps = []
    for start, end, size, bins in ((top, bottom, x.shape[2], output_height), (left, right, x.shape[3], output_width)):
        length = b.sub(end, start) if centred else b.maximum(b.sub(end, start), 1)
        taps.append(_aligned_taps(b, start, b.div(length, bins), size, bins, sampling_ratio, mode))
    return _pooled(b, x, batch_indices, taps, "SUM" if mode == "avg" else "REDUCE_MAX")


def _aligned_taps(b: Builder, start: Value, width: Value, size: Dim, bins: int, ratio: int, mode: str) -> list[Tap]:
    """Return the taps for bins of `width`, as [regions, bins, samples].

    All bins take as many samples as the largest needs, and the extra ones have no effect.
    """
    counts = b.constant([[[ratio]]], FLOAT32) if ratio > 0 else b.emit("CEIL", width)
    numbers, divisor = _sample_numbers(b, counts), b.maximum(counts, 1)
    steps = b.add(b.minimum(numbers, b.sub(divisor, 1)), 0.5)
    origins = b.add(start, b.mul(b.unsqueeze(float_range(b, bins), 1), width))
    coordinates = b.add(origins, b.div(b.mul(steps, width), divisor))
    counted = b.cast(b.less(numbers if mode == "avg" else 0, counts), FLOAT32)
    near = b.cast(b.equal(coordinates, b.clip(coordinates, -1, size)), FLOAT32)
    share = b.mul(near, b.div(counted, divisor) if mode == "avg" else counted)
    taps = linear_taps(b, b.clip(coordinates, 0, size - 1))
    return [clamped(b, Tap(tap.indices, b.mul(tap.weights, share)), size) for tap in taps]


@lowering("MaxRoiPool")
def max_roi_pool(b: Builder, x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    images, *corners = _columns(b, rois, 5)
    left, top, right, bottom = (_round_half_away(b, b.mul(corner, spatial_scale)) for corner in corners)
    taps = []
    for start, end, size, bins in zip((top, left), (bottom, right), x.shape[2:], pooled_shape, strict=True):
        width = b.div(b.maximum(b.add(b.sub(end, start), 1), 1), bins)
        numbers = b.unsqueeze(float_range(b, bins), 1)
        first = b.clip(b.add(b.emit("FLOOR", b.mul(numbers, width)), start), 0, size)
        stop = b.clip(b.add(b.emit("CEIL", b.mul(b.add(numbers, 1), width)), start), 0, size)
        indices = b.minimum(b.add(first, _sample_numbers(b, b.sub(stop, first))), b.sub(stop, 1))
        taps.append([clamped(b, Tap(indices, b.cast(b.less(first, stop), FLOAT32)), size)])
    return _pooled(b, x, images, taps, "REDUCE_MAX")


def _round_half_away(b: Builder, x: Value) -> Value:
    """Round halves away from zero. The float just below 0.5 is added, as 0.5 itself would also lift that float to 1."""
    almost_half = 0.5 - 2**-25
    return b.select(b.less(x, 0), b.emit("CEIL", b.sub(x, almost_half)), b.emit("FLOOR", b.add(x, almost_half)))


def _columns(b: Builder, rois: Value, count: int) -> list[Value]:
    """Split `rois` into its columns, each of shape [regions, 1, 1]."""
    return b.split(b.unsqueeze(rois, 2), 1, [1] * count)


def _sample_numbers(b: Builder, counts: Value) -> Value:
    """Return 0, 1, ... below the largest of `counts`, as floats."""
    [most] = b.as_dims(b.cast(b.maximum(b.reduce("REDUCE_MAX", counts, range(3)), 1), INT32))
    return float_range(b, dims.maximum(most, 1))


def _pooled(b: Builder, x: Value, images: Value, taps: list[list[Tap]], reduction: str) -> Value:
    """Pool each bin from the taps for its rows and those for its columns, which are [regions, bins, samples]."""
    rows, columns = (
        [Tap(*(b.unsqueeze(part, *others) for part in tap)) for tap in axis]
        for axis, others in zip(taps, [(3, 4), (1, 2)], strict=True)
    )
    if images.is_constant:
        fits = all(0 <= image < dims.bounds(x.shape[0])[1] for image in images.array.flat)
        invalid_unless(fits, "a region names an image outside the batch of {}", x.shape[0])
    combine = b.add if reduction == "SUM" else b.maximum
    samples = sample(b, x, b.reshape(b.cast(images, INT32), (images.size, 1, 1, 1, 1)), [rows, columns], combine)
    return channels_first(b, b.reduce(reduction, samples, [2, 4], keep_dims=False))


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
            neighbours = [Tap(_reflected(b, tap.indices, size, align_corners), tap.weights) for tap in neighbours]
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
    indices = [b.add(below, step) for step in (-1, 0, 1, 2)]
    return [Tap(index, cubic_weight(b, b.emit("ABS", b.sub(index, coordinates)), -0.75)) for index in indices]


def _reflected(b: Builder, indices: Value, size: Dim, align_corners: int) -> Value:
    """Reflect `indices` at the centres of the outer pixels with `align_corners`, else at their outer edges."""
    period = dims.maximum(2 * size - 2, 1) if align_corners else 2 * size
    wrapped = b.binary("FLOOR_MOD", indices, period)
    return b.minimum(wrapped, b.sub(period if align_corners else period - 1, wrapped))


@lowering("AffineGrid")
def affine_grid(b: Builder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    image = b.as_dims(size)[2:]
    columns = []
    for axis, length in enumerate(image):
        extent = dims.maximum(length - 1, 1) if align_corners else length
        indices = b.cast(positions(b, length, axis, len(image)), FLOAT32)
        from_end = b.sub(length - 1, indices) if align_corners else b.sub(length, b.add(indices, 0.5))
        columns.append(b.broadcast_to(b.sub(1, b.div(b.mul(from_end, 2), extent)), image))
    points = b.table(b.stack([*reversed(columns), b.full(image, 1, FLOAT32)], -1))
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
    counts = list(map(Window.count_on, windows, image))
    tap_numbers = list(itertools.product(*map(range, kernel)))
    points = (batch * offset_group, len(tap_numbers), *counts)
    shifts = b.reshape(offset, (*points[:2], len(kernel), *counts))
    taps = []
    for axis, (window, size, count) in enumerate(zip(windows, image, counts, strict=True)):
        indices = b.gather(b.transpose(tap_indices(b, window, count), (1, 0)), [tap[axis] for tap in tap_numbers], 0)
        regular = b.unsqueeze(b.cast(indices, FLOAT32), *(other + 1 for other in range(len(kernel)) if other != axis))
        coordinates = b.add(b.gather(shifts, axis, 2), regular)
        taps.append([in_frame(b, tap, size) for tap in linear_taps(b, coordinates)])
    images = b.reshape(x, (points[0], channels // offset_group, *image))
    seen = sample(b, framed(b, images), positions(b, points[0], 0, len(points)), taps)
    if mask:
        seen = b.mul(seen, b.reshape(mask, (*points, 1)))
    columns = b.reshape(channels_first(b, seen), (batch, channels * len(tap_numbers), *counts))
    filters = b.reshape(weights, (weights.shape[0], dims.product(weights.shape[1:]), *[1] * len(kernel)))
    return convolve(b, columns, filters, bias, [Window()] * len(kernel), group)
