"""Reads an image between its pixels: along one axis as Resize does, or at computed coordinates.

The graph computes the coordinates in float32, in onnxruntime's order. With static shapes they fold to constants.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from encircle.errors import InvalidModelError, needs_fixed_sizes
from encircle.frontend.lowering.helpers.sliding_windows import channels_last
from encircle.ir import FLOAT32, FLOAT64, INT32, Builder, Dim, Value, dims

CROP = "tf_crop_and_resize"
_TIE = 1e-6
"""onnxruntime takes a coordinate this near to a half for a tie."""


class Method(NamedTuple):
    """Holds Resize's attributes. Before opset 11 `rounding` is "simple": down when enlarging, else up."""

    mode: str
    transformation: str
    rounding: str
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    extrapolation: float = 0.0


class Stretch(NamedTuple):
    """Describes how one axis is resized. `fills` says that `scale` is exactly `resized / size`."""

    axis: int
    size: Dim
    resized: Dim
    scale: Value
    fills: bool
    region: tuple[Value, Value] | None = None

    @property
    def is_idle(self) -> bool:
        return self.scale.scalar == 1 and (not self.region or [end.scalar for end in self.region] == [0, 1])


def as_float(b: Builder, size: Dim) -> Value:
    return b.cast(b.sizes([size]), FLOAT32)


def float_range(b: Builder, length: Dim) -> Value:
    return b.cast(b.arange(length), FLOAT32)


def cubic_weight(b: Builder, distance: Value, a: float) -> Value:
    """Return Keys' cubic kernel at distances that are not negative. Each piece is zero where the other one holds."""
    near, far = b.minimum(distance, 1), b.clip(distance, 1, 2)
    inner = b.mul(b.sub(near, 1), b.sub(b.mul(b.sub(b.mul(near, a + 2), 1), near), 1))
    outer = b.mul(b.mul(b.sub(far, 1), a), b.binary("SQUARED_DIFFERENCE", far, 2))
    return b.add(inner, outer)


def resample(b: Builder, x: Value, stretch: Stretch, method: Method) -> Value:
    trailing = (1,) * (x.rank - 1 - stretch.axis)
    if method.mode == "nearest":
        y = b.gather(x, nearest_indices(b, stretch, method), stretch.axis)
    else:
        indices, weights = _neighbours(b, stretch, method)
        weighted = b.mul(b.gather(x, indices, stretch.axis), b.reshape(weights, weights.shape + trailing))
        y = b.reduce("SUM", weighted, [stretch.axis + 1], keep_dims=False)
    if method.transformation != CROP:
        return y
    coordinates = b.reshape(_coordinates(b, stretch, method), (stretch.resized, *trailing))
    return b.select(b.equal(coordinates, b.clip(coordinates, 0, stretch.size - 1)), y, method.extrapolation)


def nearest_indices(b: Builder, stretch: Stretch, method: Method) -> Value:
    coordinates = _coordinates(b, stretch, method)
    down, up = b.emit("FLOOR", coordinates), b.emit("CEIL", coordinates)
    past_half = b.sub(b.sub(coordinates, down), 0.5)
    match method.rounding:
        case "floor":
            rounded = down
        case "ceil":
            rounded = up
        case "round_prefer_floor":
            rounded = b.select(b.less(_TIE, past_half), up, down)
        case "round_prefer_ceil":
            rounded = b.select(b.less(past_half, -_TIE), down, up)
        case "simple":
            rounded = b.select(b.less(stretch.scale, 1), up, down)
        case _:
            raise InvalidModelError(f"'{method.rounding}' is not a value of nearest_mode")
    return b.cast(b.clip(rounded, 0, stretch.size - 1), INT32)


def _coordinates(b: Builder, stretch: Stretch, method: Method) -> Value:
    """Return the coordinate on the input of each element of the result."""
    indices, scale, last = float_range(b, stretch.resized), stretch.scale, stretch.size - 1
    steps = dims.maximum(stretch.resized - 1, 1)
    several = dims.if_equal(stretch.resized, 1, 0, 1)
    match method.transformation:
        case "asymmetric":
            return b.div(indices, scale)
        case "align_corners":
            return b.div(b.mul(indices, last), steps)
        case "tf_half_pixel_for_nn":
            return b.select(b.equal(scale, 1), indices, b.div(b.add(indices, 0.5), scale))
        case "half_pixel":
            return b.sub(b.div(b.add(indices, 0.5), scale), 0.5)
        case "pytorch_half_pixel":
            return b.mul(b.sub(b.div(b.add(indices, 0.5), scale), 0.5), several)
        case "half_pixel_symmetric":
            covered = b.div(stretch.resized, b.mul(scale, stretch.size))
            offset = b.mul(b.div(as_float(b, stretch.size), 2), b.sub(1, covered))
            return _shifted_centres(b, indices, scale, offset, exactly=method.mode == "nearest" and not stretch.fills)
        case "tf_crop_and_resize":
            start, end = stretch.region or (as_float(b, 0), as_float(b, 1))
            spaced = b.add(b.mul(start, last), b.div(b.mul(b.mul(indices, b.sub(end, start)), last), steps))
            middle = b.mul(b.mul(b.add(start, end), 0.5), last)
            return b.select(b.equal(as_float(b, several), 1), spaced, middle)
    raise InvalidModelError(f"'{method.transformation}' is not a value of coordinate_transformation_mode")


def _shifted_centres(b: Builder, indices: Value, scale: Value, offset: Value, *, exactly: bool) -> Value:
    """Return half-pixel coordinates plus `offset`. `exactly` breaks the middle tie in float64, as onnxruntime does."""
    if exactly:
        if not offset.is_constant:
            raise needs_fixed_sizes("nearest with half_pixel_symmetric needs known sizes")
        indices, scale, offset = (b.cast(value, FLOAT64) for value in (indices, scale, offset))
    return b.cast(b.sub(b.add(offset, b.div(b.add(indices, 0.5), scale)), 0.5), FLOAT32)


def _neighbours(b: Builder, stretch: Stretch, method: Method) -> tuple[Value, Value]:
    """Return the indices that make each element of the result and their weights, both as [resized, taps]."""
    support = 1 if method.mode == "linear" else 2
    sharpness = b.minimum(stretch.scale, 1) if method.antialias else as_float(b, 1)
    [radius] = b.as_dims(b.cast(b.emit("CEIL", b.div(support, sharpness)), INT32))
    coordinates = b.unsqueeze(_coordinates(b, stretch, method), 1)
    indices = b.add(b.emit("FLOOR", coordinates), b.sub(float_range(b, 2 * radius), radius - 1))
    distances = b.mul(b.emit("ABS", b.sub(indices, coordinates)), sharpness)
    if method.mode == "linear":
        weights = b.maximum(b.sub(1, distances), 0)
    else:
        weights = cubic_weight(b, distances, method.cubic_a)
    clipped = b.clip(indices, 0, stretch.size - 1)
    excluding = method.exclude_outside and (method.antialias or method.mode == "cubic")
    if excluding:
        weights = b.select(b.equal(indices, clipped), weights, 0)
    if excluding or method.antialias:
        total = b.reduce("SUM", weights, [1])
        weights = b.div(weights, b.select(b.equal(total, 0), 1, total))
    return b.cast(clipped, INT32), b.table(weights)


class Tap(NamedTuple):
    """Holds one neighbour of each coordinate along one axis. The indices are whole numbers, held as floats."""

    indices: Value
    weights: Value


def linear_taps(b: Builder, coordinates: Value) -> list[Tap]:
    below = b.emit("FLOOR", coordinates)
    fraction = b.sub(coordinates, below)
    return [Tap(below, b.sub(1, fraction)), Tap(b.add(below, 1), fraction)]


def clamped(b: Builder, tap: Tap, size: Dim) -> Tap:
    return Tap(b.clip(tap.indices, 0, size - 1), tap.weights)


def framed(b: Builder, x: Value) -> Value:
    """Return the images in a frame of zeros. A weight of zero would not do, since a pixel may be infinite or NaN."""
    return b.pad(x, [(0, 0), (0, 0), *[(1, 1)] * (x.rank - 2)])


def in_frame(b: Builder, tap: Tap, size: Dim) -> Tap:
    """Return the tap for the framed image. Any index outside the image lands on the frame."""
    return Tap(b.clip(b.add(tap.indices, 1), 0, size + 1), tap.weights)


def sample(
    b: Builder,
    x: Value,
    images: Value,
    taps: Sequence[Sequence[Tap]],
    combine: Callable[[Value, Value], Value] | None = None,
) -> Value:
    """Return the sum of the weighted neighbours, channels last. `images` are batch indices, shaped as the taps."""
    batch, channels, *sizes = x.shape
    pixels = b.reshape(channels_last(b, x), (batch * dims.product(sizes), channels))
    corners: list[tuple[Value, list[Value]]] = [(images, [])]
    for size, neighbours in zip(sizes, taps, strict=True):
        steps = [(b.cast(tap.indices, INT32), tap.weights) for tap in neighbours]
        corners = [
            (b.add(b.mul(index, size), step), [*weights, weight])
            for index, weights in corners
            for step, weight in steps
        ]
    terms = [
        b.mul(b.gather(pixels, index, 0), b.unsqueeze(functools.reduce(b.mul, weights), -1))
        for index, weights in corners
    ]
    return functools.reduce(combine or b.add, terms)
