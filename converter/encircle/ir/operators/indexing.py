"""Declares the operators whose indices, or whose result's length, come from the data. Indices are never negative."""

from functools import partial

import numpy as np

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import BOOL, FLOAT32, INT32, INT64, Array, is_integer
from encircle.ir.graph import Value
from encircle.ir.operators.table import Axes, Effect, Result, Role, Scales, UndecidedError, operator, replaced
from encircle.ir.operators.versions import (
    INT8_THEN_INT16,
    has_many_scales,
    input_of,
)

_INDEXED = (Role.DATA, Role.INDICES)


def _static_indices(indices: Array) -> Array:
    if indices.dtype == object and not dims.is_static(indices.flat):
        raise UndecidedError
    return indices.astype(INT64, copy=False)


def _scatter(indices: Array, updates: Array, shape: tuple[int, ...]) -> Array:
    result = np.zeros(shape, updates.dtype)
    np.add.at(result, tuple(np.moveaxis(indices, -1, 0)), updates)
    return result


@operator(
    "GATHER",
    Axes.GATHERED,
    Effect.MOVES,
    moves=lambda x, indices, axis: np.take(x, _static_indices(indices), axis),
    inputs=_INDEXED,
    copies=True,
    scales=Scales.SHARED,
    options="Gather",
    versions={2: "int8", 3: "bool", 4: "int16", 6: input_of(1, "int16"), 7: "int4 float16"},
)
def gather(x: Value, indices: Value, *, axis: int) -> Result:
    """Rows of a table in blocks come out as floats."""
    invalid_unless(is_integer(indices.dtype), "indices are {}, not integers", indices.dtype)
    return FLOAT32 if x.quantization and x.quantization.blocks else x.dtype, replaced(x.shape, axis, *indices.shape)


@operator(
    "EMBEDDING_LOOKUP",
    Axes.FIXED,
    Effect.OPAQUE,
    inputs=(Role.INDICES,),
    versions={4: lambda op: has_many_scales(op.inputs[1])},
)
def embedding_lookup(indices: Value, table: Value) -> Result:
    """The result holds the rows of a quantized table as floats. The indices are a vector."""
    return FLOAT32, (*indices.shape, *table.shape[1:])


@operator(
    "SCATTER_ND",
    Axes.FIXED,
    Effect.MODULAR,
    evaluate=_scatter,
    inputs=(Role.INDICES,),
    operands=(0, 1, "shape"),
    options="ScatterNd",
)
def scatter_nd(indices: Value, updates: Value, *, shape: Shape) -> Result:
    """The updates are added into zeros."""
    return updates.dtype, shape


_by_segment = partial(operator, inputs=_INDEXED, operands=(0, 1, "count"))


@_by_segment("UNSORTED_SEGMENT_SUM", Axes.FIXED, Effect.MODULAR)
@_by_segment("UNSORTED_SEGMENT_MAX", Axes.FIXED, Effect.COMPUTES)
def segments(x: Value, ids: Value, *, count: Dim) -> Result:
    return x.dtype, (count, *x.shape[ids.rank :])


@operator(
    "DYNAMIC_UPDATE_SLICE",
    Axes.FIXED,
    Effect.MOVES,
    inputs=(Role.DATA, Role.DATA, Role.INDICES),
    versions={2: input_of(2, "int64"), 3: "float16", 4: "int16"},
)
def dynamic_update_slice(x: Value, update: Value, begin: Value) -> Result:
    return x.dtype, x.shape


@operator("REVERSE_SEQUENCE", Axes.FIXED, Effect.MOVES, inputs=_INDEXED, options="ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Result:
    return x.dtype, x.shape


def _range(start: Array, limit: Array, delta: Array, length: int) -> Array:
    steps: Array = np.arange(length, dtype=start.dtype) * delta
    return start + steps


@operator("RANGE", Axes.FIXED, Effect.COMPUTES, evaluate=_range, versions={2: "int64"})
def range_(start: Value, limit: Value, delta: Value, *, length: Dim) -> Result:
    """`length` is the number of elements that the three scalars give."""
    return start.dtype, (length,)


@operator(
    "WHERE",
    Axes.FIXED,
    Effect.COMPUTES,
    results=(Role.INDICES,),
    versions={2: lambda op: op.inputs[0].dtype != BOOL},
)
def where(condition: Value) -> Result:
    return INT64, (None, condition.rank)


@operator(
    "TOPK_V2", Axes.LAST, Effect.ORDERS, results=_INDEXED, operands=(0, "k"), options="TopKV2", versions=INT8_THEN_INT16
)
def top_k(x: Value, *, k: Dim) -> list[Result]:
    invalid_unless(not dims.at_least(k, x.shape[-1] + 1), "k is {}, and the axis has {} elements", k, x.shape[-1])
    return [(dtype, (*x.shape[:-1], k)) for dtype in (x.dtype, INT32)]


@operator(
    "NON_MAX_SUPPRESSION_V4",
    Axes.FIXED,
    Effect.COMPUTES,
    results=(Role.OTHER, Role.OTHER),
    operands=(0, 1, "limit", 2, 3),
)
def non_max_suppression(boxes: Value, scores: Value, iou: Value, least_score: Value, *, limit: Dim) -> list[Result]:
    """The results are the indices of the chosen boxes, padded to `limit`, and their number."""
    invalid_unless(boxes.dtype == scores.dtype == FLOAT32, "boxes and scores must be float")
    return [(INT32, (limit,)), (INT32, ())]
