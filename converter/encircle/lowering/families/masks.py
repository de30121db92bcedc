"""Tensors whose elements depend on their own coordinates."""

from encircle.ir import dims
from encircle.ir.builder import Builder, axis_of
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import INT32, INT64
from encircle.ir.graph import Value
from encircle.lowering.arguments import one_size
from encircle.lowering.families.casts import convert
from encircle.lowering.indices import never_negative
from encircle.lowering.ordering import positions
from encircle.lowering.registry import lowering
from encircle.lowering.tensors import declared_type

FARTHEST_DIAGONAL = 2**30
"""Beyond every matrix, and still clear of overflow when a row's number is added."""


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
    """Compares each column's number with that of the column in which diagonal `k` crosses the row."""
    rows, columns = shape
    k = dims.minimum(dims.maximum(k, -FARTHEST_DIAGONAL), FARTHEST_DIAGONAL)
    return b.binary(comparison, b.arange(columns), b.add(positions(b, rows, 0, 2), k))


@lowering("OneHot")
def one_hot(b: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """An index outside the depth matches no place."""
    count, rank = one_size(b, b.cast(depth, INT64), "the depth"), indices.rank + 1
    places = indices if indices.dtype == INT32 else b.cast(indices, INT64)
    if not never_negative(places):
        places = b.select(b.less(places, 0), b.add(places, count), places)
    hot = b.equal(b.unsqueeze(places, axis), b.cast(positions(b, count, axis_of(axis, rank), rank), places.dtype))
    return b.select(hot, b.slice(values, 0, 1, 2), b.slice(values, 0, 0, 1))
