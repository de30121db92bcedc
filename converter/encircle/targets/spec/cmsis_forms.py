"""Defines the forms of integer kernels that tflite-micro gets wrong, with CMSIS-NN or with its reference kernels.

Each test looks at the types too, so none holds for an operator on floats.
"""

import math

from encircle.analysis.kernel_memory import (
    has_channel_scales,
    is_pointwise,
    is_run_as_convolution,
    is_run_as_pointwise,
    runs_along_one_row,
)
from encircle.ir import INT8, INT16, Op, dims
from encircle.ir.operators.network import same_padding
from encircle.targets.spec.forms import Form, is_grouped

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_LARGEST_UINT16 = 2**16 - 1
_LARGEST_INT16 = 2**15 - 1
_MOST_CLASSES = 511
"""The int8 SOFTMAX shifts by 32 bits or more, or aborts, once the exponentials of a row add up to 512."""
_LANES = 8
"""Helium transposes this many rows at once, through offsets of 16 bits."""
_SCALE_LIMITS = {
    ("SOFTMAX", INT8): (2**-26, math.inf),
    **{(kind, INT8): (2**-27, 8) for kind in ("LOGISTIC", "TANH")},
    **{(kind, INT16): (0, 8 / 3) for kind in ("LOGISTIC", "TANH")},
}
"""Beyond these scales the kernels abort, or saturate even at 0."""
_LARGEST_MULTIPLIER = 127.99
"""HARD_SWISH and the int16 layers take a ratio of scales below 128, less what rounding it adds."""


def _is(op: Op, dtype: object, *kinds: str) -> bool:
    return op.kind in kinds and op.output.dtype == dtype and all(x.is_static for x in (*op.inputs, op.output))


def _sizes(shape: dims.Shape) -> list[int]:
    return list(map(dims.stored_size, shape))


def _is_int16_by_channel(op: Op) -> bool:
    return _is(op, INT16, "FULLY_CONNECTED") and has_channel_scales(op)


def _is_stacked_by_tensor(op: Op) -> bool:
    """Return whether a FULLY_CONNECTED takes the path on which a check mistakes the index of a buffer for its size."""
    return _is(op, INT8, "FULLY_CONNECTED") and is_run_as_pointwise(op) and not has_channel_scales(op)


def _has_uneven_row(op: Op) -> bool:
    """Return whether Helium's kernel for one row misplaces the last windows.

    It is right if they end with the row, or if the first that reaches beyond it does so by one element and finds enough
    padding. A depthwise convolution of one channel uses that kernel too, and sizes its buffer by an unset stride.
    """
    if not _is(op, INT8, "CONV_2D", "DEPTHWISE_CONV_2D"):
        return False
    (_, height, width, channels), (_, rows, taps, depth) = (_sizes(x.shape) for x in op.inputs[:2])
    if op.kind == "DEPTHWISE_CONV_2D":
        return channels == height == rows == 1 < depth and (taps, op.attrs["dilations"]) != (1, (1, 1))
    if not runs_along_one_row(op):
        return False
    stride = op.attrs["strides"][1]
    padding = (_sizes(op.output.shape)[2] - 1) * stride + taps - width
    return not (0 <= padding <= 2 or (padding > 0 and stride == 1))


def _has_long_axis(op: Op) -> bool:
    """Return whether a size of a convolution exceeds the 16 bits in which its kernel counts."""
    if not (_is(op, INT8, *_CONVOLUTIONS) or _is(op, INT16, "CONV_2D", "DEPTHWISE_CONV_2D")):
        return False
    x, weights, y = (_sizes(each.shape) for each in (*op.inputs[:2], op.output))
    if op.kind == "DEPTHWISE_CONV_2D":
        return max(*x[1:3]) > _LARGEST_INT16 or max(y) > _LARGEST_UINT16
    depth = weights[1] * weights[2] * weights[3]
    if op.kind == "TRANSPOSE_CONV":
        return is_run_as_convolution(op) and max(depth, *y[1:], 2 * x[1], 2 * x[2]) > _LARGEST_UINT16
    if op.output.dtype == INT16:
        return depth > _LARGEST_UINT16
    return not is_pointwise(op) and max(depth, *x[1:], *y[1:]) > _LARGEST_UINT16


def _has_uneven_upsampling(op: Op) -> bool:
    """Return whether a TRANSPOSE_CONV misplaces its rows, or leaves its buffer or its result.

    The kernel writes the rows of one stride at a time, from a buffer as wide as the windows reach.
    """
    if not _is(op, INT8, "TRANSPOSE_CONV") or is_run_as_convolution(op):
        return False
    (height, width), (rows, columns), (tall, wide) = (_sizes(x.shape[1:3]) for x in (*op.inputs[:2], op.output))
    down, across = op.attrs["strides"]
    margins = same_padding(tall, rows, down)[0], same_padding(wide, columns, across)[0]
    top, left = _sizes(margins) if op.attrs["padding"] == "SAME" else (0, 0)
    has_its_rows = top % down == 0 and height * down <= top + tall <= (height - 1) * down + max(rows, down)
    has_its_columns = left + wide <= (width - 1) * across + max(columns, across)
    return not (has_its_rows and has_its_columns and across <= max(columns, down))


def _broadcasts_over_a_row(op: Op) -> bool:
    """Return whether an operand has one number for each row of several, and the other a width above 1."""
    if not _is(op, INT8, "MAXIMUM", "MINIMUM"):
        return False
    first, second = ((1, 1, 1, *x.shape)[-3:] for x in op.inputs)
    return any(x[0] != 1 and x[1:] == (1, 1) and y[1] != 1 for x, y in ((first, second), (second, first)))


def _is_long_transpose(op: Op) -> bool:
    """Return whether the last two axes are swapped by the kernel that counts them in 16 bits."""
    if not _is(op, INT8, "TRANSPOSE") or op.attrs["perm"] not in ((1, 0), (0, 1, 3, 2)):
        return False
    rows, columns = _sizes(op.inputs[0].shape[-2:])
    return max(rows, columns * (_LANES - 1)) > _LARGEST_UINT16


def _has_wide_softmax(op: Op) -> bool:
    return _is(op, INT8, "SOFTMAX") and _sizes(op.output.shape)[-1] > _MOST_CLASSES


def _has_extreme_scale(op: Op) -> bool:
    """Return whether a kernel has no multiplier for the scales of its operands."""
    x, y = op.inputs[0].quantization, op.output.quantization
    if not (x and y):
        return False
    if op.kind == "HARD_SWISH":
        return x.scales[0] >= _LARGEST_MULTIPLIER * y.scales[0]
    if _is(op, INT16, *_CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL") and (weights := op.inputs[1].quantization):
        return x.scales[0] * max(weights.scales) >= _LARGEST_MULTIPLIER * y.scales[0]
    low, high = _SCALE_LIMITS.get((op.kind, op.output.dtype), (0, math.inf))
    return not low < x.scales[0] < high


FORMS = {
    "extreme_scale": Form(
        "in integers with so large or small a scale",
        _has_extreme_scale,
        "LOGISTIC, TANH, SOFTMAX, HARD_SWISH or an int16 layer, with scales that the kernel cannot hold.",
    ),
    "int16_by_channel": Form("in int16 with a scale for each channel", _is_int16_by_channel),
    "int16_groups": Form("in int16 with groups", lambda op: _is(op, INT16, "CONV_2D") and is_grouped(op)),
    "int16_softmax": Form(
        "in int16", lambda op: _is(op, INT16, "SOFTMAX"), "SOFTMAX in int16, which doubles a row now and then."
    ),
    "int8_long_transpose": Form(
        "in int8 of so long an axis",
        _is_long_transpose,
        "TRANSPOSE in int8 of the last two of 2 or 4 axes, beyond 65,535 rows or 9,362 columns.",
    ),
    "int8_many_classes": Form(
        f"in int8 over more than {_MOST_CLASSES} classes",
        _has_wide_softmax,
        "SOFTMAX in int8 over more than 511 classes, which aborts on a flat input.",
    ),
    "int8_row_broadcast": Form(
        "in int8 that broadcasts over rows",
        _broadcasts_over_a_row,
        "MAXIMUM or MINIMUM in int8 with an operand that has one number for each row of an image.",
    ),
    "int8_stacked_rows": Form(
        "in int8 with one scale and more than 2 axes",
        _is_stacked_by_tensor,
        "FULLY_CONNECTED in int8 with one scale, more than 2 axes, and a multiple of 4 inputs.",
    ),
    "int8_uneven_row": Form(
        "in int8 whose windows do not end with the image's one row",
        _has_uneven_row,
        "An int8 convolution of one row that leaves its end unread, or pads by more than 2 with a stride.",
    ),
    "int8_uneven_upsampling": Form(
        "in int8 with this padding and these strides",
        _has_uneven_upsampling,
        "An int8 TRANSPOSE_CONV of up to 16 channels or strides above 2, with rows in no whole strides.",
    ),
    "long_integer_axis": Form(
        "in integers along so long an axis",
        _has_long_axis,
        "An integer convolution along more than 65,535 elements, or a depthwise one along 32,767.",
    ),
}
