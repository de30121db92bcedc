"""Keeps the squares under a root from overflowing in float16."""

import math
from functools import reduce
from typing import NamedTuple

from encircle.analysis.norms import base_of
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.targets.spec.gpu_forms import LARGEST_HALF, LEAST_HALF
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.gpu import layer_norm_centring

_DEEPEST = 8
"""The search for squares looks this many operators back."""
_REARRANGING = ("BROADCAST_TO", "GATHER", "RESHAPE", "SLICE", "STRIDED_SLICE", "TILE", "TRANSPOSE")
_MOVES = (*_REARRANGING, "MIRROR_PAD", "PAD", "REVERSE_V2", "SPLIT", "SPLIT_V")
"""The square of their result is their result of the square."""


class _Norm(NamedTuple):
    """The root of `factor` times the squares of `terms`, which `total` may sum. `guard` brings in `epsilon`.

    `moves` rearrange the sum on its way to the root.
    """

    terms: list[Value]
    total: Op | None
    factor: float
    guard: str
    epsilon: float
    moves: list[Op]


def float16_squares(graph: Graph, target: Target) -> None:
    """In float16 a square overflows from 256 on, long before the root of a sum of squares does.

    So each norm is taken of its values divided by the largest of them. The delegates know a layer norm over the last
    axis, and compute it in float32.
    """
    units: set[Value] = set()
    rules = Rules()

    @rules.on("SQRT", "RSQRT")
    def scale(b: Builder, op: Op) -> Replacement:
        if _is_in_fused_layer_norm(op):
            return None
        norm = _norm_under(b, op)
        if norm is None or any(_divisor(x) in units for x in norm.terms):
            return None
        floor = math.sqrt(norm.epsilon)
        unit = b.maximum(_unit(b, norm), max(floor, LEAST_HALF))
        units.add(unit)
        total = reduce(b.add, [b.mul(x, x) for x in [b.div(x, unit) for x in norm.terms]])
        total = b.redo(norm.total, total)[0] if norm.total else total
        total = total if norm.factor == 1 else b.mul(total, norm.factor)
        unit = b.broadcast_to(unit, total.shape) if _is_pooled(norm) else b.reshape(unit, total.shape)
        for move in norm.moves:
            total, unit = (b.redo(move, x, *move.inputs[1:])[0] for x in (total, unit))
        units.add(unit)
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


def _is_pooled(norm: _Norm) -> bool:
    return norm.total is not None and norm.total.kind == "AVERAGE_POOL_2D"


def _unit(b: Builder, norm: _Norm) -> Value:
    """Return the largest term of each sum, but no infinity, whose quotient with itself would be NaN."""
    largest = reduce(b.maximum, [b.emit("ABS", x) for x in norm.terms])
    if norm.total and _is_pooled(norm):
        # All windows of a channel share a unit. It is as small as their sums allow, so that few squares vanish.
        count = len(norm.terms) * max(math.prod(norm.total.attrs["window"]), norm.factor)
        largest = b.mul(b.reduce("REDUCE_MAX", largest, (1, 2)), math.sqrt(2 * count / LARGEST_HALF))
    elif norm.total:
        largest = b.reduce("REDUCE_MAX", largest, norm.total.attrs["axes"])
    return b.minimum(largest, LARGEST_HALF)


def _divisor(x: Value) -> Value | None:
    division = x.made_by("DIV")
    return division.inputs[1] if division else None


def _norm_under(b: Builder, root: Op) -> _Norm | None:
    moves: list[Op] = []

    def unmoved(x: Value) -> Value:
        while move := x.made_by(*_REARRANGING):
            moves.insert(0, move)
            x = move.inputs[0]
        return x

    x, guard, epsilon, factor = unmoved(root.inputs[0]), "ADD", 0.0, 1.0
    if (guarding := x.made_by("ADD", "MAXIMUM")) and (found := with_scalar(guarding)):
        guard, x, epsilon = guarding.kind, unmoved(found[0]), found[1]
    while (scaling := x.made_by("MUL", "DIV")) and (found := with_scalar(scaling)) and found[1] > 0:
        x, factor = unmoved(found[0]), factor * found[1] if scaling.kind == "MUL" else factor / found[1]
    total = x.made_by("AVERAGE_POOL_2D", "MEAN", "SUM")
    terms = _squared(b, total.inputs[0] if total else x, _DEEPEST)
    is_plain = x.dtype == FLOAT32 and 0 <= epsilon < math.inf and LEAST_HALF <= factor <= LARGEST_HALF
    return _Norm(terms, total, factor, guard, epsilon, moves) if is_plain and terms and terms[0].size != 0 else None


def _squared(b: Builder, x: Value, depth: int) -> list[Value]:
    """Return the tensors whose squares add up to `x`, as the parts of a complex number do, or else none.

    Where the squares were moved or scaled, the tensors are moved or scaled here.
    """
    op = x.producer
    if not op or not depth or op.attrs.get("activation"):
        return []
    if base := base_of(x, 2):
        return [base]
    if op.kind == "SQUARED_DIFFERENCE":
        return [b.sub(*op.inputs)]
    if op.kind in _MOVES:
        terms = [b.broadcast_to(term, op.inputs[0].shape) for term in _squared(b, op.inputs[0], depth - 1)]
        return [b.redo(op, term, *op.inputs[1:])[op.outputs.index(x)] for term in terms]
    if op.kind in ("DIV", "MUL") and (found := with_scalar(op)) and found[1] > 0:
        return [b.binary(op.kind, term, math.sqrt(found[1])) for term in _squared(b, found[0], depth - 1)]
    if op.kind not in ("ADD", "CONCATENATION"):
        return []
    parts = [_squared(b, each, depth - 1) for each in op.inputs]
    if op.kind == "ADD":
        return parts[0] + parts[1] if all(parts) else []
    return b.redo(op, *(terms[0] for terms in parts)) if all(len(terms) == 1 for terms in parts) else []


def _is_in_fused_layer_norm(root: Op) -> bool:
    """Return whether `root` belongs to a layer norm in the delegates' spelling, whose steps have no other readers."""
    product = next(iter(root.output.users), None)
    centring = layer_norm_centring(product) if product else None
    if centring is None or len(centring.output.users) != 2 or len(centring.inputs[1].users) != 1:
        return False
    step = root.output
    for kinds in (["RSQRT"], ["ADD"], ["MEAN"], ["MUL", "POW", "SQUARE"]):
        op = step.made_only_by(*kinds)
        if op is None:
            return False
        step = op.inputs[0]
    return True
