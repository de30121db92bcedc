"""The forms of an operator that a target file can rule out by name, with `without` or `wrong`."""

from collections.abc import Callable
from typing import NamedTuple

from encircle.ir import dims
from encircle.ir.constant_settings import spelled_settings
from encircle.ir.dtypes import FLOAT16, FLOAT32, INT32, is_float, is_integer
from encircle.ir.folding import holds_symbols
from encircle.ir.graph import Op, Value
from encircle.ir.operators import OPERATORS, Axes
from encircle.ir.operators.network import same_padding
from encircle.passes.patterns import is_per_channel, is_weight
from encircle.targets.ranges import range_of
from encircle.targets.roles import index_operands

FEW_AXES = 3
MANY_INPUTS = 10
LARGEST_HALF = 65504.0
_HUGE = 1e30


class Form(NamedTuple):
    text: str
    is_of: Callable[[Op], bool]


def _is_grouped(op: Op) -> bool:
    return op.kind == "CONV_2D" and op.inputs[0].shape[3] != op.inputs[1].shape[3]


def _may_span_image(op: Op) -> bool:
    """Eigen's convolution computes one window only if that is as large as the image and has no padding before it."""
    if op.attrs.get("padding") != "SAME" or op.attrs.get("dilations") != (1, 1):
        return False
    sizes, kernel, strides = op.inputs[0].shape[1:3], op.inputs[1].shape[1:3], op.attrs["strides"]
    may_be_as_large = all(size == taps or not isinstance(size, int) for size, taps in zip(sizes, kernel, strict=True))
    margins = [same_padding(taps, taps, stride) for taps, stride in zip(kernel, strides, strict=True)]
    return may_be_as_large and (0, 1) in margins and all(before == 0 for before, _ in margins)


def _is_stretched(x: Value, op: Op) -> bool:
    return x.size != op.output.size


def _is_per_axis(op: Op) -> bool:
    records = [op.attrs.get("quantization"), *(x.quantization for x in op.inputs)]
    return any(record and record.axis is not None for record in records)


def _has_open_settings(op: Op) -> bool:
    return holds_symbols(tuple(spelled_settings(op).values()))


def is_stored(x: Value) -> bool:
    """Whether a delegate sees a constant. It looks through the DEQUANTIZE of float16 weights, and no other."""
    widening = x.made_by("DEQUANTIZE")
    return x.is_constant or bool(widening and widening.inputs[0].dtype == FLOAT16 and is_weight(x))


def _is_image(x: Value) -> bool:
    """Whether all ways of reading `x` as batch, height, width and channels agree."""
    return x.rank == 4 or (x.rank == 3 and x.shape[0] == 1)


def _is_unaligned(op: Op) -> bool:
    if OPERATORS[op.kind].axes is not Axes.ELEMENTWISE:
        return False
    rank = op.output.rank

    def is_aligned(x: Value) -> bool:
        if not is_stored(x):
            return x.rank == rank
        if x.dtype == FLOAT32 and op.kind != "SELECT_V2" and is_per_channel(x) and rank > 1 and x.rank in (1, rank):
            return True
        return x.size == 1 or (x.rank == rank and _is_image(x))

    return not all(map(is_aligned, op.inputs))


def _has_computed_scalar(op: Op) -> bool:
    """A RESHAPE is not counted, since it takes one to be rid of a scalar."""
    if OPERATORS[op.kind].axes in (Axes.RESHAPED, Axes.SCALED):
        return False
    return any(x.rank == 0 and not is_stored(x) for x in (*op.inputs, *op.outputs))


def _has_uneven_batches(op: Op) -> bool:
    x, y = op.inputs[0], op.inputs[-1]
    return x.shape[:-2] != y.shape[:-2] or x.rank < FEW_AXES or x.shape[0] != 1


def _has_odd_groups(op: Op) -> bool:
    if not _is_grouped(op):
        return False
    weights = op.inputs[1]
    groups = op.inputs[0].shape[3] // weights.shape[3]
    return bool(weights.shape[3] % 4 != 0 or weights.shape[0] // groups % 4 != 0 or not is_stored(weights))


def _has_run_time_bias(op: Op) -> bool:
    """In FULLY_CONNECTED, a constant bias beside run-time weights counts too."""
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
    return is_integer(dtype) and dtype.itemsize < INT32.itemsize and not range_of(op.inputs[0]).fits(dtype)


def _may_raise_negatives(op: Op) -> bool:
    """With a fractional exponent, a negative base has no result anyway."""
    base, exponent = op.inputs[0], op.inputs[-1]
    if base.made_by("ABS") or (base.is_constant and (base.array > 0).all()):
        return False
    return not (exponent.is_constant and (exponent.array % 1 != 0).all())


def _has_huge_constant(op: Op) -> bool:
    """Weights and tables are not read for this. The fill of PADV2 does not count, as it only takes a scale."""
    is_elementwise = OPERATORS[op.kind].axes is Axes.ELEMENTWISE
    floats = [x for x in op.inputs if x.is_constant and x.dtype == FLOAT32 and op.kind != "PADV2"]
    return any((abs(x.array) >= _HUGE).any() for x in floats if is_elementwise or (x.constant and x.constant.small))


def _has_float_indices(op: Op) -> bool:
    pending, seen = index_operands(op), set()
    while pending:
        step = pending.pop().producer
        if step and step not in seen and step.kind not in ("ARG_MAX", "ARG_MIN", "SHAPE", "TOPK_V2"):
            seen.add(step)
            if step.kind == "CAST" and step.inputs[0].dtype == FLOAT32:
                return True
            pending += [x for x in step.inputs if is_integer(x.dtype)]
    return False


def may_follow_open_sizes(op: Op) -> bool:
    """Whether a tensor on the way to `op` has any. What enters a subgraph is not traced further, and may."""
    pending, seen = [op], {op}
    while pending:
        for x in pending.pop().inputs:
            if not x.is_static or (x.graph and not x.producer and not x.graph.output_names):
                return True
            if x.producer and x.producer not in seen:
                seen.add(x.producer)
                pending.append(x.producer)
    return False


FORMS = {
    "adjoint": Form("that transposes an operand", lambda op: bool(op.attrs.get("adj_x") or op.attrs.get("adj_y"))),
    "any": Form("that is right", lambda op: True),
    "batched": Form("with a batch above 1", lambda op: op.output.shape[:1] != (1,)),
    "broadcast": Form("that broadcasts", lambda op: any(x.shape != op.output.shape for x in op.inputs)),
    "broadcast_both": Form("that broadcasts both operands", lambda op: all(_is_stretched(x, op) for x in op.inputs)),
    "broadcast_choices": Form(
        "that broadcasts its choices", lambda op: any(x.rank and x.shape != op.output.shape for x in op.inputs[1:])
    ),
    "broadcast_first": Form("that broadcasts its input", lambda op: op.inputs[0].shape != op.output.shape),
    "computed_scalar": Form("on a computed scalar", _has_computed_scalar),
    "constant_first": Form("with a constant first operand", lambda op: op.inputs[0].is_constant),
    "dropped_axes": Form("that drops axes", lambda op: op.attrs.get("keep_dims") is False),
    "exclusive_or_reverse": Form(
        "that is exclusive or reverse", lambda op: bool(op.attrs.get("exclusive") or op.attrs.get("reverse"))
    ),
    "few_axes": Form(f"of fewer than {FEW_AXES} axes", lambda op: op.output.rank < FEW_AXES),
    "float_indices": Form("whose indices are computed in floats", _has_float_indices),
    "grouped": Form("with groups", _is_grouped),
    "huge_fill": Form("with a fill beyond float16", lambda op: abs(op.inputs[-1].scalar or 0) > LARGEST_HALF),
    "integers": Form(
        "for integers or truth values", lambda op: not (is_float(op.output.dtype) or op.output.quantization)
    ),
    "huge_constant": Form("with an infinite or huge constant", _has_huge_constant),
    "many_inputs": Form(f"of more than {MANY_INPUTS} tensors", lambda op: len(op.inputs) > MANY_INPUTS),
    "negative_base": Form("whose base may be negative", _may_raise_negatives),
    "no_image": Form("of fewer than 4 axes", lambda op: not _is_image(op.inputs[0])),
    "odd_groups": Form("with groups that are no multiple of 4 channels", _has_odd_groups),
    "open_image": Form("on an open height or width", lambda op: not dims.is_static(op.inputs[0].shape[1:3])),
    "open_settings": Form("with settings that are known only at run time", _has_open_settings),
    "padded_by_result": Form("whose padding does not follow from its input", _is_padded_unlike_its_input),
    "per_axis": Form("with a scale for each channel", _is_per_axis),
    "run_time_bias": Form("with a run-time bias", _has_run_time_bias),
    "run_time_multiplier": Form("with run-time weights that multiply the channels", _has_run_time_multiplier),
    "run_time_operands": Form("with run-time weights or indices", lambda op: not all(map(is_weight, op.inputs[1:]))),
    "scalar": Form("of scalars", lambda op: any(x.rank == 0 for x in op.inputs)),
    "several_axes": Form("along several axes", lambda op: len(op.attrs.get("axes", ())) > 1),
    "shaped_indices": Form("with indices that are no vector", lambda op: any(x.rank != 1 for x in index_operands(op))),
    "slope_off_channels": Form(
        "whose slope is not one for each channel",
        lambda op: op.inputs[-1].shape[-1:] != op.output.shape[-1:] or not is_per_channel(op.inputs[-1]),
    ),
    "slope_off_last_axis": Form(
        "with slopes along another axis than the last", lambda op: not is_per_channel(op.inputs[-1])
    ),
    "steep_slope": Form("with a slope outside 0 to 1", lambda op: not 0 <= op.attrs.get("alpha", 0) <= 1),
    "symmetric": Form("in SYMMETRIC mode", lambda op: op.attrs.get("mode") == "SYMMETRIC"),
    "three_axes": Form("of 3 axes", lambda op: op.output.rank == 3),
    "unaligned": Form("whose operands differ in rank", _is_unaligned),
    "uneven_batches": Form("whose matrices are not in one row of equal length", _has_uneven_batches),
    "vector": Form("of one axis", lambda op: op.inputs[0].rank == 1),
    "whole_image": Form("whose window may be as large as the image", _may_span_image),
    "wrapping": Form("that may wrap around", _may_wrap),
}
