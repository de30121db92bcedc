"""In float16 a sum overflows beyond 65,504, although its quotient fits.

So the division meets a MEAN, which the delegates add up in float32. This runs before a divisor can go into weights.
"""

import math

from encircle.analysis.intervals import Intervals
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, is_float
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS, Axes, Effect
from encircle.ir.roles import effect_of
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.gpu_forms import LARGEST_HALF
from encircle.targets.target import Target
from encircle.targets.workarounds._sums import ROUNDING, count_of

_STEPS = ("CEIL", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "ROUND", "SIGN")
_INEXACT = ("EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "TANH")
"""Each kernel rounds these in its own way, so no model can rely on the last digit behind them."""


def apply(graph: Graph, target: Target) -> None:
    if any(op.kind == "SUM" for op in graph.all_ops()):
        intervals = Intervals()
        rewrite(graph, lambda b, op: _of_means(b, op, intervals, target) if op.kind in ("DIV", "MUL") else None)


def _of_means(b: Builder, op: Op, intervals: Intervals, target: Target) -> Replacement:
    x, y = op.inputs
    if op.output.dtype != FLOAT32 or op.attrs.get("activation"):
        return None
    number = y.scalar if with_scalar(op) else None
    if op.kind == "MUL" and not (number is not None and abs(number) < 1):
        return None
    if number is None and target.is_optional:  # The other quotients take more operators.
        return None
    above, below = (_count_if_overflowing(each, intervals) for each in (x, y))
    if not (above or below) or _reaches_step(op.output):
        return None
    if not above:
        return b.div(b.div(x, _divided(b, y, below)), below) if below <= LARGEST_HALF else None
    mean = _divided(b, x, above)
    if number is None:
        return b.div(mean, _divided(b, y, above))
    rest = number * above if op.kind == "MUL" else number / above
    return mean if math.isclose(rest, 1, rel_tol=ROUNDING) else b.binary(op.kind, mean, rest)


def _inner(x: Value) -> Op | None:
    """Return the producer if it reshapes a sum or guards it with an epsilon, which a factor passes through."""
    guard = x.made_by("ADD", "MAXIMUM")
    return guard if with_scalar(guard) else x.made_by("RESHAPE")


def _count_if_overflowing(x: Value, intervals: Intervals) -> int:
    """Return the number of terms if `x` is a sum that may overflow, and 0 otherwise."""
    while step := _inner(x):
        x = step.inputs[0]
    total = x.made_by("SUM")
    count = count_of(total) if total else 0
    return count if count > 1 and intervals.of(x).magnitude > LARGEST_HALF else 0


def _divided(b: Builder, x: Value, count: int) -> Value:
    """Return `x / count`, with a MEAN in the place of any sum that makes it."""
    if step := _inner(x):
        return b.redo(step, *(_divided(b, each, count) for each in step.inputs))[0]
    total = x.made_by("SUM")
    if total is None or not count_of(total):
        return b.div(x, count)
    mean = b.emit("MEAN", *total.inputs, **total.attrs)
    return mean if count_of(total) == count else b.mul(mean, count_of(total) / count)


def _reaches_step(quotient: Value) -> bool:
    """A mean rounds otherwise than a quotient, which would show in a floor or a comparison of whole numbers."""
    pending = [quotient]
    seen: set[Op] = set()
    while pending:
        for user in pending.pop().users.keys() - seen:
            seen.add(user)
            if not user.outputs:
                continue
            if user.kind in _STEPS or not is_float(user.output.dtype):
                return True
            is_exact = OPERATORS[user.kind].axes is Axes.ELEMENTWISE or effect_of(user) is Effect.MOVES
            if is_exact and user.kind not in _INEXACT:
                pending += user.outputs
    return False
