"""In float16 a square overflows from 256 on, long before the root of a sum of squares does.

So each norm is taken of its values divided by the largest of them. The delegates know a layer norm over the last axis,
and compute it in float32.
"""

import math
from functools import reduce
from typing import NamedTuple

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.targets.gpu_forms import LARGEST_HALF, LEAST_HALF
from encircle.targets.target import Target

_MOST_TERMS = 4


class _Norm(NamedTuple):
    """The root of `factor` times the squares of `terms`, which `total` may sum. `guard` brings in `epsilon`."""

    terms: list[Value]
    total: Op | None
    factor: float
    guard: str
    epsilon: float


def apply(graph: Graph, target: Target) -> None:
    units: set[Value] = set()
    rules = Rules()

    @rules.on("SQRT", "RSQRT")
    def scale(b: Builder, op: Op) -> Replacement:
        norm = _norm_under(op)
        if norm is None or _is_layer_norm(norm, op) or any(_divisor(x) in units for x in norm.terms):
            return None
        floor = math.sqrt(norm.epsilon)
        largest = reduce(b.maximum, [b.emit("ABS", x) for x in norm.terms])
        axes = norm.total.attrs["axes"] if norm.total else ()
        unit = b.maximum(b.reduce("REDUCE_MAX", largest, axes), max(floor, LEAST_HALF))
        units.add(unit)
        total = reduce(b.add, [b.mul(x, x) for x in [b.div(x, unit) for x in norm.terms]])
        total = b.redo(norm.total, total)[0] if norm.total else total
        total = total if norm.factor == 1 else b.mul(total, norm.factor)
        unit = b.reshape(unit, total.shape)
        if floor:
            share = b.mul(b.div(LEAST_HALF, unit), floor / LEAST_HALF) if floor < LEAST_HALF else b.div(floor, unit)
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
    x, guard, epsilon, factor = root.inputs[0], "ADD", 0.0, 1.0
    if (guarding := x.made_by("ADD", "MAXIMUM")) and (found := with_scalar(guarding)):
        guard, (x, epsilon) = guarding.kind, found
    while (scaling := x.made_by("MUL", "DIV")) and (found := with_scalar(scaling)) and found[1] > 0:
        x, factor = found[0], factor * found[1] if scaling.kind == "MUL" else factor / found[1]
    total = x.made_by("SUM", "MEAN")
    terms = _squared(total.inputs[0] if total else x, _MOST_TERMS)
    is_plain = x.dtype == FLOAT32 and 0 <= epsilon < math.inf and LEAST_HALF <= factor <= LARGEST_HALF
    return _Norm(terms, total, factor, guard, epsilon) if is_plain and terms and terms[0].size != 0 else None


def _squared(x: Value, most: int) -> list[Value]:
    """The tensors whose squares add up to `x`, as the parts of a complex number do; else none."""
    op = x.made_by("ADD", "MUL", "SQUARE")
    if not op or not most or op.attrs.get("activation"):
        return []
    if op.kind != "ADD":
        return op.inputs[:1] if len(set(op.inputs)) == 1 else []
    first, second = (_squared(each, most - 1) for each in op.inputs)
    return first + second if first and second else []


def _is_layer_norm(norm: _Norm, root: Op) -> bool:
    """Only as the delegates know it: with no other use for any step."""
    x, *more = norm.terms
    if more or not norm.total or norm.factor != 1:
        return False
    along_rows = {"axes": (x.rank - 1,), "keep_dims": True}
    centring = x.made_by("SUB")
    mean = centring and centring.inputs[1].made_only_by("MEAN")
    if not (
        centring and mean and mean.inputs[0] is centring.inputs[0] and mean.attrs == norm.total.attrs == along_rows
    ):
        return False
    product, *others = root.output.users
    steps = (norm.total.inputs[0], norm.total.output, root.inputs[0])
    is_private = not others and len(x.users) == 2 and all(len(step.users) == 1 for step in steps)
    kinds = (norm.total.kind, norm.guard, root.kind, product.kind)
    return is_private and x.rank > 1 and x in product.inputs and kinds == ("MEAN", "ADD", "RSQRT", "MUL")
