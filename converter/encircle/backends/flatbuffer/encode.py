"""A finished graph as the tables of a TFLite-derived schema."""

from collections.abc import Hashable
from typing import BinaryIO

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.options import options_of, tensor_type
from encircle.backends.flatbuffer.schema import Schema, Table
from encircle.backends.flatbuffer.translate import operator_code
from encircle.backends.flatbuffer.versions import operator_version
from encircle.errors import UnsupportedError
from encircle.ir.constants import Constant
from encircle.ir.dims import INT32_MAX
from encircle.ir.graph import Graph, Op, Quantization, Value
from encircle.ir.operands import operands
from encircle.targets.target import Target
from encircle.version import __version__

SIGNATURE = "serving_default"
ORDER_MARK = "@"
"""`x@0,2,3,1` holds the ONNX tensor `x` with its axes in that order. Verification reads these names."""
UNNAMED_MARK = "#"
"""`x#7` is no ONNX tensor, but a step toward `x` or a constant that the step reads."""


def schema_of(target: Target) -> Schema:
    return Schema(target.bindings, target.identifier, target.version)


def write_graph(graph: Graph, file: BinaryIO, schema: Schema, *, large: bool = True) -> None:
    encoder = _ModelEncoder(graph, schema)
    container.write(file, schema, encoder.model(), encoder.buffers, large=large)


class _ModelEncoder:
    def __init__(self, graph: Graph, schema: Schema) -> None:
        self.graph, self.schema = graph, schema
        self.graphs = {each: place for place, each in enumerate(graph.walk())}
        self.codes: dict[tuple[str, int], int] = {}
        self.buffers: list[Constant | None] = [None]
        self._buffer_places: dict[Hashable, int] = {}

    def model(self) -> Table:
        subgraphs = [_GraphEncoder(self, graph).subgraph() for graph in self.graphs]
        signed = self.schema.field_name("Model", "signatureDefs")
        return self.schema.new(
            "Model",
            description=f"encircle {__version__}",
            subgraphs=subgraphs,
            operatorCodes=[operator_code(self.schema, *code) for code in self.codes],
            signatureDefs=[self._signature(subgraphs[0])] if signed else None,
        )

    def buffer(self, constant: Constant | None) -> int:
        if constant is None or not constant.nbytes:  # LiteRT cannot hand out an empty tensor that has a buffer
            return 0
        place = self._buffer_places.setdefault(constant.key, len(self.buffers))
        if place == len(self.buffers):
            self.buffers.append(constant)
        return place

    def _signature(self, main: Table) -> Table:
        inputs, outputs = (
            [
                self.schema.new("TensorMap", name=main.tensors[place].name, tensorIndex=place)
                for place in dict.fromkeys(places)
            ]
            for places in (main.inputs, main.outputs)
        )
        return self.schema.new("SignatureDef", signatureKey=SIGNATURE, inputs=inputs, outputs=outputs)


class _GraphEncoder:
    def __init__(self, model: _ModelEncoder, graph: Graph) -> None:
        self.model, self.graph, self.schema = model, graph, model.schema
        self.tensors: list[Table] = []
        self.places: dict[Hashable, int] = {}
        self.edge_names: dict[Value, str] = {}
        if graph is model.graph:
            self.edge_names = {value: value.name or "" for value in graph.inputs}
            self.edge_names |= zip(graph.outputs, graph.output_names, strict=True)
        self.taken = set(self.edge_names.values())

    def subgraph(self) -> Table:
        place = self.model.graphs[self.graph]
        return self.schema.new(
            "SubGraph",
            name=f"subgraph_{place}" if place else "main",
            inputs=[self._tensor(value, "input") for value in self.graph.inputs],
            operators=[self._operator(op) for op in self.graph.ops],
            outputs=[self._tensor(value, "output") for value in self.graph.outputs],
            tensors=self.tensors,
        )

    def _operator(self, op: Op) -> Table:
        inputs = [self._tensor(value, op.origin.output) for value in operands(op)]
        if op.kind == "FULLY_CONNECTED" and len(inputs) == 2:
            inputs.append(-1)  # ONE and onert want the absent bias spelled out
        codes = self.model.codes
        options_type, options = options_of(self.schema, op, self.model.graphs)
        return self.schema.new(
            "Operator",
            opcodeIndex=codes.setdefault((op.kind, operator_version(op)), len(codes)),
            inputs=inputs,
            outputs=[self._tensor(value, op.origin.output) for value in op.outputs],
            builtinOptionsType=options_type,
            builtinOptions=options,
        )

    def _tensor(self, value: Value, context: str) -> int:
        shared = value.constant and value not in self.edge_names
        key = (value.constant.key, value.quantization) if shared and value.constant else value
        if key not in self.places:
            name, shape = self._name(value, context), [size if isinstance(size, int) else -1 for size in value.shape]
            if max(shape, default=0) > INT32_MAX:
                raise UnsupportedError(f"tensor '{name}' has shape {shape}, and TFLite's sizes are int32")
            self.places[key] = len(self.tensors)
            self.tensors.append(
                self.schema.new(
                    "Tensor",
                    name=name,
                    type=tensor_type(self.schema, value.dtype),
                    shape=[abs(size) for size in shape],
                    shapeSignature=shape if -1 in shape else None,
                    buffer=self.model.buffer(value.constant),
                    quantization=value.quantization and self._quantization(value.quantization),
                )
            )
        return self.places[key]

    def _name(self, value: Value, context: str) -> str:
        if value in self.edge_names:
            return self.edge_names[value]
        name = (
            f"{value.name}{ORDER_MARK}{','.join(map(str, value.order))}" if value.name and value.order else value.name
        )
        while not name or name in self.taken:
            name = f"{name or context}{UNNAMED_MARK}{len(self.tensors)}"
        self.taken.add(name)
        return name

    def _quantization(self, quantization: Quantization) -> Table:
        return self.schema.new(
            "QuantizationParameters",
            scale=list(quantization.scales),
            zeroPoint=list(quantization.zero_points),
            quantizedDimension=quantization.axis or 0,
        )
