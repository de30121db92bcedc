"""Keeps sums and variances from overflowing in float16."""

import math

from encircle.analysis.intervals import Intervals
from encircle.analysis.norms import FLOAT32_ROUNDING, count_of, match_variance
from encircle.analysis.patterns import with_scalar
from encircle.analysis.reach import downstream, users_of
from encircle.ir import FLOAT32, Builder, Graph, Op, Value, is_float
from encircle.ir.operators import ELEMENTWISE, Effect
from encircle.ir.roles import effect_of
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.targets.spec.gpu_forms import LARGEST_HALF
from encircle.targets.spec.target import Target

_DISCONTINUOUS = ("CEIL", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "ROUND", "SIGN")
_INEXACT = ("EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "TANH")
"""Each kernel rounds these in its own way, so no model can rely on the last digit behind them."""


def float16_sums(graph: Graph, target: Target) -> None:
    """Turn a sum before a division into a MEAN, which the delegates add up in float32.

    In float16 a sum overflows beyond 65,504, although its quotient fits. This runs before a divisor can be folded into
    weights.
    """
    if any(op.kind == "SUM" for op in graph.all_ops()):
        intervals = Intervals()
        rewrite(graph, lambda b, op: _of_means(b, op, intervals, target) if op.kind in ("DIV", "MUL") else None)


def _of_means(b: Builder, op: Op, intervals: Intervals, target: Target) -> Replacement:
    x, y = op.inputs
    if op.output.dtype != FLOAT32 or op.activation:
        return None
    number = y.scalar if with_scalar(op) else None
    if op.kind == "MUL" and not (number is not None and abs(number) < 1):
        return None
    if number is None and target.is_optional:  # The other quotients take more operators.
        return None
    above, below = (_count_if_overflowing(each, intervals) for each in (x, y))
    if not (above or below) or _reaches_discontinuity(op.output):
        return None
    if not above:
        return b.div(b.div(x, _divided(b, y, below)), below) if below <= LARGEST_HALF else None
    mean = _divided(b, x, above)
    if number is None:
        return b.div(mean, _divided(b, y, above))
    rest = number * above if op.kind == "MUL" else number / above
    return mean if math.isclose(rest, 1, rel_tol=FLOAT32_ROUNDING) else b.binary(op.kind, mean, rest)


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


def _reaches_discontinuity(quotient: Value) -> bool:
    """Return whether the quotient reaches a floor or a comparison, in which the other rounding of a MEAN would show."""

    def is_exact(op: Op) -> bool:
        return (op.kind in ELEMENTWISE or effect_of(op) is Effect.MOVES) and op.kind not in _INEXACT

    readers = users_of(downstream([quotient], is_exact, subgraphs=False))
    return any(op.kind in _DISCONTINUOUS or not is_float(op.output.dtype) for op in readers if op.outputs)


def float16_variances(graph: Graph, target: Target) -> None:
    """Compute a variance as the mean of the squared deviations.

    JAX takes it as the mean of the squares less the square of the mean. In float16 both of these overflow, or cancel.
    """
    variances: set[Value] = set()
    rules = Rules()

    @rules.on("SUB")
    def centre(b: Builder, op: Op) -> Replacement:
        found = match_variance(op)
        if found is None or op.output.dtype != FLOAT32:
            return None
        x, axes, factor = found
        deviations = b.sub(x, b.reduce("MEAN", x, axes))
        variance = b.reshape(b.reduce("MEAN", b.mul(deviations, deviations), axes), op.output.shape)
        variance = variance if math.isclose(factor, 1, rel_tol=FLOAT32_ROUNDING) else b.mul(variance, factor)
        variances.add(variance)
        return variance

    @rules.on("RELU")
    def drop_clamp(b: Builder, op: Op) -> Replacement:
        return op.inputs[0] if op.inputs[0] in variances else None

    if any(map(match_variance, graph.all_ops())):
        rewrite(graph, rules)
