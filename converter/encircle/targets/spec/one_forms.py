"""Defines the forms at which the tools of Samsung ONE stop or go wrong."""

from encircle.analysis.patterns import is_weight
from encircle.ir import Op, dims, is_float
from encircle.ir.operands import spelled_attributes
from encircle.targets.spec.forms import Form


def _casts_floats(op: Op) -> bool:
    return is_float(op.inputs[0].dtype) and not is_float(op.output.dtype)


def _has_computed_bias(op: Op) -> bool:
    """Return whether the bias is computed, or in FULLY_CONNECTED the weights beside it. Quantized weights are not."""
    first = 1 if op.kind == "FULLY_CONNECTED" else 2
    return len(op.inputs) > 2 and not all(map(is_weight, op.inputs[first:]))


def _may_be_empty(op: Op) -> bool:
    return any(is_float(x.dtype) and not all(dims.at_least(size, 1) for size in x.shape) for x in op.outputs)


def _only_drops_last(op: Op) -> bool:
    """Return whether a slice takes all but the last element of dynamic axes, and the whole of all others."""
    attrs = spelled_attributes(op)
    if op.kind != "STRIDED_SLICE" or set(attrs["strides"]) != {1} or set(attrs["begin"]) != {0}:
        return False
    return -1 in attrs["end"] and all(
        end in (-1, size) for end, size in zip(attrs["end"], op.inputs[0].shape, strict=True)
    )


def _has_run_time_weights_on_no_matrix(op: Op) -> bool:
    return not all(map(is_weight, op.inputs[1:2])) and not (op.output.rank > 1 and op.output.is_static)


FORMS = {
    "all_but_last": Form("that drops only the last element of a dynamic axis", _only_drops_last),
    "computed_bias": Form(
        "with a run-time bias", _has_computed_bias, "As `run_time_bias`, but dequantized integers count as constant."
    ),
    "constant_operand": Form("with a constant operand", lambda op: any(x.is_constant for x in op.inputs)),
    "floats_to_integers": Form("from floats", _casts_floats, "CAST from floats to integers or booleans."),
    "half_pixel_centers": Form("with half-pixel centers", lambda op: bool(op.attrs.get("half_pixel_centers"))),
    "maybe_empty": Form(
        "whose result may be empty", _may_be_empty, "An operator whose float result may have no elements."
    ),
    "scalar_index": Form(
        "of a tensor by one index",
        lambda op: op.output.rank > 0 and any(x.rank == 0 for x in op.inputs),
        "GATHER by an index of rank 0, unless its result has that rank too.",
    ),
    "run_time_weights_on_no_matrix": Form(
        "with run-time weights on a vector or on dynamic dimensions", _has_run_time_weights_on_no_matrix
    ),
}
