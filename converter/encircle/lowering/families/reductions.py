"""Reductions over axes, and the places of extremes."""

from collections.abc import Callable
from dataclasses import dataclass

from encircle.ir import dims
from encircle.ir.builder import Builder, axes_of, axis_of
from encircle.ir.dtypes import BOOL, FLOAT32, INT64, highest, is_float, lowest
from encircle.ir.graph import Value
from encircle.lowering.arguments import IntList, ints
from encircle.lowering.families.selection import FLOAT32_MAX
from encircle.lowering.registry import lowering
from encircle.lowering.scope import Node


@dataclass(frozen=True)
class Reducer:
    """The ways to reduce a tensor over some axes, or over none."""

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
        """The largest element is taken out, so that exp cannot overflow. It is kept finite, as inf - inf is NaN."""
        b, real = self.b, self.b.cast(x, FLOAT32)
        peak = b.clip(Reducer(b, self.axes, keep_dims=True).maximum(real), -FLOAT32_MAX, FLOAT32_MAX)
        rest = self.log_sum(b.emit("EXP", b.sub(real, peak)))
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
def place_of_extreme(
    b: Builder, x: Value, *, node: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    kind, axis = "ARG_MAX" if node.op_type == "ArgMax" else "ARG_MIN", axis_of(axis, x.rank)
    if select_last_index:
        place = b.sub(x.shape[axis] - 1, b.emit(kind, b.reverse(x, axis), axis=axis))
    else:
        place = b.emit(kind, x, axis=axis)
    return b.cast(b.unsqueeze(place, axis) if keepdims else place, INT64)
