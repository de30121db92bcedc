"""Pools over regions of interest. All bins take as many samples as the largest needs; the extra ones are idle."""

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import FLOAT32, INT32
from encircle.ir.graph import Value
from encircle.lowering.registry import lowering
from encircle.lowering.resampling import float_range
from encircle.lowering.sampling import Tap, clamped, linear_taps, sample
from encircle.lowering.scope import Node
from encircle.lowering.windows import Ints, channels_first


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
    """Taps of [regions, bins, samples], for bins of `width`."""
    counts = b.constant([[[ratio]]], FLOAT32) if ratio > 0 else b.emit("CEIL", width)
    numbers, divisor = _sample_numbers(b, counts), b.maximum(counts, 1)
    steps = b.add(b.minimum(numbers, b.sub(divisor, 1)), 0.5)
    origins = b.add(start, b.mul(b.unsqueeze(float_range(b, bins), 1), width))
    coordinates = b.add(origins, b.div(b.mul(steps, width), divisor))
    counted = b.cast(b.less(numbers if mode == "avg" else 0, counts), FLOAT32)
    near = b.cast(b.equal(coordinates, b.clip(coordinates, -1, size)), FLOAT32)
    share = b.mul(near, b.div(counted, divisor) if mode == "avg" else counted)
    taps = linear_taps(b, b.clip(coordinates, 0, size - 1))
    return [clamped(b, Tap(tap.places, b.mul(tap.weights, share)), size) for tap in taps]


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
        places = b.minimum(b.add(first, _sample_numbers(b, b.sub(stop, first))), b.sub(stop, 1))
        taps.append([clamped(b, Tap(places, b.cast(b.less(first, stop), FLOAT32)), size)])
    return _pooled(b, x, images, taps, "REDUCE_MAX")


def _round_half_away(b: Builder, x: Value) -> Value:
    """Adds the float just below a half, since a whole half would also lift that float to 1."""
    almost_half = 0.5 - 2**-25
    return b.select(b.less(x, 0), b.emit("CEIL", b.sub(x, almost_half)), b.emit("FLOOR", b.add(x, almost_half)))


def _columns(b: Builder, rois: Value, count: int) -> list[Value]:
    """Each is [regions, 1, 1]."""
    return b.split(b.unsqueeze(rois, 2), 1, [1] * count)


def _sample_numbers(b: Builder, counts: Value) -> Value:
    """0, 1, ... up to the largest of `counts`."""
    [most] = b.as_dims(b.cast(b.maximum(b.reduce("REDUCE_MAX", counts, range(3)), 1), INT32))
    return float_range(b, dims.maximum(most, 1))


def _pooled(b: Builder, x: Value, images: Value, taps: list[list[Tap]], reduction: str) -> Value:
    """Combine taps of [regions, bins, samples] for the rows with such for the columns."""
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
