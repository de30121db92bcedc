"""Lowers reductions, running sums and products, and classification losses."""

from collections.abc import Callable
from typing import NamedTuple

from encircle.errors import invalid_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.families.activations import softplus
from encircle.frontend.lowering.families.arithmetic import FLOAT32_MAX
from encircle.frontend.lowering.families.indexing import gather_elements
from encircle.frontend.lowering.helpers.arguments import IntList, ints, one_int
from encircle.frontend.lowering.helpers.sorting import running
from encircle.ir import BOOL, FLOAT32, INT64, Builder, Value, dims, is_float
from encircle.ir.builder import axes_of, axis_of
from encircle.ir.dtypes import highest, lowest


class Reducer(NamedTuple):
    """Reduces tensors over `axes`, which may be none, in each of ONNX's ways."""

    b: Builder
    axes: tuple[int, ...]
    keep_dims: bool

    def _reduce(self, kind: str, x: Value, of_nothing: float) -> Value:
        if 0 not in x.shape:
            return self.b.reduce(kind, x, self.axes, keep_dims=self.keep_dims)
        shape = [1 if axis in self.axes else size for axis, size in enumerate(x.shape)]
        result = self.b.full(shape, of_nothing, x.dtype)
        return result if self.keep_dims else self.b.squeeze(result, *self.axes)

    def sum(self, x: Value) -> Value:
        return self._reduce("SUM", x, 0)

    def product(self, x: Value) -> Value:
        return self._reduce("REDUCE_PROD", x, 1)

    def maximum(self, x: Value) -> Value:
        return self._reduce("REDUCE_ANY" if x.dtype == BOOL else "REDUCE_MAX", x, lowest(x.dtype))

    def minimum(self, x: Value) -> Value:
        return self._reduce("REDUCE_ALL" if x.dtype == BOOL else "REDUCE_MIN", x, highest(x.dtype))

    def mean(self, x: Value) -> Value:
        if is_float(x.dtype):
            return self._reduce("MEAN", x, 0)
        count = dims.product(x.shape[axis] for axis in self.axes)
        total = self.sum(self.b.cast(x, INT64))
        return self.b.cast(self.b.div(total, dims.maximum(count, 1)), x.dtype)

    def l1(self, x: Value) -> Value:
        return self.sum(self.b.emit("ABS", x))

    def sum_of_squares(self, x: Value) -> Value:
        return self.sum(self.b.emit("SQUARE", x) if is_float(x.dtype) else self.b.mul(x, x))

    def l2(self, x: Value) -> Value:
        return self.b.emit("SQRT", self.sum_of_squares(self.b.cast(x, FLOAT32)))

    def log_sum(self, x: Value) -> Value:
        return self.b.emit("LOG", self.b.cast(self.sum(x), FLOAT32))

    def log_sum_exp(self, x: Value) -> Value:
        """Subtract the largest element first, so that exp cannot overflow. It is kept finite, as inf - inf is NaN."""
        b, real = self.b, self.b.cast(x, FLOAT32)
        peak = b.clip(Reducer(b, self.axes, keep_dims=True).maximum(real), -FLOAT32_MAX, FLOAT32_MAX)
        rest = self.log_sum(b.emit("EXP", b.sub(real, b.tagged(peak, "finite_peak"))))
        return b.add(rest, b.reshape(peak, rest.shape))


REDUCTIONS: dict[str, Callable[[Reducer, Value], Value]] = {
    "ReduceL1": Reducer.l1,
    "ReduceL2": Reducer.l2,
    "ReduceLogSum": Reducer.log_sum,
    "ReduceLogSumExp": Reducer.log_sum_exp,
    "ReduceMax": Reducer.maximum,
    "ReduceMean": Reducer.mean,
    "ReduceMin": Reducer.minimum,
    "ReduceProd": Reducer.product,
    "ReduceSum": Reducer.sum,
    "ReduceSumSquare": Reducer.sum_of_squares,
}


@lowering(*REDUCTIONS, limits="constant axes")
def reduce(
    b: Builder, x: Value, axes: IntList = (), *, node: Node, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    given = () if isinstance(axes, Value) and axes.size == 0 else ints(axes, "the axes")
    reduced = axes_of(given if given or noop_with_empty_axes else range(x.rank), x.rank)
    return b.cast(REDUCTIONS[node.op_type](Reducer(b, reduced, bool(keepdims)), x), x.dtype)


@lowering("ArgMax", "ArgMin")
def arg_extreme(
    b: Builder, x: Value, *, node: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    kind, axis = "ARG_MAX" if node.op_type == "ArgMax" else "ARG_MIN", axis_of(axis, x.rank)
    if select_last_index:
        index = b.sub(x.shape[axis] - 1, b.emit(kind, b.reverse(x, axis), axis=axis))
    else:
        index = b.emit(kind, x, axis=axis)
    return b.cast(b.unsqueeze(index, axis) if keepdims else index, INT64)


@lowering("CumSum", limits="constant axis")
def cumulative_sum(b: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = axis_of(one_int(axis, "the axis"), x.rank)
    return x if x.size == 0 else b.emit("CUMSUM", x, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


@lowering("CumProd", limits="constant axis")
def cumulative_product(b: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = axis_of(one_int(axis, "the axis"), x.rank)
    factors = b.reverse(x, along) if reverse else x
    if exclusive:
        padded = b.pad(factors, [(int(index == along), 0) for index in range(x.rank)], 1)
        factors = b.slice(padded, along, 0, x.shape[along])
    products = running(b, Builder.mul, factors, along)
    return b.reverse(products, along) if reverse else products


@lowering("LogCumSumExp")
def log_cumulative_sum_exp(b: Builder, x: Value, *, axis: int = 0) -> Value:
    return running(b, _log_add_exp, x, axis_of(axis, x.rank))


def _log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    # Subtracting equal infinities would give NaN.
    gap = b.select(b.equal(x, y), 0, b.emit("NEG", b.emit("ABS", b.sub(x, y))))
    return b.add(b.maximum(x, y), softplus(b, gap))


@lowering("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    b: Builder,
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> Value:
    invalid_unless(reduction in ("none", "sum", "mean"), "'{}' is no reduction", reduction)
    counts = None if ignore_index is None else b.binary("NOT_EQUAL", labels, ignore_index)
    labels = b.select(counts, labels, 0) if counts else labels
    shares = b.gather(weights, labels, 0) if weights else b.full(labels.shape, 1, x.dtype)
    losses = b.mul(b.emit("NEG", b.squeeze(gather_elements(b, x, b.unsqueeze(labels, 1), axis=1), 1)), shares)
    if counts:
        losses, shares = b.select(counts, losses, 0), b.select(counts, shares, 0)
    if reduction == "none":
        return losses
    total, weight = (b.reduce("SUM", terms, range(labels.rank), keep_dims=False) for terms in (losses, shares))
    return total if reduction == "sum" else b.div(total, weight)


@lowering("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    b: Builder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> tuple[Value, Value]:
    logs = b.move_axis(b.emit("LOG_SOFTMAX", b.move_axis(scores, 1, -1)), -1, 1)
    return negative_log_likelihood(b, logs, labels, weights, reduction=reduction, ignore_index=ignore_index), logs
