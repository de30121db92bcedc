"""Encodes finished graphs as the tables of a TFLite-derived schema."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from encircle.backends.flatbuffer import container
from encircle.backends.flatbuffer.buffers import ggml_type, stored_constant
from encircle.backends.flatbuffer.metadata import SOURCE_PREFIX, add_entries, add_metadata
from encircle.backends.flatbuffer.schema import Schema, Table, opcode_index, operator_code
from encircle.errors import UnsupportedError
from encircle.ir import FLOAT32, INT16, Constant, DType, Graph, Op, Quantization, Value
from encircle.ir.dims import INT32_MAX, stored_size
from encircle.ir.dtypes import name_of
from encircle.ir.graph import Module
from encircle.ir.operands import operands
from encircle.ir.operators import OPERATORS, version_of
from encircle.ir.operators.network import GATES, SEQUENCE_LSTM
from encircle.targets.spec.target import Target
from encircle.version import __version__

# These attributes become one field for each spatial axis, of which the last is the width.
_SPATIAL = {
    "strides": ("strideD", "strideH", "strideW"),
    "dilations": ("dilationDFactor", "dilationHFactor", "dilationWFactor"),
    "window": ("filterHeight", "filterWidth"),
}
_ENUMS = {
    "padding": ("padding", "Padding"),
    "activation": ("fusedActivationFunction", "ActivationFunctionType"),
    "mode": ("mode", "MirrorPadMode"),
}
_NOT_OPTIONS = {"count", "dtype", "graphs", "length", "quantization", "results"}
_ABSENT = -1
_MOST_CELL_BITS = 6
"""LiteRT's integer kernel takes no more bits before the binary point of the cell."""
SIGNATURE = "serving_default"
ORDER_MARK = "@"
"""`x@0,2,3,1` holds the ONNX tensor `x` with its axes in that order. Verification reads these names."""
UNNAMED_MARK = "#"
"""`x#7` is not an ONNX tensor. It is an intermediate result or a constant of the node that makes `x`."""


@functools.cache
def tensor_type(schema: Schema, dtype: DType) -> int:
    return schema.number("TensorType", name_of(dtype).upper())


def _options_of(schema: Schema, op: Op, graphs: Mapping[Graph, int]) -> tuple[int, Table]:
    """Return an operator's options table and its number in the union."""
    row = OPERATORS[op.kind]
    if op.kind == "CAST" and op.output.quantization:  # ONE's verifier reads the types of such a CAST from its table.
        source, result = (tensor_type(schema, x.dtype) for x in (op.inputs[0], op.output))
        options = schema.new("CastOptions", inDataType=source, outDataType=result)
        return schema.number("BuiltinOptions", "CastOptions"), options
    if row.options is None:
        return 0, None
    attributes = {name: op.attrs[name] for name in op.attrs if name not in _NOT_OPTIONS and name not in row.operands}
    attributes.update(row.implied(op) if row.implied else {})
    table = f"{row.options}Options"
    return schema.number("BuiltinOptions", table), schema.new(table, **dict(_fields(schema, attributes, graphs)))


def _fields(schema: Schema, attributes: Mapping[str, Any], graphs: Mapping[Graph, int]) -> Iterator[tuple[str, Any]]:
    for name, attribute in attributes.items():
        field = name[0] + name.title().replace("_", "")[1:]
        if attribute is None:
            continue
        if name in _SPATIAL:
            yield from zip(_SPATIAL[name][-len(attribute) :], attribute, strict=True)
        elif name in _ENUMS:
            field, enum = _ENUMS[name]
            yield field, schema.number(enum, attribute)
        elif isinstance(attribute, np.dtype):
            yield field, tensor_type(schema, attribute)
        else:
            yield field, graphs[attribute] if isinstance(attribute, Graph) else attribute


def _lstm_states(op: Op) -> list[Value]:
    """Return the variables of a fused LSTM: its last output and its cell. A step adds less than 1 to the cell."""
    steps, *shape = op.output.shape
    hidden, cell = (Value(op.output.dtype, tuple(shape)) for _ in range(2))
    if op.output.quantization:
        bits = min(steps.bit_length(), _MOST_CELL_BITS) if isinstance(steps, int) else _MOST_CELL_BITS
        hidden.quantization = op.output.quantization
        cell.dtype, cell.quantization = INT16, Quantization((2.0 ** (bits - 15),), (0,))
    return [hidden, cell]


def _lstm_intermediates(op: Op) -> list[Value]:
    """Return the empty tensors that carry an LSTM's scales. Only the last is read, as no gate has a norm."""
    if not op.output.quantization:
        return []
    hidden = Value(op.output.dtype, (0,))
    hidden.quantization = op.output.quantization
    return [*(Value(FLOAT32, (0,)) for _ in range(GATES)), hidden]


def _lstm_inputs(own: list[int], variables: list[int]) -> list[int]:
    """Return all 24 inputs of TFLite's LSTM. Peepholes, a projection and the gates' normalization are absent."""
    return [*own[:-GATES], *[_ABSENT] * 3, *own[-GATES:], *[_ABSENT] * 2, *variables, *[_ABSENT] * GATES]


def schema_of(target: Target) -> Schema:
    return Schema(target.bindings, target.identifier, target.version)


def write_graph(
    graph: Graph, file: BinaryIO, schema: Schema, *, large: bool = True, metadata: Mapping[str, bytes] | None = None
) -> None:
    write_module(Module({SIGNATURE: graph}, metadata or {}), file, schema, large=large)


def write_module(module: Module, file: BinaryIO, schema: Schema, *, large: bool = True) -> None:
    encoder = _ModelEncoder(module, schema)
    model = encoder.model()
    container.write(file, schema, model, add_metadata(schema, model, encoder.buffers, module.metadata), large=large)


def write_lean_module(
    module: Module, file: BinaryIO, schema: Schema, *, large: bool = True, signatures: bool = False
) -> list[list[str]]:
    """Write a file for a microcontroller, and return the names that the tensors of each subgraph would have had.

    tflite-micro knows no signatures, so they are written only with `signatures`.
    """
    from encircle.backends.flatbuffer.lean import memory_plan_entry, strip

    encoder = _ModelEncoder(module, schema)
    model = encoder.model()
    names = [[tensor.name for tensor in subgraph.tensors] for subgraph in model.subgraphs]
    entries = {name: content for name, content in module.metadata.items() if not name.startswith(SOURCE_PREFIX)}
    first, *others = module.entries.values()
    if not others:
        entries |= memory_plan_entry(first, encoder.tensor_keys)
    detections = [graph.interface.detections for graph in module.entries.values()]
    strip(schema, model, kept=[each.output for each in detections if each])  # `verify` starts from these tensors.
    if not signatures:
        model.signatureDefs = None
    container.write(file, schema, model, add_entries(schema, model, encoder.buffers, entries), large=large, shares=True)
    return names


def append_graph(
    graph: Graph, indices: Mapping[Value, int], schema: Schema, model: Table, subgraph: Table, buffers: list[Any]
) -> None:
    """Append the operators of `graph` to a subgraph of a finished model, and its constants to `buffers`.

    `indices` gives the tensors of `subgraph` that stand for the inputs and outputs of `graph`.
    """
    model_encoder = _ModelEncoder(Module({}, {}), schema)
    model_encoder.buffers = buffers
    encoder = _GraphEncoder(model_encoder, graph)
    encoder.tensors, encoder.indices = subgraph.tensors, dict(indices.items())
    for op in graph.ops:
        subgraph.operators.append(encoder.operator(op))
        subgraph.operators[-1].opcodeIndex = opcode_index(schema, model, op.kind, version_of(op))


class _ModelEncoder:
    def __init__(self, module: Module, schema: Schema) -> None:
        self.schema = schema
        self.signatures = {graph: name for name, graph in module.entries.items()}
        self.graphs = {graph: index for index, graph in enumerate(module.graphs())}
        self.codes: dict[tuple[str, int, bytes | None], int] = {}
        self.buffers: list[Constant | None] = [None]
        self.tensor_keys: list[Hashable] = []
        """These stand for the tensors of all subgraphs, in order. That of a computed tensor is its value."""
        self._buffer_indices: dict[Hashable, int] = {}

    def model(self) -> Table:
        subgraphs = [_GraphEncoder(self, graph).subgraph() for graph in self.graphs]
        signatures = None
        if self.schema.field_name("Model", "signatureDefs"):
            signatures = [self._signature(graph, subgraphs) for graph in self.signatures]
        elif len(self.signatures) > 1:
            raise UnsupportedError(f"{self.schema} has no signatures, so a file holds only one model")
        return self.schema.new(
            "Model",
            description=f"encircle {__version__}",
            subgraphs=subgraphs,
            operatorCodes=[operator_code(self.schema, *code) for code in self.codes],
            signatureDefs=signatures,
        )

    def buffer(self, constant: Constant | None) -> int:
        if constant is None or not constant.nbytes:  # LiteRT cannot hand out an empty tensor with a buffer.
            return 0
        index = self._buffer_indices.setdefault(constant.key, len(self.buffers))
        if index == len(self.buffers):
            self.buffers.append(constant)
        return index

    def code(self, op: Op) -> int:
        custom_name = op.attrs["name"].encode() if op.kind == "CUSTOM" else None
        return self.codes.setdefault((op.kind, version_of(op), custom_name), len(self.codes))

    def _signature(self, graph: Graph, subgraphs: list[Table]) -> Table:
        name, index = self.signatures[graph], self.graphs[graph]
        entry = subgraphs[index]

        def tensor_maps(tensors: list[int]) -> list[Table]:
            names = {tensor: entry.tensors[tensor].name for tensor in tensors}
            return [self.schema.new("TensorMap", name=name, tensorIndex=tensor) for tensor, name in names.items()]

        inputs, outputs = tensor_maps(entry.inputs), tensor_maps(entry.outputs)
        return self.schema.new("SignatureDef", signatureKey=name, subgraphIndex=index, inputs=inputs, outputs=outputs)


class _GraphEncoder:
    def __init__(self, model: _ModelEncoder, graph: Graph) -> None:
        self.model, self.graph, self.schema = model, graph, model.schema
        self.tensors: list[Table] = []
        self.indices: dict[Hashable, int] = {}
        self.interface_names: dict[Value, str] = {}
        if graph in model.signatures:
            self.interface_names = {value: value.name or "" for value in graph.inputs}
            self.interface_names |= zip(graph.outputs, graph.output_names, strict=True)
        self.taken = set(self.interface_names.values())

    def subgraph(self) -> Table:
        index = self.model.graphs[self.graph]
        return self.schema.new(
            "SubGraph",
            name=f"subgraph_{index}" if index else "main",
            inputs=[self._tensor(value, "input") for value in self.graph.inputs],
            operators=[self.operator(op) for op in self.graph.ops],
            outputs=[self._tensor(value, "output", for_flow=True) for value in self.graph.outputs],
            tensors=self.tensors,
        )

    def operator(self, op: Op) -> Table:
        inputs = [self._tensor(value, op.origin.output, for_flow=bool(op.graphs)) for value in operands(op)]
        if op.kind == "FULLY_CONNECTED" and len(inputs) == 2:
            inputs.append(-1)  # ONE and onert want the absent bias spelled out.
        carriers = None
        if op.kind == SEQUENCE_LSTM:
            inputs = _lstm_inputs(inputs, [self._variable(state, op.origin.output) for state in _lstm_states(op)])
            carriers = [self._tensor(value, op.origin.output) for value in _lstm_intermediates(op)] or None
        options_type, options = _options_of(self.schema, op, self.model.graphs)
        return self.schema.new(
            "Operator",
            opcodeIndex=self.model.code(op),
            inputs=inputs,
            outputs=[self._tensor(value, op.origin.output) for value in op.outputs],
            intermediates=carriers,
            builtinOptionsType=options_type,
            builtinOptions=options,
            customOptions=list(op.attrs["payload"]) if op.kind == "CUSTOM" else None,
        )

    def _variable(self, value: Value, context: str) -> int:
        index = self._tensor(value, context)
        self.tensors[index].isVariable = True
        return index

    def _tensor(self, value: Value, context: str, *, for_flow: bool = False) -> int:
        """Return the index of a value's tensor, and add that tensor if it is new.

        Control flow gets constant tensors of its own, since onert reads only one of two that it shares with kernels.
        """
        shared = value.constant and value not in self.interface_names
        key = (value.constant.key, value.quantization, for_flow) if shared and value.constant else value
        if key not in self.indices:
            # This comes first, since the scales of blocks add a tensor of their own.
            quantization = value.quantization and self._quantization(value.quantization, context)
            sizes = () if value.is_unranked else value.shape
            name, shape = self._name(value, context), [size if isinstance(size, int) else -1 for size in sizes]
            if max(shape, default=0) > INT32_MAX:
                raise UnsupportedError(f"tensor '{name}' has shape {shape}, and TFLite's sizes are int32")
            self.indices[key] = len(self.tensors)
            self.model.tensor_keys.append(key)
            self.tensors.append(
                self.schema.new(
                    "Tensor",
                    name=name,
                    type=ggml_type(self.schema, value) or tensor_type(self.schema, value.dtype),
                    shape=list(map(stored_size, sizes)),
                    shapeSignature=shape if -1 in shape else None,
                    buffer=self.model.buffer(stored_constant(value)),
                    quantization=quantization,
                )
            )
        return self.indices[key]

    def _name(self, value: Value, context: str) -> str:
        if value in self.interface_names:
            return self.interface_names[value]
        name = value.name
        if name and value.order:
            name += ORDER_MARK + ",".join(map(str, value.order))
        while not name or name in self.taken:
            name = f"{name or context}{UNNAMED_MARK}{len(self.tensors)}"
        self.taken.add(name)
        return name

    def _quantization(self, quantization: Quantization, context: str) -> Table | None:
        if blocks := quantization.blocks:
            if blocks.ggml:
                return None
            scales = self._tensor(Value.holding(blocks.scales), context)
            return self.schema.new(
                "QuantizationParameters",
                detailsType=self.schema.number("QuantizationDetails", "BlockwiseQuantization"),
                details=self.schema.new("BlockwiseQuantization", scales=scales, zeroPoints=-1, blockSize=blocks.size),
            )
        return self.schema.new(
            "QuantizationParameters",
            scale=np.array(quantization.scales, np.float32),  # An array is packed in one copy, a list one by one.
            zeroPoint=np.array(quantization.zero_points, np.int64),
            quantizedDimension=quantization.axis or 0,
        )
