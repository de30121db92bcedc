"""Reads from a finished file what tflite-micro will allocate for it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from encircle.analysis.arena_size import Allocation, Buffer
from encircle.analysis.kernel_memory import OWN_BYTES
from encircle.analysis.liveness import bytes_of
from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.buffers import Blob
from encircle.backends.flatbuffer.metadata import MEMORY_PLAN, entries_of
from encircle.backends.flatbuffer.schema import Schema, Table, operator_counts, operator_names, vector
from encircle.errors import UnsupportedError
from encircle.ir import Op, Origin, Quantization, Value

_TYPES = {name.upper(): np.dtype(name) for name in ("bool", "int8", "uint8", "int16", "int32", "int64", "float32")}
_SUBGRAPH_FIELDS = ("thenSubgraphIndex", "elseSubgraphIndex", "condSubgraphIndex", "bodySubgraphIndex")
_PLAN_HEADER = 3


def read_allocation(path: Path, schema: Schema | None = None) -> Allocation:
    """Return the allocation for a file. Refuse one with an operator or a type whose needs are not known."""
    schema, model, buffers = container.read(path, schema)
    types = {schema.name("TensorType", tensor.type) for graph in model.subgraphs for tensor in graph.tensors or ()}
    if unknown := sorted((operator_counts(schema, model).keys() - OWN_BYTES.keys()) | (types - _TYPES.keys())):
        raise UnsupportedError(f"the memory that tflite-micro needs for {', '.join(unknown)} is not known")
    return _Reader(schema, model, buffers).allocation()


class _Reader:
    """Follows the operators of a file in the order in which the interpreter numbers their steps."""

    def __init__(self, schema: Schema, model: Table, buffers: Sequence[Blob | None]) -> None:
        self.schema, self.graphs, self.kinds = schema, model.subgraphs, operator_names(schema, model)
        self.by_graph = [[self._value(tensor) for tensor in graph.tensors or ()] for graph in self.graphs]
        self.values = [value for values in self.by_graph for value in values]
        tensors = dict(zip(self.values, (each for graph in self.graphs for each in graph.tensors or ()), strict=True))
        self.variables = [value for value, tensor in tensors.items() if tensor.isVariable]
        self.computed = {
            value for value, tensor in tensors.items() if not (buffers[tensor.buffer] or tensor.isVariable)
        }
        plan = entries_of(model, buffers, MEMORY_PLAN).get(MEMORY_PLAN, b"")
        offsets = np.frombuffer(plan, "<i4", len(plan) // 4)[_PLAN_HEADER:].tolist()
        self.offsets = {value: offset for value, offset in zip(self.values, offsets, strict=False) if offset >= 0}
        self.step = 0
        self.steps: dict[Op, int] = {}
        self.followed: set[int] = set()
        self.in_use: dict[Value, Buffer] = {}

    def allocation(self) -> Allocation:
        self._follow(0)
        return Allocation(
            steps=self.steps,
            operands={op: op.inputs for op in self.steps},
            buffers=[self.in_use[value] for value in self.values if value in self.in_use],
            tensor_count=len(self.values),
            graph_count=len(self.graphs),
            variables=self.variables,
            inputs=self._tensors(0, self.graphs[0].inputs),
            outputs=self._tensors(0, self.graphs[0].outputs),
        )

    def _follow(self, index: int) -> None:
        """Mark the steps at which the tensors of a subgraph are in use. They follow the operator that runs it."""
        if index in self.followed:
            raise UnsupportedError("the memory that tflite-micro needs for a shared subgraph is not known")
        self.followed.add(index)
        graph = self.graphs[index]
        self._use(self._tensors(index, graph.inputs))
        for operator in graph.operators or ():
            op = self._op(index, operator)
            self.step += 1
            self.steps[op] = self.step
            self._use(op.outputs)
            for field in _SUBGRAPH_FIELDS:
                if hasattr(operator.builtinOptions, field):
                    self.step += 1
                    self._follow(getattr(operator.builtinOptions, field))
            self._use([*op.inputs, *op.outputs])
        self._use(self._tensors(index, graph.outputs))

    def _use(self, values: Sequence[Value]) -> None:
        for value in values:
            if value in self.in_use:
                self.in_use[value].last = self.step
            elif value in self.computed and (size := bytes_of(value)):
                self.in_use[value] = Buffer(size, self.step, self.step, self.offsets.get(value))

    def _tensors(self, graph: int, indices: Table) -> list[Value]:
        return [self.by_graph[graph][index] for index in vector(indices) if index >= 0]

    def _value(self, tensor: Table) -> Value:
        value = Value(_TYPES[self.schema.name("TensorType", tensor.type)], tuple(vector(tensor.shape)))
        scales = tensor.quantization and tensor.quantization.scale
        if scales is not None and len(scales):
            value.quantization = Quantization(tuple(scales), ())
        return value

    def _op(self, graph: int, operator: Table) -> Op:
        """Return an operator of the IR, with just the attributes on which its memory depends."""
        kind, inputs = self.kinds[operator.opcodeIndex], self._tensors(graph, operator.inputs)
        if kind == "TRANSPOSE_CONV":
            inputs[0], inputs[2] = inputs[2], inputs[0]
        options = vars(operator.builtinOptions) if operator.builtinOptions else {}
        attrs = {
            "padding": self.schema.name("Padding", options.get("padding", 0)),
            "strides": (options.get("strideH"), options.get("strideW")),
            "dilations": (options.get("dilationHFactor"), options.get("dilationWFactor")),
            "adj_x": bool(options.get("adjX")),
            "adj_y": bool(options.get("adjY")),
            "time_major": options.get("timeMajor"),
        }
        op = Op(kind, inputs, attrs, Origin("", "", ""))
        op.outputs = self._tensors(graph, operator.outputs)
        return op
