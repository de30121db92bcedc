"""Replaces RNN, GRU and LSTM nodes by one copy of their cell for each step."""

from collections.abc import Collection, Mapping
from typing import Any

from onnx import ModelProto, NodeProto, TypeProto, helper

from encircle.errors import InvalidModelError, OptionError, UnsupportedError
from encircle.onnx_tools.graph.edit import Names, assign, keep
from encircle.onnx_tools.graph.infer import Annotator, all_types, dims_of, inferred, onnx_rules
from encircle.onnx_tools.graph.walk import all_graphs, all_nodes, is_op, label
from encircle.onnx_tools.legalize.node_writer import NodeWriter
from encircle.onnx_tools.model import Model
from encircle.onnx_tools.recurrent import MAX_UNROLLED_STEPS
from encircle.onnx_tools.recurrent.cells import CELLS
from encircle.onnx_tools.recurrent.layer import Layer

FIRST_OPSET = 7  # the cells need its broadcasting
MAX_STEPS_IN_ALL = 25_000  # about as many nodes as a conversion unrolls
Types = Mapping[str, TypeProto]


def unroll_layers(model: Model, op_types: Collection[str], annotate: Annotator | None = None) -> None:
    """Unroll the recurrent layers among `op_types`, in a model whose names are unique."""
    op_types = CELLS.keys() & op_types

    def layers() -> list[NodeProto]:
        return [node for node in all_nodes(model.proto.graph) if is_op(node, *op_types)]

    if not layers():
        return
    types = all_types(model)
    if annotate and any(_steps(node, types) is None for node in layers()):
        annotate(model)
        types = all_types(model)

    if sum(min(_steps(node, types) or 0, MAX_UNROLLED_STEPS) for node in layers()) > MAX_STEPS_IN_ALL:
        raise UnsupportedError(f"the layers to unroll have more than {MAX_STEPS_IN_ALL:,} steps in all")
    if model.opset < FIRST_OPSET:
        _raise_opset(model)
    names = Names(model.proto)
    for graph in reversed(all_graphs(model.proto.graph)):
        nodes: list[NodeProto] = []
        for node in graph.node:
            nodes += _unroll(node, types, model.opset, names) if is_op(node, *op_types) else [node]
        assign(graph.node, nodes)


def _raise_opset(model: Model) -> None:
    """ONNX's converter has no rule for recurrent layers, which need none, so they pass it in another domain."""
    from onnx import version_converter

    def move_layers(proto: ModelProto, old: str, new: str) -> None:
        for node in all_nodes(proto.graph):
            if node.op_type in CELLS and node.domain == old:
                node.domain = new
                keep(node.attribute, lambda attribute: attribute.name != "output_sequence")

    hidden = model.edit().proto
    assign(hidden.graph.value_info, inferred(model).graph.value_info)
    move_layers(hidden, "", "encircle.hidden")
    hidden.opset_import.add(domain="encircle.hidden", version=1)
    with onnx_rules():
        converted = version_converter.convert_version(hidden, FIRST_OPSET)
    move_layers(converted, "encircle.hidden", "")
    model.proto.graph.CopyFrom(converted.graph)
    for entry in model.proto.opset_import:
        if not entry.domain:
            entry.version = FIRST_OPSET


def _attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if "direction" in values:
        values["direction"] = values["direction"].decode(errors="replace")
    values["activations"] = [name.decode(errors="replace") for name in values.get("activations", ())]
    return values


def _size(name: str, axis: int, types: Types) -> int | None:
    dims = dims_of(types.get(name, TypeProto())) or []
    size = dims[axis] if len(dims) == 3 else None
    return size if isinstance(size, int) else None


def _steps(node: NodeProto, types: Types) -> int | None:
    return _size(node.input[0], 1 if _attributes(node).get("layout") else 0, types)


def _unroll(node: NodeProto, types: Types, opset: int, names: Names) -> list[NodeProto]:
    steps = _steps(node, types)
    if steps is None:
        raise OptionError(f"cannot unroll {label(node)}: its sequence length is unknown; fix it with --input-shape")
    if not 0 < steps <= MAX_UNROLLED_STEPS:
        raise UnsupportedError(f"cannot unroll {label(node)}: it has {steps:,} steps, not 1 to {MAX_UNROLLED_STEPS:,}")

    attributes = _attributes(node)
    attributes.setdefault("hidden_size", _size(node.input[2], 2, types) or 0)
    dtype = helper.tensor_dtype_to_np_dtype(types[node.input[0]].tensor_type.elem_type)
    writer = NodeWriter(opset, names, node.name or node.op_type, dtype)
    try:
        layer = Layer(writer, node.op_type, [name or None for name in node.input], dtype, **attributes)
    except InvalidModelError as error:
        raise InvalidModelError(f"{label(node)}: {error}") from error
    results = layer.unrolled(steps, [bool(name) for name in node.output])
    return writer.finish({result: name for result, name in zip(results, node.output, strict=True) if result})
