"""Reads a node's arguments, which ONNX gives as attributes at one opset and as inputs at another."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np

from encircle.analysis.intervals import interval_of
from encircle.errors import invalid_unless, needs_fixed_sizes, unsupported_unless
from encircle.ir import INT32, Array, Builder, Dim, Shape, Value, dims, is_integer
from encircle.ir.dims import differ, is_static

IntList: TypeAlias = Value | Sequence[int]


def known(value: Value, what: str) -> Array:
    """Return the contents of an input that must be constant. `what` names it in the refusal."""
    if value.constant and value.constant.symbolic:
        raise needs_fixed_sizes(f"{what} must be constant")
    unsupported_unless(value.is_constant, f"{what} must be constant")
    return value.array


def ints(argument: IntList, what: str) -> tuple[int, ...]:
    return tuple(known(argument, what).ravel().tolist() if isinstance(argument, Value) else argument)


def one_int(value: Value, what: str) -> int:
    return int(known(single(value, what), what).item())


def one_size(b: Builder, value: Value, what: str) -> Dim:
    """Return a single integer as a dimension, which may be dynamic."""
    return b.as_dims(single(value, what))[0]


def single(value: Value, what: str) -> Value:
    """Return `value` after checking that it has one element. Exporters give such a number in any rank."""
    invalid_unless(not differ(value.size, 1), "{} is {}, but must be one number", what, value)
    return value


def sizes(b: Builder, argument: IntList) -> Shape:
    """Return a list of integers as dimensions, which may be dynamic."""
    return b.as_dims(argument) if isinstance(argument, Value) else tuple(argument)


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
        wrapped = [dims.if_negative(index, index + size, index) for index in b.as_dims(indices)]
        return b.constant(np.array(wrapped, object).reshape(indices.constant.shape), INT32)
    if not never_negative(indices):
        indices = b.binary("FLOOR_MOD", b.cast(indices, INT32), dims.maximum(size, 1))
        b.tagged(indices, "wraps_indices")
    return b.cast(indices, INT32) if indices.constant else indices


def never_negative(x: Value) -> bool:
    """Return whether the graph proves that no element of `x` is negative."""
    return interval_of(x).low >= 0
