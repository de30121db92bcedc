"""Decomposes reductions, running sums and normalizations."""

import functools

from encircle.ir import BOOL, FLOAT32, Builder, Value, dims, is_float
from encircle.ir.operators.reductions import REDUCTIONS
from encircle.ir.operators.table import replaced
from encircle.targets.decompositions.indexing import positions_along
from encircle.targets.decompositions.registry import BOOLS, FLOATS, INTEGERS, SIGNED, decomposes

Axes = tuple[int, ...]
_PAIRWISE = {
    "SUM": "ADD",
    "REDUCE_PROD": "MUL",
    "REDUCE_MAX": "MAXIMUM",
    "REDUCE_MIN": "MINIMUM",
    "REDUCE_ANY": "LOGICAL_OR",
    "REDUCE_ALL": "LOGICAL_AND",
}


def keeping_axes(kind: str, b: Builder, x: Value, *, axes: Axes, keep_dims: bool) -> Value | None:
    return None if keep_dims else b.reduce(kind, x, axes)


for _kind in REDUCTIONS:
    decomposes(_kind)(functools.partial(keeping_axes, _kind))


@decomposes("MEAN", of=FLOATS + SIGNED)
def mean(b: Builder, x: Value, *, axes: Axes, keep_dims: bool) -> Value:
    return b.div(b.reduce("SUM", x, axes), dims.product(x.shape[axis] for axis in axes))


def _reversed_order(b: Builder, x: Value) -> Value:
    """Make the least element the greatest. Integers become -1 - x, which unlike -x never overflows."""
    return b.emit("NEG", x) if is_float(x.dtype) else b.sub(-1, x)


@decomposes("REDUCE_MIN", of=FLOATS + SIGNED)
def least(b: Builder, x: Value, *, axes: Axes, keep_dims: bool) -> Value:
    return _reversed_order(b, b.reduce("REDUCE_MAX", _reversed_order(b, x), axes))


@decomposes("REDUCE_ALL", of=BOOLS)
def all_(b: Builder, x: Value, *, axes: Axes, keep_dims: bool) -> Value:
    return b.emit("LOGICAL_NOT", b.reduce("REDUCE_ANY", b.emit("LOGICAL_NOT", x), axes))


@decomposes("REDUCE_ANY", of=BOOLS)
def any_by_maximum(b: Builder, x: Value, *, axes: Axes, keep_dims: bool) -> Value:
    """Test the maximum, which unlike a sum stays right when it is quantized."""
    return b.less(0.5, b.reduce("REDUCE_MAX", b.cast(x, FLOAT32), axes))


@decomposes("REDUCE_ANY", of=BOOLS)
def any_(b: Builder, x: Value, *, axes: Axes, keep_dims: bool) -> Value:
    return b.cast(b.reduce("SUM", b.cast(x, FLOAT32), axes), BOOL)


def by_halving(kind: str, b: Builder, x: Value, *, axes: Axes, keep_dims: bool) -> Value | None:
    for axis in axes:
        size = x.shape[axis]
        if not isinstance(size, int) or size == 0:
            return None
        while size > 1:
            half = size // 2
            pairs = b.binary(kind, b.slice(x, axis, 0, half), b.slice(x, axis, half, 2 * half))
            x, size = b.concat([pairs, b.slice(x, axis, 2 * half, size)], axis), size - half
    return x


for _kind, _pairwise in _PAIRWISE.items():
    decomposes(_kind)(functools.partial(by_halving, _pairwise))


@decomposes("ARG_MIN", of=FLOATS)
def first_least(b: Builder, x: Value, *, axis: int) -> Value:
    return b.emit("ARG_MAX", b.emit("NEG", x), axis=axis)


def first_extreme(reduction: str, b: Builder, x: Value, *, axis: int) -> Value:
    return b.emit("ARG_MAX", b.cast(b.equal(x, b.reduce(reduction, x, [axis])), FLOAT32), axis=axis)


decomposes("ARG_MAX", of=INTEGERS)(functools.partial(first_extreme, "REDUCE_MAX"))
decomposes("ARG_MIN")(functools.partial(first_extreme, "REDUCE_MIN"))


def least_index_of_extreme(reduction: str, b: Builder, x: Value, *, axis: int) -> Value:
    is_extreme = b.equal(x, b.reduce(reduction, x, [axis]))
    return b.reduce("REDUCE_MIN", b.select(is_extreme, positions_along(b, x.shape, axis), x.shape[axis] - 1), [axis])


decomposes("ARG_MAX")(functools.partial(least_index_of_extreme, "REDUCE_MAX"))
decomposes("ARG_MIN")(functools.partial(least_index_of_extreme, "REDUCE_MIN"))


@decomposes("CUMSUM")
def cumulative_sum(b: Builder, x: Value, *, axis: int, exclusive: bool, reverse: bool) -> Value | None:
    """Add shifted copies of the running sum, and double the shift each time."""
    size = x.shape[axis]
    if not isinstance(size, int):
        return None

    def shifted(rows: Value, distance: int) -> Value:
        kept = b.slice(rows, axis, distance, size) if reverse else b.slice(rows, axis, 0, size - distance)
        amounts = (0, distance) if reverse else (distance, 0)
        return b.pad(kept, [amounts if position == axis else (0, 0) for position in range(x.rank)])

    if exclusive:
        x = shifted(x, 1) if size > 1 else b.full(x.shape, 0, x.dtype)
    for step in range((size - 1).bit_length()):
        x = b.add(x, shifted(x, 1 << step))
    return x


@decomposes("CUMSUM")
def cumulative_sum_of_dynamic_length(b: Builder, x: Value, *, axis: int, exclusive: bool, reverse: bool) -> Value:
    """Compute each result as the sum of a masked copy of the axis."""
    square = replaced(x.shape, axis, x.shape[axis], x.shape[axis])
    result, term = positions_along(b, square, axis), positions_along(b, square, axis + 1)
    counts = b.binary("LESS" if exclusive else "LESS_EQUAL", *((result, term) if reverse else (term, result)))
    return b.reduce("SUM", b.select(counts, b.unsqueeze(x, axis), 0), [axis + 1], keep_dims=False)


def _below_maximum(b: Builder, x: Value) -> Value:
    return b.sub(x, b.reduce("REDUCE_MAX", x, [-1]))


@decomposes("SOFTMAX")
def softmax(b: Builder, x: Value, *, beta: float = 1) -> Value:
    powers = b.emit("EXP", _below_maximum(b, b.mul(x, beta)))
    return b.div(powers, b.reduce("SUM", powers, [-1]))


@decomposes("LOG_SOFTMAX")
def log_softmax(b: Builder, x: Value) -> Value:
    lowered = _below_maximum(b, x)
    return b.sub(lowered, b.emit("LOG", b.reduce("SUM", b.emit("EXP", lowered), [-1])))


@decomposes("LOCAL_RESPONSE_NORMALIZATION")
def local_response(b: Builder, x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    """Sum shifted slices of the squares. `alpha` goes into the squares, which would overflow float16 without it."""
    scaled = b.mul(x, abs(alpha) ** 0.5)
    squares = b.pad(b.mul(scaled, scaled), [(0, 0)] * (x.rank - 1) + [(radius, radius)])
    window = [b.slice(squares, -1, start, start + x.shape[-1]) for start in range(2 * radius + 1)]
    total = functools.reduce(b.add, window)
    return b.div(x, b.binary("POW", b.add(total, bias) if alpha >= 0 else b.sub(bias, total), beta))


def _inverse_root_mean_square(b: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    return b.emit("RSQRT", b.add(b.reduce("MEAN", b.mul(x, x), axes), epsilon))


@decomposes("RMS_NORM")
def rms_norm(b: Builder, x: Value, gamma: Value, *, epsilon: float) -> Value:
    normalized = b.mul(x, _inverse_root_mean_square(b, x, [-1], epsilon))
    return normalized if gamma.scalar == 1 else b.mul(normalized, gamma)


@decomposes("INSTANCE_NORM")
def instance_norm(b: Builder, x: Value, gamma: Value, beta: Value, *, epsilon: float) -> Value:
    axes = [1, 2] if x.rank == 4 else [2]
    if x.rank == 3:
        gamma, beta = b.unsqueeze(gamma, 1), b.unsqueeze(beta, 1)
    deviations = b.sub(x, b.reduce("MEAN", x, axes))
    return b.add(b.mul(deviations, b.mul(_inverse_root_mean_square(b, deviations, axes, epsilon), gamma)), beta)
