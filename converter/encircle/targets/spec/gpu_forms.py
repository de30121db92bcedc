"""Defines the forms that LiteRT's GPU delegates decline or compute wrongly."""

import math

from encircle.analysis.intervals import interval_of
from encircle.analysis.patterns import is_per_channel, is_weight
from encircle.ir import FLOAT16, FLOAT32, INT32, Op, Value, is_integer
from encircle.ir.dtypes import lowest
from encircle.ir.operators import ELEMENTWISE, OPERATORS, Axes
from encircle.ir.operators.network import same_padding
from encircle.targets.spec.forms import FEW_AXES, Form, is_grouped

LARGEST_HALF = 65504.0
HALF_EXPONENT = 14
LEAST_HALF = 2.0**-HALF_EXPONENT
"""This is the least normal number of float16. Smaller ones may be flushed to zero."""
_LONG_AXIS = 256
"""A running sum of float16 rounds at each step, and stops growing after 2,048 equal terms."""


def is_stored(x: Value) -> bool:
    """Return whether a delegate sees a constant. It looks through the DEQUANTIZE of float16 weights, and no other."""
    widening = x.made_by("DEQUANTIZE")
    return x.is_constant or bool(widening and widening.inputs[0].dtype == FLOAT16 and is_weight(x))


def _is_image(x: Value) -> bool:
    """Return whether all ways of reading `x` as batch, height, width and channels agree."""
    return x.rank == 4 or (x.rank == 3 and x.shape[0] == 1)


def _is_unaligned(op: Op) -> bool:
    """Return whether a delegate may broadcast an operand of an elementwise operator along the wrong axes."""
    if op.kind not in ELEMENTWISE:
        return False
    rank = op.output.rank

    def is_aligned(x: Value) -> bool:
        if not is_stored(x):
            return x.rank == rank
        if x.dtype == FLOAT32 and op.kind != "SELECT_V2" and is_per_channel(x) and rank > 1 and x.rank in (1, rank):
            return True
        return x.size == 1 or (x.rank == rank and _is_image(x))

    return not all(map(is_aligned, op.inputs))


def _has_misread_operand(op: Op) -> bool:
    """Return whether the accelerator misaligns an operand, which it does only beside a constant or in SELECT_V2."""
    has_constant = any(x.rank and is_stored(x) for x in op.inputs)
    return (has_constant or op.kind == "SELECT_V2") and _is_unaligned(op)


def is_declined_for_operands(op: Op) -> bool:
    """Return whether the accelerator declines `op` for a reason that the target `gpu` always rewrites away."""
    if op.kind == "BATCH_MATMUL":
        return is_stored(op.inputs[0])
    if op.kind not in ELEMENTWISE or len(op.inputs) != 2:
        return False
    x, y = op.inputs
    if x is y:
        return op.kind not in ("ADD", "MUL")
    return not (is_stored(x) or is_stored(y)) and (x.rank == 0) != (y.rank == 0)


def _has_computed_scalar(op: Op) -> bool:
    """Return whether `op` reads or makes a computed scalar. A RESHAPE does not count, as it is needed to remove one."""
    if OPERATORS[op.kind].axes in (Axes.RESHAPED, Axes.SCALED):
        return False
    return any(x.rank == 0 and not is_stored(x) for x in (*op.inputs, *op.outputs))


def _has_uneven_batches(op: Op) -> bool:
    x, y = op.inputs[0], op.inputs[-1]
    return x.shape[:-2] != y.shape[:-2] or x.rank < FEW_AXES or x.shape[0] != 1


def _has_broadcast_batches(op: Op) -> bool:
    x, y = ((1,) * (op.output.rank - each.rank) + each.shape for each in (op.inputs[0], op.inputs[-1]))
    return x[:-2] != y[:-2]


def _has_odd_groups(op: Op) -> bool:
    if not is_grouped(op):
        return False
    weights = op.inputs[1]
    groups = op.inputs[0].shape[3] // weights.shape[3]
    return bool(weights.shape[3] % 4 != 0 or weights.shape[0] // groups % 4 != 0 or not is_stored(weights))


def _has_run_time_bias(op: Op) -> bool:
    """Return whether the bias is computed. In FULLY_CONNECTED, a constant bias beside computed weights counts too."""
    first = 1 if op.kind == "FULLY_CONNECTED" else 2
    return len(op.inputs) > 2 and not all(map(is_stored, op.inputs[first:]))


def _has_run_time_multiplier(op: Op) -> bool:
    return (
        op.kind == "DEPTHWISE_CONV_2D" and op.output.shape[3] != op.inputs[0].shape[3] and not is_stored(op.inputs[1])
    )


def _is_padded_unlike_its_input(op: Op) -> bool:
    if op.kind != "TRANSPOSE_CONV" or op.attrs["padding"] != "SAME":
        return False
    axes = zip(op.inputs[0].shape[1:3], op.output.shape[1:3], op.inputs[1].shape[1:3], op.attrs["strides"], strict=True)
    return any(same_padding(old, taps, step)[0] != same_padding(new, taps, step)[0] for old, new, taps, step in axes)


def _may_wrap(op: Op) -> bool:
    dtype = op.output.dtype
    return is_integer(dtype) and dtype.itemsize < INT32.itemsize and not interval_of(op.inputs[0]).fits(dtype)


def _may_raise_negatives(op: Op) -> bool:
    """Return whether a POW may have a negative base and a whole exponent. A fractional one gives NaN anyway."""
    base, exponent = op.inputs[0], op.inputs[-1]
    if exponent.is_constant and (exponent.array % 1 != 0).all():
        return False
    if base.is_constant:
        return not (base.array > 0).all()
    return not base.made_by("ABS") and interval_of(base).low <= 0


def _has_pointwise_multiplier(op: Op) -> bool:
    if op.kind != "DEPTHWISE_CONV_2D":
        return False
    return op.inputs[1].shape[1:3] == (1, 1) and op.output.shape[3] != op.inputs[0].shape[3]


def is_neutral_padding(op: Op) -> bool:
    """Return whether `op` pads for a max pool alone, with a number that no window can have as its only maximum.

    The delegates merge it into the pool, which ignores its padding, and so gives the same.
    """
    if op.kind not in ("PAD", "PADV2") or len(op.output.users) != 1:
        return False
    [pool] = op.output.users
    if pool.kind != "MAX_POOL_2D" or pool.attrs["padding"] != "VALID" or op.output.dtype != FLOAT32:
        return False
    windows = (1, *pool.attrs["window"], 1)
    margins = [(margin, taps) for pair, taps in zip(op.attrs["paddings"], windows, strict=True) for margin in pair]
    if not all(isinstance(margin, int) and margin < taps for margin, taps in margins):
        return False
    fill = op.inputs[1].scalar if op.kind == "PADV2" else 0
    return fill is not None and fill <= max(interval_of(op.inputs[0]).low, lowest(FLOAT32))


def _has_huge_fill(op: Op) -> bool:
    return abs(op.inputs[-1].scalar or 0) > LARGEST_HALF and not is_neutral_padding(op)


def _has_tiny_factor(op: Op) -> bool:
    factor = op.inputs[-1].scalar or 0
    return factor < LEAST_HALF and math.frexp(factor)[0] == 0.5


def _has_long_axis(op: Op) -> bool:
    size = op.inputs[0].shape[op.attrs["axis"]] if "axis" in op.attrs else 0
    return isinstance(size, int) and size > _LONG_AXIS


def _pads_batch(op: Op) -> bool:
    return any(amounts != (0, 0) for amounts in op.attrs.get("paddings", ())[:1])


def _is_along_channels(op: Op) -> bool:
    """Return whether `op` works along the channels. A vector has none, as the accelerator lays it along the batch."""
    return op.output.rank > 1 and op.output.rank - 1 in op.attrs.get("axes", ())


FORMS = {
    "along_channels": Form("along the last axis", _is_along_channels),
    "broadcast_batches": Form("that broadcasts its matrices", _has_broadcast_batches),
    "misread_operand": Form(
        "whose constant or condition is not aligned",
        _has_misread_operand,
        "An operator whose constant or condition the GPU accelerator aligns wrongly.",
    ),
    "adjoint": Form("that transposes an operand", lambda op: bool(op.attrs.get("adj_x") or op.attrs.get("adj_y"))),
    "computed_scalar": Form(
        "on a computed scalar",
        _has_computed_scalar,
        "An operator other than RESHAPE, with a tensor of rank 0 that is no constant.",
    ),
    "exclusive_or_reverse": Form(
        "that is exclusive or reverse", lambda op: bool(op.attrs.get("exclusive") or op.attrs.get("reverse"))
    ),
    "floats": Form("of floats", lambda op: op.inputs[0].dtype == FLOAT32, "An operator on floats."),
    "long_axis": Form(f"along more than {_LONG_AXIS} elements", _has_long_axis),
    "huge_fill": Form("with a fill beyond float16", _has_huge_fill),
    "negative_base": Form(
        "whose base may be negative",
        _may_raise_negatives,
        "POW whose base may be negative and whose exponent may be whole.",
    ),
    "no_image": Form(
        "of fewer than 4 axes",
        lambda op: not _is_image(op.inputs[0]),
        "An operator of fewer than 4 axes, unless of 3 with a first size of 1.",
    ),
    "odd_groups": Form(
        "with groups that are no multiple of 4 channels",
        _has_odd_groups,
        "CONV_2D with groups that are no multiple of 4 channels, or that have run-time weights.",
    ),
    "padded_by_result": Form(
        "whose padding does not follow from its input",
        _is_padded_unlike_its_input,
        "TRANSPOSE_CONV whose SAME padding differs from that of a convolution of its input.",
    ),
    "run_time_bias": Form(
        "with a run-time bias",
        _has_run_time_bias,
        "A layer whose bias is not constant, or FULLY_CONNECTED with a bias and run-time weights.",
    ),
    "run_time_multiplier": Form("with run-time weights that multiply the channels", _has_run_time_multiplier),
    "slope_off_channels": Form(
        "whose slope is not one for each channel",
        lambda op: op.inputs[-1].shape[-1:] != op.output.shape[-1:] or not is_per_channel(op.inputs[-1]),
    ),
    "steep_slope": Form("with a slope outside 0 to 1", lambda op: not 0 <= op.attrs.get("alpha", 0) <= 1),
    "tiny_factor": Form("by a power of two below float16", _has_tiny_factor),
    "three_axes": Form("of 3 axes", lambda op: op.output.rank == 3),
    "unaligned": Form(
        "whose operands differ in rank",
        _is_unaligned,
        "An elementwise operator on different ranks, or with a constant that varies along axis 0 of 2 or 3.",
    ),
    "under_four_axes": Form("of fewer than 4 axes", lambda op: op.output.rank < 4),
    "uneven_batches": Form(
        "whose matrices are not in one row of equal length",
        _has_uneven_batches,
        "BATCH_MATMUL that broadcasts, or whose first size is not a batch of 1.",
    ),
    "vector": Form("of one axis", lambda op: op.inputs[0].rank == 1),
    "wrapping": Form("that may wrap around", _may_wrap, "CAST to 8 or 16 bits of numbers that may not fit."),
    "padded_batch": Form("that pads its first axis", _pads_batch),
    "pointwise_multiplier": Form("with 1x1 weights that multiply the channels", _has_pointwise_multiplier),
}
