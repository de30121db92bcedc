"""Recognizes a division by the root of a mean or a sum of squares, the core of every normalization."""

from typing import NamedTuple

from encircle.ir.graph import Op, Value


class Norm(NamedTuple):
    """`x / sqrt(reduction(x ** 2) + epsilon)`, where the reduction is a MEAN or a SUM that keeps its axes."""

    x: Value
    reduction: Op
    epsilon: float


def match_norm(op: Op) -> Norm | None:
    """Return the normalization that ends in `op`, a product with an inverse root or a division by a root."""
    if op.attrs.get("activation"):
        return None
    if op.kind == "DIV":
        return _norm_of(op.inputs[0], base_of(op.inputs[1], 0.5))
    if op.kind == "MUL":
        first, second = op.inputs
        return _norm_of(first, base_of(second, -0.5)) or _norm_of(second, base_of(first, -0.5))
    return None


def _norm_of(x: Value, radicand: Value | None) -> Norm | None:
    if radicand is None:
        return None
    epsilon = 0.0
    guard = radicand.made_by("ADD")
    if guard and not guard.attrs.get("activation") and guard.inputs[1].scalar is not None:
        radicand, epsilon = guard.inputs[0], guard.inputs[1].scalar
    reduction = radicand.made_by("MEAN", "SUM")
    if reduction is None or not reduction.attrs["keep_dims"] or base_of(reduction.inputs[0], 2) is not x:
        return None
    return Norm(x, reduction, epsilon)


_POWERS = {"SQUARE": 2, "SQRT": 0.5, "RSQRT": -0.5}


def base_of(power: Value, exponent: float) -> Value | None:
    """Return the tensor that `power` raises to `exponent`, however that is spelled."""
    op = power.producer
    if op is None or op.attrs.get("activation") or not op.inputs or op.inputs[0].shape != power.shape:
        return None
    if op.kind == "POW":
        found = op.inputs[1].scalar
    elif op.kind == "MUL" and op.inputs[0] is op.inputs[1]:
        found = 2
    else:
        found = _POWERS.get(op.kind)
    return op.inputs[0] if found == exponent else None
