"""Lowers Resize and Upsample, to one of TFLite's two resize operators where that gives ONNX's values."""

from collections.abc import Sequence

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.helpers.arguments import fixed
from encircle.frontend.lowering.helpers.resampling import CROP, Method, Stretch, as_float, nearest_indices, resample
from encircle.frontend.lowering.helpers.sliding_windows import Ints
from encircle.ir import FLOAT32, INT32, Array, Builder, Dim, Value, dims, is_float
from encircle.ir.builder import axis_of

LIMITS = "integers only in mode nearest"
_FLAGS = {
    "asymmetric": (False, False),
    "half_pixel": (False, True),
    "align_corners": (True, False),
    "pytorch_half_pixel": (False, True),
    "half_pixel_symmetric": (False, True),
}
"""These are TFLite's align_corners and half_pixel_centers for each transformation."""


@lowering("Upsample", "Resize", limits=LIMITS)
def upsample(
    b: Builder,
    x: Value,
    factors: Value | None = None,
    *,
    mode: str = "nearest",
    scales: tuple[float, ...] = (),
    height_scale: float = 1.0,
    width_scale: float = 1.0,
) -> Value:
    factors = factors or b.constant(scales or (1, 1, height_scale, width_scale), FLOAT32)
    method = Method("linear" if mode == "bilinear" else mode, "asymmetric", "simple")
    return _resize(b, x, _by_scales(b, x, range(x.rank), factors), method)


@lowering("Resize", since=11, limits=f"{LIMITS}; nearest with half_pixel_symmetric may need known sizes")
def resize(
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    chosen = [axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    if sizes and sizes.size != 0:
        stretches = _by_sizes(b, x, chosen, b.as_dims(sizes), keep_aspect_ratio_policy)
    else:
        invalid_unless(scales and scales.size != 0, "either scales or sizes must be given")
        assert scales
        stretches = _by_scales(b, x, chosen, scales)
    if coordinate_transformation_mode == CROP and roi and roi.size != 0:
        ends = _elements(b, roi, 2 * len(chosen))
        regions = zip(ends, ends[len(chosen) :], strict=False)
        stretches = [stretch._replace(region=region) for stretch, region in zip(stretches, regions, strict=True)]
    method = Method(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
        extrapolation_value,
    )
    return _resize(b, x, stretches, method)


def _elements(b: Builder, vector: Value, count: int) -> list[Value]:
    """Split `vector` into its elements. Constants that an exporter concatenated to computed numbers stay constants."""
    invalid_unless(not dims.differ(vector.size, count), "{} numbers are given where {} are needed", vector.size, count)
    joined = vector.made_by("CONCATENATION")
    if not (joined and vector.is_static):
        return [b.slice(vector, 0, index, index + 1) for index in range(count)]
    return [element for part in joined.inputs for element in _elements(b, part, *fixed(part.shape, "a length"))]


def _truncated(b: Builder, length: Value) -> Dim:
    [size] = b.as_dims(b.cast(length, INT32))
    return dims.maximum(size, 0)


def _by_scales(b: Builder, x: Value, axes: Sequence[int], scales: Value) -> list[Stretch]:
    stretches = []
    for axis, scale in zip(axes, _elements(b, scales, len(axes)), strict=True):
        size, factor = x.shape[axis], scale.scalar
        invalid_unless(factor is None or factor > 0, "scales must be positive")
        if factor is not None and float(factor).as_integer_ratio()[1] <= 64:  # float32 then holds the exact product.
            numerator, denominator = float(factor).as_integer_ratio()
            resized = size * numerator // denominator
            stretches.append(Stretch(axis, size, resized, scale, resized * denominator == size * numerator))
        else:
            stretches.append(Stretch(axis, size, _truncated(b, b.mul(scale, size)), scale, fills=False))
    return stretches


def _by_sizes(b: Builder, x: Value, axes: Sequence[int], sizes: Sequence[Dim], policy: str) -> list[Stretch]:
    invalid_unless(all(dims.bounds(size)[1] >= 0 for size in sizes), "sizes must not be negative")
    stretches = [
        Stretch(axis, x.shape[axis], size, _ratio(b, size, x.shape[axis]), fills=True)
        for axis, size in zip(axes, sizes, strict=True)
    ]
    if policy == "stretch":
        return stretches
    kind = {"not_larger": "REDUCE_MIN", "not_smaller": "REDUCE_MAX"}[policy]
    scale = b.reduce(kind, b.concat([stretch.scale for stretch in stretches], 0), [0])
    return [
        Stretch(axis, x.shape[axis], _truncated(b, b.add(b.mul(scale, x.shape[axis]), 0.5)), scale, fills=False)
        for axis in axes
    ]


def _ratio(b: Builder, resized: Dim, size: Dim) -> Value:
    whole = 1 if resized == size else dims.exact_quotient(resized, size)
    return as_float(b, whole) if isinstance(whole, int) else b.div(as_float(b, resized), size)


def _resize(b: Builder, x: Value, stretches: list[Stretch], method: Method) -> Value:
    invalid_unless(method.mode in ("nearest", "linear", "cubic"), "'{}' is not a mode", method.mode)
    unsupported_unless(
        method.mode == "nearest" or is_float(x.dtype), f"mode {method.mode} is not supported for integers"
    )
    if method.transformation != CROP:
        groups = [[stretch] for stretch in stretches] if method.antialias else [stretches]
        stretches = [stretch for group in groups for stretch in _idle_if_no_size_changes(b, group)]
    changed = sorted((stretch for stretch in stretches if not stretch.is_idle), key=lambda stretch: stretch.axis)
    if builtin := _builtin(b, x, changed, method):
        return builtin
    for stretch in changed:
        x = resample(b, x, stretch, method)
    return x


def _idle_if_no_size_changes(b: Builder, group: list[Stretch]) -> list[Stretch]:
    """Set scales a little over 1 to 1 if they add no element, since onnxruntime and PyTorch then copy the input."""
    scales = [stretch.scale.scalar for stretch in group]
    if all(stretch.fills for stretch in group) or any(scale and not 1 <= scale < 2 for scale in scales):
        return group
    same = dims.product(dims.if_equal(stretch.resized, stretch.size, 1, 0) for stretch in group)
    idle = b.equal(b.sizes([same]), 1)
    return [stretch if stretch.fills else stretch._replace(scale=b.select(idle, 1, stretch.scale)) for stretch in group]


def _builtin(b: Builder, x: Value, changed: list[Stretch], method: Method) -> Value | None:
    """Return one resize operator if at most two axes change and it gives ONNX's values on them, else None."""
    if x.rank not in (3, 4) or not 0 < len(changed) <= 2 or changed[0].axis == 0 or x.dtype != FLOAT32:
        return None
    corners_and_centers = {"nearest": _nearest_flags, "linear": _linear_flags}.get(method.mode)
    if not corners_and_centers or not (flags := corners_and_centers(b, changed, method)):
        return None
    resized = {stretch.axis: stretch.resized for stretch in changed}
    if method.mode == "linear" and method.transformation == "pytorch_half_pixel":
        for stretch in changed:  # A result of one element is the first, not the middle one.
            x = b.slice(x, stretch.axis, 0, dims.if_equal(stretch.resized, 1, 1, stretch.size))
    image = x if x.rank == 4 else b.unsqueeze(x, 3)
    channel = min({1, 2, 3} - resized.keys())
    y = b.emit(
        "RESIZE_BILINEAR" if method.mode == "linear" else "RESIZE_NEAREST_NEIGHBOR",
        b.move_axis(image, channel, 3),
        size=tuple(resized.get(axis, image.shape[axis]) for axis in (1, 2, 3) if axis != channel),
        align_corners=flags[0],
        half_pixel_centers=flags[1],
    )
    y = b.move_axis(y, 3, channel)
    return y if x.rank == 4 else b.squeeze(y, 3)


def _linear_flags(b: Builder, changed: list[Stretch], method: Method) -> tuple[bool, bool] | None:
    """Return the flags that make the bilinear kernel match ONNX, given that it derives its scale from the two sizes."""
    smoothed = method.antialias and not all(dims.at_least(stretch.resized, stretch.size) for stretch in changed)
    same_scale = method.transformation == "align_corners" or all(stretch.fills for stretch in changed)
    return _FLAGS.get(method.transformation) if same_scale and not smoothed else None


def _nearest_flags(b: Builder, changed: list[Stretch], method: Method) -> tuple[bool, bool] | None:
    """Return the flags with which the nearest-neighbour kernel picks the same elements as ONNX, if there are any."""
    for flags in dict.fromkeys(_FLAGS.values()):
        if all(_picks_alike(b, stretch, method, *flags) for stretch in changed):
            return flags
    return None


def _picks_alike(b: Builder, stretch: Stretch, method: Method, corners: bool, centers: bool) -> bool:
    if method.transformation == CROP:
        return False
    if isinstance(stretch.size, int) and isinstance(stretch.resized, int):
        indices = nearest_indices(b, stretch, method)
        return indices.is_constant and np.array_equal(
            indices.array, _kernel_indices(stretch.size, stretch.resized, corners, centers)
        )
    # At any size, both repeat each element if the factor is whole and no coordinate is near a tie.
    factor = stretch.scale.scalar
    if factor is None or factor % 1 or corners:
        return False
    if method.transformation == "asymmetric":
        repeats = method.rounding in ("floor", "simple") or (factor == 2 and method.rounding == "round_prefer_floor")
    else:
        repeats = _FLAGS.get(method.transformation) == (False, True) and method.rounding.startswith("round")
    return repeats and (centers or int(factor).bit_count() == 1)


def _kernel_indices(size: int, resized: int, corners: bool, centers: bool) -> Array:
    """Return the indices that RESIZE_NEAREST_NEIGHBOR picks, computed in float32 as it does."""
    ends = int(corners and resized > 1)
    scale = np.float32(size - ends) / np.float32(max(resized - ends, 1))
    coordinates = (np.arange(resized, dtype=np.float32) + np.float32(0.5 * centers)) * scale
    indices: Array = np.minimum(np.floor(coordinates.astype(np.float64) + 0.5 * corners), size - 1)
    return indices
