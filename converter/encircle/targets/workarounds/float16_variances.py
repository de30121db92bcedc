"""JAX takes a variance as the mean of the squares less the square of the mean. In float16 both overflow, or cancel.

It becomes the mean of the squared deviations, which is the same number and has neither fault.
"""

import math
from typing import NamedTuple

from encircle.analysis.norms import base_of
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.targets.target import Target
from encircle.targets.workarounds._sums import ROUNDING, count_of


class _Mean(NamedTuple):
    """`factor` times the mean of `x` along `axes`."""

    x: Value
    axes: tuple[int, ...]
    factor: float


def apply(graph: Graph, target: Target) -> None:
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
