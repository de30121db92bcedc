"""Defines the forms that Arm's Vela leaves to the CPU. The limits are those of `vela --supported-ops-report`."""

import itertools
from collections.abc import Callable

import numpy as np

from encircle.analysis.weight_sums import weights_exceed
from encircle.ir import INT8, INT16, Op, dims
from encircle.ir.operators import OPERATORS
from encircle.ir.operators.network import kernel_of, same_padding, spans_of
from encircle.targets.spec.forms import Form

WIDEST_STRIDE = 3
LONGEST_MEAN = 4096
LONGEST_AXIS = 2**16
_TALLEST_WINDOW = 256
_WIDEST_PADDED_AVERAGE = 8
_MOST_CLASSES = 127
_LARGEST_WEIGHT_SUM = {INT8: 127 * 2**16, INT16: 127 * 2**24}


def _exceeds(size: dims.Dim, limit: int) -> bool:
    return not isinstance(size, int) or size > limit


def _is_padded(op: Op) -> bool:
    margins = map(same_padding, op.inputs[0].shape[1:3], spans_of(op), op.attrs["strides"])
    return op.attrs["padding"] == "SAME" and any(margin != (0, 0) for margin in margins)


def _has_wide_stride(op: Op) -> bool:
    return "padding" in op.attrs and max(op.attrs["strides"]) > WIDEST_STRIDE


def _has_wide_padded_stride(op: Op) -> bool:
    """Return whether a wide stride meets padding or dilation. A PAD counts, since Vela merges it and then fails."""
    if not _has_wide_stride(op):
        return False
    follows_pad = op.kind != "MAX_POOL_2D" and op.inputs[0].made_by("PAD")
    return bool(_is_padded(op) or follows_pad or max(op.attrs.get("dilations", (1,))) > 1)


def _has_large_window(op: Op) -> bool:
    height, width = op.attrs.get("window", (1, 1))
    if op.kind == "AVERAGE_POOL_2D" and _is_padded(op):
        return bool(max(height, width) > _WIDEST_PADDED_AVERAGE)
    return bool(height > _TALLEST_WINDOW or height * width > LONGEST_AXIS)


def _is_deep_mean(op: Op) -> bool:
    x, axes = op.inputs[0], op.attrs.get("axes", ())
    *batch, height, width, depth = (1, 1, 1, *x.shape)
    across_channels = x.rank - 1 in axes and 1 not in (height, width, depth)
    return dims.product(batch) != 1 or across_channels or any(_exceeds(x.shape[axis], LONGEST_MEAN) for axis in axes)


def _factors(op: Op) -> list[float]:
    """Return the factors by which a resize stretches the height and the width, with 0 for an unknown one."""
    factors = []
    for size, wanted in zip(op.inputs[0].shape[1:3], op.output.shape[1:3], strict=True):
        corner = int(bool(op.attrs.get("align_corners")) and size != 1)
        if isinstance(size, int) and isinstance(wanted, int) and size > 0:
            factors.append((wanted - corner) / (size - corner))
        else:
            factors.append(0.0)
    return factors


def _resizes_beyond_8(op: Op) -> bool:
    if op.inputs[0].shape[1:3] == (1, 1):
        return False
    if op.kind == "RESIZE_BILINEAR" and op.attrs["half_pixel_centers"]:
        return _factors(op) != [2, 2] or op.output.shape[0] != 1  # A batch crashes Vela.
    factors = {
        factor for factor, size in zip(_factors(op), op.output.shape[1:3], strict=True) if size != 1 or factor != 1
    }
    return factors not in ({2}, {4}, {8})


def _resizes_unevenly(op: Op) -> bool:
    """Return whether Vela lacks the factor. Its nearest neighbour takes pixel centres, which suits only whole ones."""
    if op.inputs[0].shape[1:3] == (1, 1):
        return False
    if op.kind == "RESIZE_BILINEAR":
        return any(factor not in [2**power for power in range(11)] for factor in _factors(op))
    has_own_rule = op.attrs.get("half_pixel_centers") or op.attrs.get("align_corners")
    return any(not 0 < factor <= 1024 or (factor % 1 and not has_own_rule) for factor in _factors(op))


def _has_odd_result(op: Op) -> bool:
    """Return whether the result of a TRANSPOSE_CONV has another size than its strides and padding give."""
    axes = zip(op.inputs[0].shape[1:3], kernel_of(op), op.attrs["strides"], op.output.shape[1:3], strict=True)
    is_cut = op.attrs["padding"] == "SAME"
    return any(size * step + (0 if is_cut else dims.maximum(taps - step, 0)) != end for size, taps, step, end in axes)


def _has_odd_upsampling(op: Op) -> bool:
    """Return whether the strides are not both 1 or both 2. An axis of one pixel, one tap and stride 1 is ignored."""
    axes = zip(op.inputs[0].shape[1:3], kernel_of(op), op.attrs["strides"], strict=True)
    return {step for size, taps, step in axes if (size, taps, step) != (1, 1, 1)} not in (set(), {1}, {2})


def _is_strided_off_image(op: Op) -> bool:
    strides = op.attrs.get("strides", ())
    return any(stride != 1 for stride in (*strides[:-3], *strides[-1:]))


def _is_large_transpose(op: Op) -> bool:
    """Return whether a TRANSPOSE is too large. Vela does one with a batch as a series of smaller ones."""
    shape = op.inputs[0].shape
    if dims.product(shape[:-3]) == 1:
        return any(_exceeds(size, LONGEST_AXIS) for size in shape)
    return any(_exceeds(dims.product(some), LONGEST_AXIS) for some in itertools.combinations(shape, len(shape) - 2))


def _has_heavy_weights(op: Op) -> bool:
    """Return whether the magnitudes of some channel's quantized weights add up to more than Vela allows."""
    axis = OPERATORS[op.kind].channel_axis
    if axis is None or not op.inputs[1].quantization or op.inputs[0].dtype not in _LARGEST_WEIGHT_SUM:
        return False
    weights, most = op.inputs[1], _LARGEST_WEIGHT_SUM[op.inputs[0].dtype]
    return bool(weights.constant and weights_exceed(weights.constant, 0, axis, np.array(most, float)))


def _has_variable_scalar(op: Op) -> bool:
    return any(x.rank == 0 and not x.constant for x in (*op.inputs, *op.outputs))


def _only(kind: str, test: Callable[[Op], bool]) -> Callable[[Op], bool]:
    return lambda op: op.kind == kind and test(op)


FORMS = {
    "variable_scalar": Form("with a scalar that is no constant", _has_variable_scalar),
    "constant_indices": Form("by constant indices", lambda op: op.inputs[-1].is_constant, "GATHER by constants."),
    "deep_mean": Form(
        "over a batch, channels or a long axis",
        _is_deep_mean,
        "MEAN with a batch, over the channels of an image, or over an axis longer than 4,096.",
    ),
    "from_floats": Form("from floats", lambda op: op.inputs[0].dtype.kind == "f", "An operator whose input is float."),
    "heavy_weights": Form(
        "whose weights have so large a sum",
        _has_heavy_weights,
        "A layer whose weights add up to more than 8,323,072 in a channel, or 256 times that for int16.",
    ),
    "large_transpose": Form(
        "of this size",
        _is_large_transpose,
        "TRANSPOSE that moves more than 65,536 elements along one axis, or with a batch in all but two.",
    ),
    "large_window": Form(
        "with so large a window",
        _has_large_window,
        "A pool of more than 256 rows, or an average of more than 8 x 8 pixels with padding.",
    ),
    "many_classes": Form(
        f"of more than {_MOST_CLASSES} classes",
        lambda op: _exceeds(op.inputs[0].shape[-1], _MOST_CLASSES),
    ),
    "many_rows": Form(
        "of so many rows",
        lambda op: _exceeds(dims.product(op.inputs[0].shape[-3:-1]), LONGEST_AXIS - 1),
        "An operator with more than 65,535 elements in the two axes before the last.",
    ),
    "not_first_axis": Form(
        "along a later axis", lambda op: op.attrs.get("axis", 0) != 0, "An operator along another axis than the first."
    ),
    "not_last_axis": Form(
        "along an earlier axis",
        lambda op: op.attrs.get("axis") not in (None, op.inputs[0].rank - 1),
        "An operator along another axis than the last.",
    ),
    "odd_result": Form(
        "with a result of this size",
        _only("TRANSPOSE_CONV", _has_odd_result),
        "TRANSPOSE_CONV whose result does not follow from its strides.",
    ),
    "odd_upsampling": Form(
        "with these strides",
        _only("TRANSPOSE_CONV", _has_odd_upsampling),
        "TRANSPOSE_CONV whose strides are not both 1 or 2.",
    ),
    "resize_beyond_8": Form(
        "by other factors than 2, 4 or 8",
        _resizes_beyond_8,
        "A resize by other factors than 2, 4 or 8; from pixel centres, bilinear only of one image by 2.",
    ),
    "strided_off_image": Form("with a stride in the batch or the channels", _is_strided_off_image),
    "uneven_resize": Form(
        "by this factor",
        _resizes_unevenly,
        "A bilinear resize by no power of two, or one to the nearest corner by no whole factor.",
    ),
    "wide_padded_stride": Form(
        f"with padding and a stride above {WIDEST_STRIDE}",
        _has_wide_padded_stride,
        "An operator with a stride above 3, and padding or dilation.",
    ),
    "wide_stride": Form(f"with a stride above {WIDEST_STRIDE}", _has_wide_stride),
}
