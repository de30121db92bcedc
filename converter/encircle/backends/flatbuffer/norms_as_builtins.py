"""Circle's INSTANCE_NORM and RMS_NORM as builtins that TFLite has, so that a finished file can run on LiteRT."""

import copy
from collections.abc import Collection, Sequence

import numpy as np

from encircle.backends.flatbuffer.buffers import Blob
from encircle.backends.flatbuffer.encode import tensor_type
from encircle.backends.flatbuffer.schema import Schema, Table, operator_code, operator_names, text, vector
from encircle.errors import unsupported_unless
from encircle.ir.constants import Constant
from encircle.ir.dtypes import FLOAT32, Array

_NORMS = ("INSTANCE_NORM", "RMS_NORM")


def spell_out_norms(
    model: Table, buffers: Sequence[Blob | None], schema: Schema, known: Collection[str] = ()
) -> tuple[Table, list[Blob | None]]:
    """A model and its buffers without the norms that are not `known`. Tensors keep their indices."""
    names = operator_names(schema, model)
    lacking = {name for name in _NORMS if name in names and name not in known}
    if not lacking:
        return model, list(buffers)
    model, buffers = copy.copy(model), list(buffers or [None])
    codes = zip(names, model.operatorCodes, strict=True)
    model.operatorCodes = [operator_code(schema, "MUL") if name in lacking else code for name, code in codes]
    model.subgraphs = list(map(copy.copy, model.subgraphs))
    for graph in model.subgraphs:
        operators, graph.operators, graph.tensors = graph.operators or (), [], list(graph.tensors or ())
        for operator in operators:
            if (name := names[operator.opcodeIndex]) in lacking:
                _Speller(schema, model, graph, buffers).spell(name, operator)
            else:
                graph.operators.append(operator)
    return model, buffers


class _Speller:
    """Appends to `graph`. Tensors are addressed by their indices."""

    def __init__(self, schema: Schema, model: Table, graph: Table, buffers: list[Blob | None]) -> None:
        self.schema, self.model, self.graph, self.buffers = schema, model, graph, buffers

    def spell(self, kind: str, norm: Table) -> None:
        (x, *factors), [y] = vector(norm.inputs), vector(norm.outputs)
        result = self.graph.tensors[y]
        rank = len(vector(result.shape))
        is_known = result.type == tensor_type(self.schema, FLOAT32) and rank in (3, 4) and norm.builtinOptions
        is_whole = len(factors) == (2 if kind == "INSTANCE_NORM" else 1) and min(factors) >= 0
        unsupported_unless(
            bool(is_known and is_whole), f"this form of {kind}, at {text(result.name)!r}, is Circle's alone"
        )
        axes = [1, 2] if (kind, rank) == ("INSTANCE_NORM", 4) else [rank - 1]
        over = self._constant(np.array(axes, np.int32))

        def mean(x: int) -> int:
            return self._emit("MEAN", [x, over], self._like(y, axes), "Reducer", keepDims=True)

        if kind == "INSTANCE_NORM":
            x = self._emit("SUB", [x, mean(x)], self._like(y), "Sub")
            factors = factors if rank == 4 else list(map(self._column, factors))
        epsilon = self._constant(np.array(norm.builtinOptions.epsilon, FLOAT32))
        variance = mean(self._emit("MUL", [x, x], self._like(y), "Mul"))
        guarded = self._emit("ADD", [variance, epsilon], self._like(y, axes), "Add")
        x = self._emit("MUL", [x, self._emit("RSQRT", [guarded], self._like(y, axes))], self._like(y), "Mul")
        x = self._emit("MUL", [x, factors[0]], y if kind == "RMS_NORM" else self._like(y), "Mul")
        if kind == "INSTANCE_NORM":
            activation = norm.builtinOptions.fusedActivationFunction
            self._emit("ADD", [x, factors[1]], y, "Add", fusedActivationFunction=activation)

    def _emit(self, kind: str, inputs: list[int], output: int, options: str | None = None, **fields: object) -> int:
        if kind not in operator_names(self.schema, self.model):
            self.model.operatorCodes.append(operator_code(self.schema, kind))
        code = operator_names(self.schema, self.model).index(kind)
        operator = self.schema.new("Operator", opcodeIndex=code, inputs=inputs, outputs=[output])
        if options:
            operator.builtinOptionsType = self.schema.number("BuiltinOptions", f"{options}Options")
            operator.builtinOptions = self.schema.new(f"{options}Options", **fields)
        self.graph.operators.append(operator)
        return output

    def _column(self, factor: int) -> int:
        shape = [*vector(self.graph.tensors[factor].shape), 1]
        column = self._tensor(type=self.graph.tensors[factor].type, shape=shape)
        return self._emit("RESHAPE", [factor, self._constant(np.array(shape, np.int32))], column)

    def _like(self, index: int, reduced: Sequence[int] = ()) -> int:
        def sizes(shape: Table) -> list[int] | None:
            return [1 if axis in reduced else size for axis, size in enumerate(vector(shape))] or None

        other = self.graph.tensors[index]
        return self._tensor(type=other.type, shape=sizes(other.shape), shapeSignature=sizes(other.shapeSignature))

    def _constant(self, array: Array) -> int:
        self.buffers.append(Constant.of(array))
        return self._tensor(type=tensor_type(self.schema, array.dtype), shape=array.shape, buffer=len(self.buffers) - 1)

    def _tensor(self, **fields: object) -> int:
        self.graph.tensors.append(self.schema.new("Tensor", name=f"spelled_norm/{len(self.graph.tensors)}", **fields))
        return len(self.graph.tensors) - 1
