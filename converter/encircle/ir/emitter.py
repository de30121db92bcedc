"""Adding operators to a graph, with their types, shapes and constant values worked out on the way."""

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from encircle.errors import InvalidModelError, OperandError, UnsupportedError
from encircle.ir import dims
from encircle.ir.compact_weights import follow_fold
from encircle.ir.constants import Constant
from encircle.ir.dims import INT32_MAX, Dim, Expr
from encircle.ir.dtypes import DType
from encircle.ir.folding import fold
from encircle.ir.graph import Graph, Op, Origin, Quantization, Tag, Value
from encircle.ir.operators import OPERATORS, Effect
from encircle.ir.roles import data_operands

Contents: TypeAlias = "ArrayLike | Expr | Sequence[Contents]"
MAX_RANK = 64  # NumPy's limit; targets have lower ones


class Emitter:
    """Appends to `graph`. A value of an enclosing graph becomes an input of this one when it is first read."""

    def __init__(self, graph: Graph, origin: Origin | None = None) -> None:
        self.graph = graph
        self.origin = origin or graph.sink.origin
        self.captured: dict[Value, Value] = {}
        self.failures: dict[Value, Origin] = {}
        """Boolean scalars that are true when the source would take a dropped branch, each with its ONNX node."""

    def nested(self) -> Self:
        """A builder of a new subgraph."""
        graph = Graph(self.graph.notes, self.graph.allowance)
        graph.narrowing = self.graph.narrowing
        return type(self)(graph, self.origin)

    def note(self, text: str) -> None:
        """Say something in the summary and the report."""
        self.graph.note(text)

    def constant(self, contents: Contents, dtype: DType) -> Value:
        """Numbers, or with an integer type also open dimensions, nested to any depth."""
        return Value.holding(Constant.of(np.asarray(contents), dtype))

    def local(self, value: Value) -> Value:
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
        if OPERATORS[kind].effect is Effect.MOVES and (shared := _shared_quantization(op)):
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
