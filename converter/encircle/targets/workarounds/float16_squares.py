"""Keeps the squares under a root from overflowing in float16."""

import math
from functools import reduce

from encircle.analysis.norms import Radicand, base_of, match_radicand
from encircle.analysis.patterns import with_scalar
from encircle.ir import FLOAT32, Builder, Graph, Op, Value
from encircle.ir.operators import COPYING
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.targets.spec.gpu_forms import LARGEST_HALF, LEAST_HALF
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.gpu import layer_norm_centring

_DEEPEST = 8
"""The search for squares looks this many operators back."""
_MOVES = {*COPYING, "MIRROR_PAD", "PAD"}
"""The square of their result is their result of the square."""


def float16_squares(graph: Graph, target: Target) -> None:
    """Take each norm of its values divided by the largest of them, which is called its unit.

    In float16 a square overflows from 256 on, long before the root of a sum of squares does. A layer norm that the
    delegates fuse stays as it is, since they compute it in float32.
    """
    units: set[Value] = set()
    rules = Rules()

    @rules.on("SQRT", "RSQRT")
    def scale(b: Builder, op: Op) -> Replacement:
        if _is_in_fused_layer_norm(op):
            return None
        norm = match_radicand(op.inputs[0])
        is_ordinary = 0 <= norm.epsilon < math.inf and LEAST_HALF <= norm.factor <= LARGEST_HALF
        terms = _squared(b, norm.squares, _DEEPEST) if is_ordinary and op.output.dtype == FLOAT32 else []
        if not terms or terms[0].size == 0 or any(_divisor(x) in units for x in terms):
            return None
        floor = math.sqrt(norm.epsilon)
        unit = b.maximum(_unit(b, norm, terms), max(floor, LEAST_HALF))
        units.add(unit)
        total = reduce(b.add, [b.mul(x, x) for x in [b.div(x, unit) for x in terms]])
        total = b.redo(norm.reduction, total)[0] if norm.reduction else total
        total = total if norm.factor == 1 else b.mul(total, norm.factor)
        unit = b.broadcast_to(unit, total.shape) if _is_pooled(norm) else b.reshape(unit, total.shape)
        for move in norm.moves:
            total, unit = (b.redo(move, x, *move.inputs[1:])[0] for x in (total, unit))
        units.add(unit)
        if norm.guard and floor:
            share = b.mul(b.div(LEAST_HALF, unit), floor / LEAST_HALF) if floor < LEAST_HALF else b.div(floor, unit)
            total = b.binary(norm.guard.kind, total, b.mul(share, share))
        return b.binary("MUL" if op.kind == "SQRT" else "DIV", b.emit(op.kind, total), unit)

    @rules.on("MUL")
    def divide_first(b: Builder, op: Op) -> Replacement:
        """Divide the values by the unit first, as the inverse of a tiny norm overflows where the product does not."""
        for x, inverse in (op.inputs, op.inputs[::-1]):
            division = inverse.made_by("DIV")
            if division and division.inputs[1] in units and division.inputs[0].made_by("RSQRT"):
                root, unit = division.inputs
                return b.redo(op, b.div(x, unit), root)
        return None

    rewrite(graph, rules)


def _is_pooled(norm: Radicand) -> bool:
    return norm.reduction is not None and norm.reduction.kind == "AVERAGE_POOL_2D"


def _unit(b: Builder, norm: Radicand, terms: list[Value]) -> Value:
    """Return the largest term of each sum, but no infinity, whose quotient with itself would be NaN."""
    largest = reduce(b.maximum, [b.emit("ABS", x) for x in terms])
    if norm.reduction and _is_pooled(norm):
        # All windows of a channel share a unit. It is as small as their sums allow, so that few squares vanish.
        count = len(terms) * max(math.prod(norm.reduction.attrs["window"]), norm.factor)
        largest = b.mul(b.reduce("REDUCE_MAX", largest, (1, 2)), math.sqrt(2 * count / LARGEST_HALF))
    elif norm.reduction:
        largest = b.reduce("REDUCE_MAX", largest, norm.reduction.attrs["axes"])
    return b.minimum(largest, LARGEST_HALF)


def _divisor(x: Value) -> Value | None:
    division = x.made_by("DIV")
    return division.inputs[1] if division else None


def _squared(b: Builder, x: Value, depth: int) -> list[Value]:
    """Return the tensors whose squares add up to `x`, as the parts of a complex number do, or else none.

    Where the squares were moved or scaled, the tensors are moved or scaled here.
    """
    op = x.producer
    if not op or not depth or op.activation:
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
