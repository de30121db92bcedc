"""In float16 a square overflows from 256 on, long before the root of a sum of squares does.

So each norm is taken of its values divided by the largest of them. The delegates know a layer norm over the last axis,
and compute it in float32.
"""

import math
from typing import NamedTuple

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.targets.target import Target

_LEAST_UNIT = 2.0**-14
"""The least normal number of float16. Smaller ones may be flushed to zero."""


class _Norm(NamedTuple):
    """The root of `total`, a sum or mean of the squares of `x`, after `guard` has brought in `epsilon`."""

    x: Value
    total: Op
    guard: str
    epsilon: float


def apply(graph: Graph, target: Target) -> None:
    units: set[Value] = set()
    rules = Rules()

    @rules.on("SQRT", "RSQRT")
    def scale(b: Builder, op: Op) -> Replacement:
        norm = _norm_under(op)
        if norm is None or _is_layer_norm(norm, op) or _divisor(norm.x) in units:
            return None
        floor = math.sqrt(norm.epsilon)
        unit = b.maximum(
            b.reduce("REDUCE_MAX", b.emit("ABS", norm.x), norm.total.attrs["axes"]), max(floor, _LEAST_UNIT)
        )
        units.add(unit)
        scaled = b.div(norm.x, unit)
        [total] = b.redo(norm.total, b.mul(scaled, scaled))
        unit = b.reshape(unit, total.shape)
        if floor:
            share = b.mul(b.div(_LEAST_UNIT, unit), floor / _LEAST_UNIT) if floor < _LEAST_UNIT else b.div(floor, unit)
            total = b.binary(norm.guard, total, b.mul(share, share))
        return b.binary("MUL" if op.kind == "SQRT" else "DIV", b.emit(op.kind, total), unit)

    @rules.on("MUL")
    def divide_first(b: Builder, op: Op) -> Replacement:
        """The inverse of a tiny norm overflows, although its product with the values does not."""
        for x, inverse in (op.inputs, op.inputs[::-1]):
            if (
                (unit := _divisor(inverse)) in units
                and inverse.producer
                and inverse.producer.inputs[0].made_by("RSQRT")
            ):
                return b.redo(op, b.div(x, unit), inverse.producer.inputs[0])
        return None

    rewrite(graph, rules)


def _divisor(x: Value) -> Value | None:
    division = x.made_by("DIV")
    return division.inputs[1] if division else None


def _norm_under(root: Op) -> _Norm | None:
    x, guard, epsilon = root.inputs[0], "ADD", 0.0
    if (guarding := x.made_by("ADD", "MAXIMUM")) and (found := with_scalar(guarding)):
        guard, (x, epsilon) = guarding.kind, found
    total = x.made_by("SUM", "MEAN")
    square = total and total.inputs[0].made_by("MUL", "SQUARE")
    if not total or not square or len(set(square.inputs)) > 1 or square.attrs.get("activation"):
        return None
    is_plain = x.dtype == FLOAT32 and 0 <= epsilon < math.inf and square.output.size != 0
    return _Norm(square.inputs[0], total, guard, epsilon) if is_plain else None


def _is_layer_norm(norm: _Norm, root: Op) -> bool:
    """Only as the delegates know it: with no other use for any step."""
    along_rows = {"axes": (norm.x.rank - 1,), "keep_dims": True}
    centring = norm.x.made_by("SUB")
    mean = centring and centring.inputs[1].made_only_by("MEAN")
    if not (
        centring and mean and mean.inputs[0] is centring.inputs[0] and mean.attrs == norm.total.attrs == along_rows
    ):
        return False
    product, *others = root.output.users
    steps = (norm.total.inputs[0], norm.total.output, root.inputs[0])
    is_private = not others and len(norm.x.users) == 2 and all(len(step.users) == 1 for step in steps)
    kinds = (norm.total.kind, norm.guard, root.kind, product.kind)
    return is_private and norm.x.rank > 1 and norm.x in product.inputs and kinds == ("MEAN", "ADD", "RSQRT", "MUL")
