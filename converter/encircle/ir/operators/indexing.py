"""Operators whose places, or whose result's length, come from the data. Indices are never negative."""

import numpy as np

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import FLOAT32, INT32, INT64, Array, is_integer
from encircle.ir.graph import Value
from encircle.ir.operators.table import Result, UndecidedError, operator, replaced


def _places(indices: Array) -> Array:
    if indices.dtype == object and not dims.is_static(indices.flat):
        raise UndecidedError
    return indices.astype(INT64, copy=False)


def _scatter(indices: Array, updates: Array, shape: tuple[int, ...]) -> Array:
    result = np.zeros(shape, updates.dtype)
    np.add.at(result, tuple(np.moveaxis(indices, -1, 0)), updates)
    return result


@operator("GATHER", moves=lambda x, indices, axis: np.take(x, _places(indices), axis))
def gather(x: Value, indices: Value, *, axis: int) -> Result:
    invalid_unless(is_integer(indices.dtype), "indices are {}, not integers", indices.dtype)
    return x.dtype, replaced(x.shape, axis, *indices.shape)


@operator("GATHER_ND", moves=lambda x, indices: x[tuple(np.moveaxis(_places(indices), -1, 0))])
def gather_nd(x: Value, indices: Value) -> Result:
    depth = indices.shape[-1]
    assert isinstance(depth, int)
    invalid_unless(depth <= x.rank, "{} indices for {} axes", depth, x.rank)
    return x.dtype, indices.shape[:-1] + x.shape[depth:]


@operator("SCATTER_ND", evaluate=_scatter, operands=(0, 1, "shape"))
def scatter_nd(indices: Value, updates: Value, *, shape: Shape) -> Result:
    """Adds the updates into zeros."""
    return updates.dtype, shape


@operator(*(f"UNSORTED_SEGMENT_{how}" for how in ("SUM", "PROD", "MAX", "MIN")), operands=(0, 1, "count"))
def segments(x: Value, ids: Value, *, count: Dim) -> Result:
    return x.dtype, (count, *x.shape[ids.rank :])


@operator("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Value, update: Value, begin: Value) -> Result:
    return x.dtype, x.shape


@operator("REVERSE_SEQUENCE")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Result:
    return x.dtype, x.shape


@operator("ONE_HOT", operands=(0, "depth", 1, 2))
def one_hot(indices: Value, on: Value, off: Value, *, depth: Dim, axis: int) -> Result:
    return on.dtype, (*indices.shape[:axis], depth, *indices.shape[axis:])


@operator("RANGE", evaluate=lambda start, limit, delta, length: start + np.arange(length, dtype=start.dtype) * delta)
def range_(start: Value, limit: Value, delta: Value, *, length: Dim) -> Result:
    """`length` is what the three scalars imply."""
    return start.dtype, (length,)


@operator("WHERE")
def where(condition: Value) -> Result:
    return INT64, (None, condition.rank)


@operator("UNIQUE")
def unique(x: Value) -> list[Result]:
    return [(x.dtype, (None,)), (INT32, x.shape)]


@operator("TOPK_V2", operands=(0, "k"))
def top_k(x: Value, *, k: Dim) -> list[Result]:
    return [(dtype, (*x.shape[:-1], k)) for dtype in (x.dtype, INT32)]


@operator("NON_MAX_SUPPRESSION_V4", operands=(0, 1, "limit", 2, 3))
def non_max_suppression(boxes: Value, scores: Value, iou: Value, least_score: Value, *, limit: Dim) -> list[Result]:
    """The picks, padded to `limit`, and their count."""
    invalid_unless(boxes.dtype == scores.dtype == FLOAT32, "boxes and scores must be float")
    return [(INT32, (limit,)), (INT32, ())]
