"""Lowers the operators that make a tensor: constants, ranges, triangles, one-hot rows and random numbers."""

import math

import numpy as np
from onnx import TensorProto

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Item
from encircle.frontend.lowering.families.casts import convert
from encircle.frontend.lowering.helpers.arguments import never_negative, one_size, sizes
from encircle.frontend.lowering.helpers.sorting import positions
from encircle.frontend.lowering.tensors import declared_type
from encircle.ir import FLOAT32, INT32, INT64, Builder, Dim, Shape, Value, dims, is_float
from encircle.ir.builder import axis_of
from encircle.ir.dims import INT32_MAX

FARTHEST_DIAGONAL = 2**30
"""This lies beyond every matrix, and still does not overflow when a row's index is added."""


@lowering("Constant", limits="no strings")
def constant(
    b: Builder,
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Value:
    numbers = [(value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)]
    return value or sparse_value or [b.constant(given, dtype) for given, dtype in numbers if given is not None].pop()


@lowering("Identity")
def identity(b: Builder, x: Item = None) -> Item:
    return x


@lowering("ConstantOfShape", limits="the length of the shape must be known")
def constant_of_shape(b: Builder, shape: Value, *, value: Value | None = None) -> Value:
    return b.broadcast_to(b.reshape(value or b.constant(0, FLOAT32), ()), sizes(b, shape))


@lowering("Range")
def range_(b: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    start, limit, delta = (b.reshape(value, ()) for value in (start, limit, delta))
    invalid_unless(delta.scalar != 0, "delta is 0")
    length = _length(start, limit, delta)
    if length is None:
        return b.emit("RANGE", start, _reachable(b, start, limit, delta), delta, length=None)
    unsupported_unless(
        not dims.at_least(length, INT32_MAX + 1), f"{length} elements are more than TFLite's int32 sizes hold"
    )
    steps = b.cast(b.arange(length), start.dtype)
    scaled = steps if delta.scalar == 1 else b.mul(steps, delta)
    return scaled if start.scalar == 0 else b.add(scaled, start)


def _length(start: Value, limit: Value, delta: Value) -> Dim | None:
    """Return the number of elements of a Range, or None if it depends on the data."""
    first, last, step = map(_whole_number, (start, limit, delta))
    if first is not None and last is not None and step is not None:
        return dims.maximum(-((first - last) // step), 0)
    if start.is_constant and limit.is_constant and delta.is_constant:
        return max(math.ceil(float(limit.array - start.array) / float(delta.array)), 0)
    return None


def _whole_number(x: Value) -> Dim | None:
    """Return a scalar as a dimension, also where the model counts in floats, or None if it is not one."""
    if (cast := x.made_by("CAST")) and cast.inputs[0].constant:
        x = cast.inputs[0]
    if not x.constant:
        return None
    number = x.array.item()
    if is_float(x.dtype):
        return int(number) if number.is_integer() else None
    size: Dim = number
    return size


def _reachable(b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    """Return `limit`, clamped to `start`. TFLite fails on a limit behind the start, where ONNX gives no elements."""
    if delta.scalar is not None:
        return b.maximum(start, limit) if delta.scalar > 0 else b.minimum(start, limit)
    return b.select(b.less(delta, 0), b.minimum(start, limit), b.maximum(start, limit))


@lowering("Trilu")
def trilu(b: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.size == 0:
        return x
    diagonal = one_size(b, k, "k") if k else 0
    kept = _against_diagonal(b, "GREATER_EQUAL" if upper else "LESS_EQUAL", x.shape[-2:], diagonal)
    return b.select(kept, x, 0)


@lowering("EyeLike")
def eye_like(b: Builder, x: Value, *, k: int = 0, dtype: int | None = None) -> Value:
    return convert(b, _against_diagonal(b, "EQUAL", x.shape, k), declared_type(dtype) if dtype else x.dtype)


def _against_diagonal(b: Builder, comparison: str, shape: Shape, k: Dim) -> Value:
    """Compare each column's index with that of the column in which diagonal `k` crosses the row."""
    rows, columns = shape
    k = dims.minimum(dims.maximum(k, -FARTHEST_DIAGONAL), FARTHEST_DIAGONAL)
    return b.binary(comparison, b.arange(columns), b.add(positions(b, rows, 0, 2), k))


@lowering("OneHot")
def one_hot(b: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """Lower OneHot. An index outside the depth gives a row with no hot element."""
    count, rank = one_size(b, b.cast(depth, INT64), "the depth"), indices.rank + 1
    flat_indices = indices if indices.dtype == INT32 else b.cast(indices, INT64)
    if not never_negative(flat_indices):
        flat_indices = b.select(b.less(flat_indices, 0), b.add(flat_indices, count), flat_indices)
    hot = b.equal(
        b.unsqueeze(flat_indices, axis), b.cast(positions(b, count, axis_of(axis, rank), rank), flat_indices.dtype)
    )
    return b.select(hot, b.slice(values, 0, 1, 2), b.slice(values, 0, 0, 1))


def _seeds(seed: float | None) -> dict[str, int]:
    """Return TFLite's two seeds, which make a run repeatable but do not give another runtime's numbers.

    If both are zero, TFLite picks a seed of its own.
    """
    return {"seed": 0, "seed2": 0} if seed is None else {"seed": int(np.float32(seed).view(np.uint32)), "seed2": 1}


@lowering("RandomUniform", "RandomUniformLike")
def uniform(
    b: Builder,
    like: Value | None = None,
    *,
    shape: Shape = (),
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    dtype: int = TensorProto.FLOAT,
) -> Value:
    draws = b.emit("RANDOM_UNIFORM", shape=like.shape if like else shape, **_seeds(seed))
    return convert(b, b.add(b.mul(draws, high - low), low), declared_type(dtype))


@lowering("RandomNormal", "RandomNormalLike")
def normal(
    b: Builder,
    like: Value | None = None,
    *,
    shape: Shape = (),
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    dtype: int = TensorProto.FLOAT,
) -> Value:
    draws = b.emit("RANDOM_STANDARD_NORMAL", shape=like.shape if like else shape, **_seeds(seed))
    return convert(b, b.add(b.mul(draws, scale), mean), declared_type(dtype))


@lowering("Bernoulli")
def bernoulli(b: Builder, chance: Value, *, seed: float | None = None, dtype: int = TensorProto.FLOAT) -> Value:
    draws = b.emit("RANDOM_UNIFORM", shape=chance.shape, **_seeds(seed))
    return convert(b, b.less(draws, chance), declared_type(dtype))


@lowering("Multinomial")
def multinomial(
    b: Builder, logits: Value, *, sample_size: int = 1, seed: float | None = None, dtype: int = TensorProto.INT32
) -> Value:
    return b.cast(b.emit("MULTINOMIAL", logits, count=sample_size, **_seeds(seed)), declared_type(dtype))
