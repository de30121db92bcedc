"""The common operators as methods. They take negative axes and plain numbers, and emit nothing for a no-op."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import dims
from encircle.ir.constants import SMALL_BYTES
from encircle.ir.dims import INT32_MAX, Dim, Expr, Shape
from encircle.ir.dtypes import INT32, INT64, Array, DType, is_integer
from encircle.ir.emitter import Emitter
from encircle.ir.graph import Value
from encircle.ir.operators.table import broadcast_shapes, replaced

Operand: TypeAlias = Value | float | Expr | Array
"""What is not a value takes the type of the value beside it."""


def axis_of(axis: int, rank: int) -> int:
    invalid_unless(-rank <= axis < rank, "axis {} is outside a tensor of {} axes", axis, rank)
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({axis_of(axis, rank) for axis in axes}))


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


class Builder(Emitter):
    # Sizes

    def sizes(self, shape: Sequence[Dim], dtype: DType = INT32) -> Value:
        return self.constant(np.array(shape, object), dtype)

    def as_dims(self, x: Value) -> Shape:
        """The elements of a short integer tensor. Those known only at run time become symbols, saturated to int32."""
        if x.constant:
            return tuple(x.array.ravel().tolist())
        if joined := x.made_by("CONCATENATION") if x.rank == 1 else x.made_by("RESHAPE"):
            return tuple(dim for part in joined.inputs for dim in self.as_dims(part))
        invalid_unless(is_integer(x.dtype), "sizes must be integers, not {}", x)
        unsupported_unless(isinstance(x.size, int), f"the length of a list of sizes must be known, but it is {x}")
        assert isinstance(x.size, int)
        unsupported_unless(x.size <= SMALL_BYTES, f"{x} is too long for a list of sizes")
        if (widened := x.made_by("CAST")) and x.dtype == INT64 and widened.inputs[0].dtype == INT32:
            return self.as_dims(widened.inputs[0])
        names = tuple(dims.symbol(signed=True) for _ in range(x.size))
        saturated = self.clip(x, -INT32_MAX, INT32_MAX) if x.dtype == INT64 else x
        self.emit_all("NAME_VALUES", self.cast(saturated, INT32), names=names)
        return names

    # Element by element

    def like(self, operand: Operand, other: Value) -> Value:
        if isinstance(operand, Expr):
            return self.cast(self.constant(operand, INT32), other.dtype)
        return operand if isinstance(operand, Value) else self.constant(operand, other.dtype)

    def binary(self, kind: str, x: Operand, y: Operand, **attrs: Any) -> Value:
        typed = x if isinstance(x, Value) else y
        assert isinstance(typed, Value)
        return self.emit(kind, self.like(x, typed), self.like(y, typed), **attrs)

    def add(self, x: Operand, y: Operand) -> Value:
        return self.binary("ADD", x, y)

    def sub(self, x: Operand, y: Operand) -> Value:
        return self.binary("SUB", x, y)

    def mul(self, x: Operand, y: Operand) -> Value:
        return self.binary("MUL", x, y)

    def div(self, x: Operand, y: Operand) -> Value:
        return self.binary("DIV", x, y)

    def maximum(self, x: Operand, y: Operand) -> Value:
        return self.binary("MAXIMUM", x, y)

    def minimum(self, x: Operand, y: Operand) -> Value:
        return self.binary("MINIMUM", x, y)

    def less(self, x: Operand, y: Operand) -> Value:
        return self.binary("LESS", x, y)

    def equal(self, x: Operand, y: Operand) -> Value:
        return self.binary("EQUAL", x, y)

    def clip(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.minimum(self.maximum(x, low), high)

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        typed = x if isinstance(x, Value) else y
        assert isinstance(typed, Value)
        return self.emit("SELECT_V2", condition, self.like(x, typed), self.like(y, typed))

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit("CAST", x, dtype=dtype)

    # New tensors

    def full(self, shape: Sequence[Dim], fill: float, dtype: DType) -> Value:
        return self.broadcast_to(self.constant(fill, dtype), shape)

    def arange(self, length: Dim) -> Value:
        """0, 1, ... as int32."""
        return self.emit("RANGE", *(self.constant(end, INT32) for end in (0, length, 1)), length=length)

    # Movement

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """`shape` is spelled out: no -1."""
        return x if x.shape == tuple(shape) else self.emit("RESHAPE", x, shape=tuple(shape))

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        """`axes` are places in the result."""
        rank, sizes = x.rank + len(axes), iter(x.shape)
        new = axes_of(axes, rank)
        invalid_unless(len(new) == len(axes), "axes {} repeat", list(axes))
        return self.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])

    def squeeze(self, x: Value, *axes: int) -> Value:
        gone = axes_of(axes, x.rank)
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])

    def with_rank(self, x: Value, rank: int) -> Value:
        """Leading axes of size 1, as broadcasting would add them."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        return x if list(perm) == list(range(x.rank)) else self.emit("TRANSPOSE", x, perm=tuple(perm))

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = list(range(x.rank))
        perm.insert(axis_of(destination, x.rank), perm.pop(axis_of(source, x.rank)))
        return self.transpose(x, perm)

    def broadcast_to(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Both ways, as ONNX's Expand: an axis of size 1 in `shape` keeps the size that `x` has."""
        result = broadcast_shapes(x.shape, tuple(shape))
        if (1,) * (len(result) - x.rank) + x.shape == result:
            return self.reshape(x, result)
        return self.emit("BROADCAST_TO", x, shape=result)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        axis = axis_of(axis, parts[0].rank)
        kept = [part for part in parts if part.shape[axis : axis + 1] != (0,)] or parts[:1]
        return kept[0] if len(kept) == 1 else self.emit("CONCATENATION", *kept, axis=axis)

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self.concat([self.unsqueeze(part, axis) for part in parts], axis)

    def split(self, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
        axis = axis_of(axis, x.rank)
        if len(set(sizes)) > 1 or dims.total(sizes) != x.shape[axis]:
            return self.emit_all("SPLIT_V", x, axis=axis, sizes=tuple(sizes))
        return [x] if len(sizes) == 1 else self.emit_all("SPLIT", x, axis=axis, count=len(sizes))

    def slice(self, x: Value, axis: int, begin: Dim, end: Dim, stride: Dim = 1) -> Value:
        """0 <= begin <= end <= size, and the stride is positive. Slices in a row are merged later."""
        axis = axis_of(axis, x.rank)
        if (begin, end, stride) == (0, x.shape[axis], 1):
            return x
        begins, strides = replaced((0,) * x.rank, axis, begin), replaced((1,) * x.rank, axis, stride)
        return self.emit("STRIDED_SLICE", x, begin=begins, end=replaced(x.shape, axis, end), strides=strides)

    def reverse(self, x: Value, axis: int) -> Value:
        return x if x.shape[axis] == 1 else self.emit("REVERSE_V2", x, axes=(axis_of(axis, x.rank),))

    def pad(self, x: Value, paddings: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
        """One pair for each axis, none negative."""
        if all(pair == (0, 0) for pair in paddings):
            return x
        filler = self.reshape(self.like(fill, x), ())
        if filler.scalar == 0:
            return self.emit("PAD", x, paddings=tuple(paddings))
        return self.emit("PADV2", x, filler, paddings=tuple(paddings))

    def gather(self, x: Value, indices: Value | Array | Sequence[int] | int, axis: int) -> Value:
        """No index is negative."""
        places = indices if isinstance(indices, Value) else self.constant(indices, INT32)
        return self.emit("GATHER", x, places, axis=axis_of(axis, x.rank))

    # Sums and products

    def reduce(self, kind: str, x: Value, axes: Iterable[int], *, keep_dims: bool = True) -> Value:
        """Over no axes it is `x`."""
        reduced = axes_of(axes, x.rank)
        return self.emit(kind, x, axes=reduced, keep_dims=keep_dims) if reduced else x

    def matmul(self, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False) -> Value:
        """Both have two axes or more. With constant weights it later becomes FULLY_CONNECTED."""
        return self.emit("BATCH_MATMUL", x, y, adj_x=adj_x, adj_y=adj_y)
