"""Adds operators to a graph, and infers their types, shapes and constant values on the way."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from encircle.errors import InvalidModelError, OperandError, UnsupportedError, invalid_unless, unsupported_unless
from encircle.ir import dims
from encircle.ir.compact_weights import follow_fold
from encircle.ir.constants import SMALL_BYTES, Constant
from encircle.ir.dims import INT32_MAX, Dim, Expr, Shape
from encircle.ir.dtypes import FLOAT32, INT32, INT64, Array, DType, is_integer
from encircle.ir.folding import fold
from encircle.ir.graph import Graph, Op, Origin, Quantization, Tag, Value
from encircle.ir.operators import MOVES, OPERATORS
from encircle.ir.operators.table import broadcast_shapes, replaced
from encircle.ir.roles import data_operands

MAX_RANK = 64
"""This is NumPy's limit. Targets have lower ones."""
Contents: TypeAlias = "ArrayLike | Expr | Sequence[Contents]"
Operand: TypeAlias = Value | float | Expr | Array
"""A number or an array takes the type of the value beside it."""


def axis_of(axis: int, rank: int) -> int:
    """Return the non-negative form of `axis`, and refuse one that the tensor lacks."""
    invalid_unless(-rank <= axis < rank, "axis {} is outside a tensor of {} axes", axis, rank)
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({axis_of(axis, rank) for axis in axes}))


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    """Return the permutation that undoes `perm`."""
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


class Builder:
    """Appends operators to `graph`. A value of an enclosing graph becomes an input of this one when it is first read.

    The methods for common operators take negative axes and plain numbers, and emit nothing for a no-op.
    """

    def __init__(self, graph: Graph, origin: Origin | None = None) -> None:
        self.graph = graph
        self.origin = origin or graph.sink.origin
        self.captured: dict[Value, Value] = {}
        self.failures: dict[Value, Origin] = {}
        """These boolean scalars are true when the run must fail, as in a dropped branch. Each has its ONNX node."""

    def nested(self) -> Self:
        """Return a builder of a new subgraph."""
        graph = Graph(self.graph.notes, self.graph.allowance)
        graph.narrowing = self.graph.narrowing
        return type(self)(graph, self.origin)

    def note(self, text: str) -> None:
        """Tell the user something in the summary and the report."""
        self.graph.note(text, self.origin)

    def constant(self, contents: Contents, dtype: DType) -> Value:
        """Return a constant of numbers, nested to any depth. With an integer type they may be dynamic dimensions."""
        return Value.holding(Constant.of(np.asarray(contents), dtype))

    def table(self, value: Value) -> Value:
        """Mark a float constant that the caller has made as a table, which --quantize leaves exact, and return it."""
        if value.constant and value.dtype == FLOAT32:
            value.constant.is_table = True
        return value

    def local(self, value: Value) -> Value:
        """Return what stands for `value` in this graph, which is a new input if it comes from an enclosing one."""
        if value.graph is None or value.graph is self.graph:
            return value
        if value not in self.captured:
            self.captured[value] = self.graph.add_input(value.dtype, value.shape)
        return self.captured[value]

    def emit(self, kind: str, /, *inputs: Value, **attrs: Any) -> Value:
        """Emit an operator of the table, and return its first result. Attributes must be hashable: tuples, not lists.

        An operator that only moves elements gives its results the per-tensor quantization parameters of its data.
        """
        return self.emit_all(kind, *inputs, **attrs)[0]

    def emit_all(self, kind: str, /, *inputs: Value, **attrs: Any) -> list[Value]:
        """Emit an operator as `emit` does, and return all its results. They are constants if it can be folded."""
        try:
            inferred = OPERATORS[kind].infer(*inputs, **attrs)
        except InvalidModelError as error:
            raise OperandError(error.reason) from error
        results = inferred if isinstance(inferred, list) else [inferred]
        allowance = self.graph.allowance
        allowance.pay_for_operator()
        for _, sizes in results:
            _check_shape(sizes)
        known = [value.constant for value in inputs if value.constant and not value.quantization]
        if len(known) == len(inputs):
            if folded := fold(kind, known, attrs, results, self.origin, allowance):
                follow_fold(self, kind, inputs, attrs, folded)
                _follow_tables(known, folded)
                return [Value.holding(constant) for constant in folded]
            if allowance.denied_a_fold:
                self.note("the model passes the limit for folding, so some constants are computed at run time")

        op = Op(kind, [self.local(value) for value in inputs], attrs, self.origin)
        op.adopt(attrs.get("graphs", ()))
        self.graph.ops.append(op)
        for dtype, sizes in results:
            shape = tuple([dims.symbol() if size is None else size for size in sizes])
            op.outputs.append(Value(dtype, shape, self.graph, op))
            if None in sizes:
                self.emit_all("NAME_SHAPE", op.outputs[-1], names=shape)
        if kind in MOVES and (shared := _shared_quantization(op)):
            for result in op.outputs:
                result.quantization = shared
        return list(op.outputs)

    def redo(self, op: Op, *inputs: Value, **changes: Any) -> list[Value]:
        """Emit `op` once more, on other inputs and with some attributes changed.

        The copy keeps the tags. If its inputs are quantized, its results keep their per-tensor parameters too.
        """
        results = self.emit_all(op.kind, *inputs, **op.attrs | changes)
        for old, new in zip(op.outputs, results, strict=False):
            self.tagged(new, *op.tags)
            keeps_parameters = _is_per_tensor(old.quantization) and old.dtype == new.dtype and not new.quantization
            if keeps_parameters and "quantization" not in changes and any(x.quantization for x in inputs):
                new.quantization = old.quantization
        return results

    def tagged(self, value: Value, *tags: Tag) -> Value:
        """Give the tags to the operator that makes `value`, unless that was folded, and return `value`."""
        if tags and value.producer:
            value.producer.add_tags(*tags)
        return value

    # Sizes

    def sizes(self, shape: Sequence[Dim], dtype: DType = INT32) -> Value:
        return self.constant(np.array(shape, object), dtype)

    def as_dims(self, x: Value) -> Shape:
        """Return the elements of a short integer tensor. Computed ones become symbols, saturated to int32."""
        if x.constant:
            return tuple(x.array.ravel().tolist())
        if joined := x.made_by("CONCATENATION" if x.rank == 1 else "RESHAPE"):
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
        """Return `operand` as a value, of the type of `other` unless it is a value already."""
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
        """Return the int32 vector 0, 1, ... of this length."""
        return self.emit("RANGE", *(self.constant(end, INT32) for end in (0, length, 1)), length=length)

    # Movement

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Reshape `x` to a shape that is spelled out, without -1."""
        return x if x.shape == tuple(shape) else self.emit("RESHAPE", x, shape=tuple(shape))

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        """Insert axes of size 1. `axes` are their positions in the result."""
        rank, sizes = x.rank + len(axes), iter(x.shape)
        new = axes_of(axes, rank)
        invalid_unless(len(new) == len(axes), "axes {} repeat", list(axes))
        return self.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])

    def squeeze(self, x: Value, *axes: int) -> Value:
        gone = axes_of(axes, x.rank)
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])

    def with_rank(self, x: Value, rank: int) -> Value:
        """Add leading axes of size 1, as broadcasting would."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        return x if list(perm) == list(range(x.rank)) else self.emit("TRANSPOSE", x, perm=tuple(perm))

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = list(range(x.rank))
        perm.insert(axis_of(destination, x.rank), perm.pop(axis_of(source, x.rank)))
        return self.transpose(x, perm)

    def broadcast_to(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Broadcast both ways, as ONNX's Expand does: an axis of size 1 in `shape` keeps the size that `x` has."""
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
        """Slice one axis, where 0 <= begin <= end <= size and the stride is positive. Slices in a row merge later."""
        axis = axis_of(axis, x.rank)
        if (begin, end, stride) == (0, x.shape[axis], 1):
            return x
        begins, strides = replaced((0,) * x.rank, axis, begin), replaced((1,) * x.rank, axis, stride)
        return self.emit("STRIDED_SLICE", x, begin=begins, end=replaced(x.shape, axis, end), strides=strides)

    def reverse(self, x: Value, axis: int) -> Value:
        return x if x.shape[axis] == 1 else self.emit("REVERSE_V2", x, axes=(axis_of(axis, x.rank),))

    def pad(self, x: Value, paddings: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
        """Pad `x` with `fill`. `paddings` has a pair of non-negative amounts for each axis."""
        if all(pair == (0, 0) for pair in paddings):
            return x
        filler = self.reshape(self.like(fill, x), ())
        if filler.scalar == 0:
            return self.emit("PAD", x, paddings=tuple(paddings))
        return self.emit("PADV2", x, filler, paddings=tuple(paddings))

    def gather(self, x: Value, indices: Value | Array | Sequence[int] | int, axis: int) -> Value:
        """Gather along `axis`. No index may be negative."""
        indices = indices if isinstance(indices, Value) else self.constant(indices, INT32)
        return self.emit("GATHER", x, indices, axis=axis_of(axis, x.rank))

    # Sums and products

    def reduce(self, kind: str, x: Value, axes: Iterable[int], *, keep_dims: bool = True) -> Value:
        """Emit the reduction `kind`, or return `x` if there are no axes."""
        reduced = axes_of(axes, x.rank)
        return self.emit(kind, x, axes=reduced, keep_dims=keep_dims) if reduced else x

    def matmul(self, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False) -> Value:
        """Multiply tensors of two axes or more. With constant weights this later becomes FULLY_CONNECTED."""
        return self.emit("BATCH_MATMUL", x, y, adj_x=adj_x, adj_y=adj_y)


def _follow_tables(inputs: Sequence[Constant], results: Sequence[Constant]) -> None:
    """Keep the mark of a table that is moved or scaled. Larger weights that it is folded into stay weights."""
    tables = [constant.nbytes for constant in inputs if constant.is_table]
    if tables and max(tables) == max(constant.nbytes for constant in inputs):
        for result in results:
            result.is_table = result.dtype == FLOAT32


def _is_per_tensor(quantization: Quantization | None) -> bool:
    return quantization is not None and len(quantization.scales) == 1 and quantization.axis is None


def _shared_quantization(op: Op) -> Quantization | None:
    """Return the per-tensor quantization parameters that all the data of `op` has, if there are any."""
    if not any(x.quantization for x in op.inputs):
        return None
    first, *others = (x.quantization for x in data_operands(op))
    return first if _is_per_tensor(first) and all(each == first for each in others) else None


def _check_shape(sizes: Sequence[Dim | None]) -> None:
    if len(sizes) > MAX_RANK:
        raise UnsupportedError(f"a tensor of {len(sizes)} axes passes the limit of {MAX_RANK}")
    for size in sizes:
        if isinstance(size, int) and size > INT32_MAX:
            raise UnsupportedError(f"a tensor of shape {list(sizes)} is needed, and TFLite's sizes are int32")
