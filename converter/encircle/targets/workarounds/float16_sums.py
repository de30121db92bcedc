"""Keeps sums and variances from overflowing in float16."""

import math
from typing import NamedTuple

from encircle.analysis.intervals import Intervals
from encircle.analysis.norms import base_of
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, is_float
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS, Axes, Effect
from encircle.ir.roles import effect_of
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.targets.spec.gpu_forms import LARGEST_HALF
from encircle.targets.spec.target import Target

ROUNDING = 2.0**-22
"""Two factors that differ by this share are equal but for float32's rounding, as 1 and 3 times a third are."""


def count_of(reduction: Op) -> int:
    """Return how many elements go into each result, or 0 if that is a dynamic dimension."""
    count = dims.product(reduction.inputs[0].shape[axis] for axis in reduction.attrs["axes"])
    return count if isinstance(count, int) else 0


_STEPS = ("CEIL", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "ROUND", "SIGN")
_INEXACT = ("EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "TANH")
"""Each kernel rounds these in its own way, so no model can rely on the last digit behind them."""


def float16_sums(graph: Graph, target: Target) -> None:
    """In float16 a sum overflows beyond 65,504, although its quotient fits.

    So the division meets a MEAN, which the delegates add up in float32. This runs before a divisor can go into weights.
    """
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


class _Mean(NamedTuple):
    """`factor` times the mean of `x` along `axes`."""

    x: Value
    axes: tuple[int, ...]
    factor: float


def float16_variances(graph: Graph, target: Target) -> None:
    """JAX takes a variance as the mean of the squares less the square of the mean. In float16 both overflow, or cancel.

    It becomes the mean of the squared deviations, which is the same number and has neither fault.
    """
    variances: set[Value] = set()
    rules = Rules()

    @rules.on("SUB")
    def centre(b: Builder, op: Op) -> Replacement:
        found = _variance_of(op)
        if found is None:
            return None
        x, axes, factor = found
        deviations = b.sub(x, b.reduce("MEAN", x, axes))
        variance = b.reshape(b.reduce("MEAN", b.mul(deviations, deviations), axes), op.output.shape)
        variance = variance if math.isclose(factor, 1, rel_tol=ROUNDING) else b.mul(variance, factor)
        variances.add(variance)
        return variance

    @rules.on("RELU")
    def drop_clamp(b: Builder, op: Op) -> Replacement:
        return op.inputs[0] if op.inputs[0] in variances else None

    if any(op.kind == "SUB" and _variance_of(op) for op in graph.all_ops()):
        rewrite(graph, rules)


def _variance_of(difference: Op) -> _Mean | None:
    """Return the tensor, the axes and the positive factor of the variance that `difference` computes."""
    size = difference.output.size
    squares = _mean_of(difference.inputs[0])
    if squares is None or difference.output.dtype != FLOAT32 or difference.attrs.get("activation"):
        return None
    scaled, factor = _unscaled(difference.inputs[1])
    x, product = base_of(squares.x, 2), scaled.made_by("MUL", "SQUARE")
    if x is None or product is None or product.attrs.get("activation"):
        return None
    if any(each.size != size for each in (*difference.inputs, *product.inputs)):
        return None
    for mean in map(_mean_of, (product.inputs[0], product.inputs[-1])):
        if mean is None or mean.x is not x or mean.axes != squares.axes:
            return None
        factor *= mean.factor
    is_variance = factor > 0 and math.isclose(factor, squares.factor, rel_tol=ROUNDING)
    return squares._replace(x=x) if is_variance else None


def _mean_of(value: Value) -> _Mean | None:
    value, factor = _unscaled(value)
    reduction = value.made_by("MEAN", "SUM")
    if reduction is None:
        return None
    count = count_of(reduction) if reduction.kind == "SUM" else 1
    return _Mean(reduction.inputs[0], reduction.attrs["axes"], factor * count)


def _unscaled(x: Value) -> tuple[Value, float]:
    """Look through reshapes and constant factors, and return what they start from and the product of the factors."""
    if reshape := x.made_by("RESHAPE"):
        return _unscaled(reshape.inputs[0])
    scaling = x.made_by("DIV", "MUL")
    found = with_scalar(scaling)
    if not (scaling and found and found[1]):
        return x, 1.0
    source, factor = _unscaled(found[0])
    return source, factor * found[1] if scaling.kind == "MUL" else factor / found[1]
