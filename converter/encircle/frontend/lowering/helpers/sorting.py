"""Builds the sorts, index ranges and running totals that several families need."""

from collections.abc import Callable

import numpy as np

from encircle.ir import BOOL, INT32, INT64, Builder, Dim, Value, control_flow, is_float
from encircle.ir.dtypes import highest

Combine = Callable[[Builder, Value, Value], Value]


def mirrored(b: Builder, x: Value) -> Value:
    """Map `x` so that its order is reversed; doing so twice gives `x`. Integers flip their bits, so none overflows."""
    if is_float(x.dtype):
        return b.emit("NEG", x)
    return b.sub(highest(x.dtype) if x.dtype.kind == "u" else -1, x)


def ascending_order(b: Builder, x: Value) -> Value:
    """Return the indices that sort a vector. Equal elements keep their order."""
    keys = b.cast(x, INT32) if x.dtype == BOOL else x
    return b.emit_all("TOPK_V2", mirrored(b, keys), k=x.shape[0])[1]


def true_indices(b: Builder, x: Value) -> Value:
    """Return one row of int64 coordinates for each true element."""
    return b.constant(np.argwhere(x.array), INT64) if x.is_constant else b.emit("WHERE", x)


def positions(b: Builder, length: Dim, axis: int, rank: int) -> Value:
    """Return 0, 1, ... along one of `rank` axes, shaped to broadcast."""
    return b.reshape(b.arange(length), [length if index == axis else 1 for index in range(rank)])


def running(b: Builder, combine: Combine, x: Value, axis: int, runs: Value | None = None) -> Value:
    """Combine each element with all before it, or only with those that have its number in the sorted vector `runs`.

    Every round doubles the reach of each element, so there are log2(length) rounds: in a loop if the length is dynamic.
    """
    length = x.shape[axis]

    def extend(b: Builder, totals: Value, reach: Value) -> list[Value]:
        behind = b.sub(b.arange(length), reach)
        joins, source = b.less(-1, behind), b.maximum(behind, 0)
        if runs:
            joins = b.binary("LOGICAL_AND", joins, b.equal(b.gather(runs, source, 0), runs))
        joins = b.reshape(joins, (length,) + (1,) * (x.rank - axis - 1))
        return [b.select(joins, combine(b, b.gather(totals, source, axis), totals), totals), b.add(reach, reach)]

    state = [x, b.constant(1, INT32)]
    if not isinstance(length, int):
        return b.reshape(control_flow.loop(b, state, lambda b, _, reach: b.less(reach, length), extend)[0], x.shape)
    for _ in range(max(length - 1, 0).bit_length()):
        state = extend(b, *state)
    return state[0]
