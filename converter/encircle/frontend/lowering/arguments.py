"""Reads a node's arguments, which ONNX gives as attributes at one opset and as inputs at another."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np

from encircle.errors import invalid_unless, needs_fixed_sizes, unsupported_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim, Shape, differ, is_static
from encircle.ir.dtypes import BOOL, INT32, Array, is_integer
from encircle.ir.graph import Value


IntList: TypeAlias = Value | Sequence[int]


def known(value: Value, what: str) -> Array:
    """Return the contents of an input that must be constant. `what` names it in the refusal."""
    if value.constant and value.constant.symbolic:
        raise needs_fixed_sizes(f"{what} must be constant")
    unsupported_unless(value.is_constant, f"{what} must be constant")
    return value.array


def ints(setting: IntList, what: str) -> tuple[int, ...]:
    return tuple(known(setting, what).ravel().tolist() if isinstance(setting, Value) else setting)


def one_int(value: Value, what: str) -> int:
    return int(known(single(value, what), what).item())


def one_size(b: Builder, value: Value, what: str) -> Dim:
    """Return a single integer as a dimension, which may be dynamic."""
    return b.as_dims(single(value, what))[0]


def single(value: Value, what: str) -> Value:
    """Return `value` after checking that it has one element. Exporters give such a number in any rank."""
    invalid_unless(not differ(value.size, 1), "{} is {}, but must be one number", what, value)
    return value


def sizes(b: Builder, setting: IntList) -> Shape:
    """Return a list of integers as dimensions, which may be dynamic."""
    return b.as_dims(setting) if isinstance(setting, Value) else tuple(setting)


def fixed(shape: Sequence[Dim], what: str) -> tuple[int, ...]:
    """Return `shape` as integers, or refuse it if a dimension is dynamic."""
    if not is_static(shape):
        raise needs_fixed_sizes(f"{what} must be known")
    return cast(tuple[int, ...], tuple(shape))


def shaped(b: Builder, x: Value, what: str, *shape: Dim | None) -> Value:
    """Check `x` against `shape`, in which None is any size, and return it with the dynamic dimensions of `shape`."""
    wanted = [found if size is None else size for size, found in zip(shape, x.shape, strict=False)]
    fits = x.rank == len(shape) and not any(map(differ, x.shape, wanted))
    invalid_unless(fits, "{} is {}, but must have shape {}", what, x, str(list(shape)).replace("None", "?"))
    return b.reshape(
        x, [found if isinstance(found, int) else size for found, size in zip(x.shape, wanted, strict=True)]
    )


_POSITIONS = ("ARG_MAX", "ARG_MIN", "WHERE", "NON_MAX_SUPPRESSION_V4")
_MOVERS = ("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "GATHER", "BROADCAST_TO", "TILE", "SPLIT", "SPLIT_V", "REVERSE_V2")
_SEARCH_DEPTH = 6


def wrap_indices(b: Builder, indices: Value, size: Dim) -> Value:
    """Return `indices` into an axis of `size` without negative ones, which TFLite does not take.

    Constant indices are checked against the axis, and come back as int32.
    """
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
    """Return whether the graph proves that no element of `x` is negative."""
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
