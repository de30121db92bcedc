"""Running sums and products along an axis."""

from encircle.ir.builder import Builder, axis_of
from encircle.ir.graph import Value
from encircle.lowering.arguments import one_int
from encircle.lowering.families.activations import softplus
from encircle.lowering.ordering import running
from encircle.lowering.registry import lowering


@lowering("CumSum", limits="constant axis")
def cumulative_sum(b: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = axis_of(one_int(axis, "the axis"), x.rank)
    return x if x.size == 0 else b.emit("CUMSUM", x, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


@lowering("CumProd", limits="constant axis")
def cumulative_product(b: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = axis_of(one_int(axis, "the axis"), x.rank)
    factors = b.reverse(x, along) if reverse else x
    if exclusive:
        padded = b.pad(factors, [(int(place == along), 0) for place in range(x.rank)], 1)
        factors = b.slice(padded, along, 0, x.shape[along])
    products = running(b, Builder.mul, factors, along)
    return b.reverse(products, along) if reverse else products


@lowering("LogCumSumExp")
def log_cumulative_sum_exp(b: Builder, x: Value, *, axis: int = 0) -> Value:
    return running(b, _log_add_exp, x, axis_of(axis, x.rank))


def _log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    gap = b.select(
        b.equal(x, y), 0, b.emit("NEG", b.emit("ABS", b.sub(x, y)))
    )  # subtracting equal infinities gives NaN
    return b.add(b.maximum(x, y), softplus(b, gap))
