"""ONNX's indices, which may count from the end, as TFLite's, which may not."""

import numpy as np

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import BOOL, INT32, is_integer
from encircle.ir.graph import Value

_POSITIONS = ("ARG_MAX", "ARG_MIN", "WHERE", "NON_MAX_SUPPRESSION_V4")
_MOVERS = ("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "GATHER", "BROADCAST_TO", "TILE", "SPLIT", "SPLIT_V", "REVERSE_V2")
_SEARCH_DEPTH = 6


def wrap_indices(b: Builder, indices: Value, size: Dim) -> Value:
    """`indices` into an axis of `size`, none negative. Constant ones come back as int32, and are checked."""
    invalid_unless(is_integer(indices.dtype), "indices are {}, not integers", indices.dtype)
    if indices.is_constant and indices.size != 0:
        least, most = int(indices.array.min()), int(indices.array.max())
        for index, needed in ((least, -least), (most, most + 1)):
            invalid_unless(dims.bounds(size)[1] >= needed, "index {} is outside an axis of size {}", index, size)
    if indices.constant and indices.constant.small and not never_negative(indices):
        places = [dims.if_negative(index, index + size, index) for index in b.as_dims(indices)]
        return b.constant(np.array(places, object).reshape(indices.constant.shape), INT32)
    if not never_negative(indices):
        indices = b.binary("FLOOR_MOD", b.cast(indices, INT32), dims.maximum(size, 1))
    return b.cast(indices, INT32) if indices.constant else indices


def never_negative(x: Value, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether the last few operators that lead to the integers `x` prove it."""
    if x.dtype == BOOL or x.dtype.kind == "u":
        return True
    if x.constant:
        return bool((x.array >= 0).all()) if x.is_constant else all(dims.at_least(dim, 0) for dim in x.array.flat)
    op = x.producer
    if op is None or depth == 0 or not is_integer(x.dtype):
        return False
    if op.kind in _POSITIONS or (op.kind == "TOPK_V2" and x is op.outputs[1]):
        return True
    if op.kind in _MOVERS or (op.kind == "CAST" and x.dtype.itemsize >= 4):
        return never_negative(op.inputs[0], depth - 1)
    if op.kind in ("ADD", "MUL", "DIV", "FLOOR_DIV", "MINIMUM", "RANGE", "CUMSUM", "SUM"):
        return all(never_negative(value, depth - 1) for value in op.inputs)
    if op.kind == "MAXIMUM":
        return any(never_negative(value, depth - 1) for value in op.inputs)
    return op.kind == "FLOOR_MOD" and never_negative(op.inputs[1], depth - 1)
