"""Answers small questions that several rules ask about an operator and its neighbours."""

from encircle.ir import Op, Value


def is_weight(value: Value) -> bool:
    """Return whether `value` is a constant, or the DEQUANTIZE of one."""
    dequantize = value.made_by("DEQUANTIZE")
    return (dequantize.inputs[0] if dequantize else value).is_constant


def with_constant(op: Op | None) -> tuple[Value, Value] | None:
    """Return the tensor and the constant of a binary operator that keeps the tensor's shape and has no activation.

    `simplify` has put the constant of a commutative operator second.
    """
    if op is None or op.activation or len(op.inputs) != 2:
        return None
    x, constant = op.inputs
    return (x, constant) if constant.is_constant and x.shape == op.output.shape else None


def with_scalar(op: Op | None) -> tuple[Value, float] | None:
    """Return the same as `with_constant`, if the constant is filled with one number."""
    pair = with_constant(op)
    number = pair[1].scalar if pair else None
    return (pair[0], number) if pair and number is not None else None


def is_per_channel(constant: Value) -> bool:
    """Return whether the constant varies along its last axis at most."""
    return all(size == 1 for size in constant.shape[:-1])
