"""`--keep-custom`: nodes that become custom operators, whose kernels the app registers."""

from collections.abc import Mapping, Sequence

import numpy as np
from flatbuffers import flexbuffers
from onnx import AttributeProto, NodeProto, TypeProto, helper, numpy_helper

from encircle.errors import OptionError, UnsupportedError
from encircle.onnx_tools.files import storage
from encircle.onnx_tools.graph.edit import assign
from encircle.onnx_tools.graph.infer import declared_types, dims_of
from encircle.onnx_tools.graph.walk import ATEN_NAMING, CUSTOM_DOMAIN, all_graphs, all_nodes, label, qualified_type
from encircle.onnx_tools.model import Model
from encircle.onnx_tools.names import require_name

MAX_TENSOR_BYTES = 1 << 20


def mark_custom(model: Model, op_types: Sequence[str], sizes: Mapping[str, int]) -> None:
    """Move their nodes to `CUSTOM_DOMAIN`, with two attributes: the kernel's options and the declared results.

    `sizes` are the dimensions whose names are known to stand for a number.
    """
    present = {qualified_type(node) for node in all_nodes(model.proto.graph)}
    kernels: dict[str, str] = {}
    for op_type in op_types:
        require_name(op_type, present, "--keep-custom", "operator")
        if (other := kernels.setdefault(op_type.rpartition("::")[2], op_type)) != op_type:
            raise OptionError(f"--keep-custom: {other} and {op_type} would get one kernel's name")
    for graph in all_graphs(model.proto.graph):
        types = declared_types(graph)
        for node in graph.node:
            if (op_type := qualified_type(node)) in op_types:
                results = [_result(node, types.get(name), name, sizes) for name in node.output if name]
                options = numpy_helper.from_array(np.frombuffer(_options(model, node), np.uint8))
                marks = helper.make_attribute("options", options), helper.make_attribute("results", results)
                assign(node.attribute, marks)
                node.domain, node.op_type = CUSTOM_DOMAIN, op_type.rpartition("::")[2]


def _result(node: NodeProto, declared: TypeProto | None, name: str, sizes: Mapping[str, int]) -> TypeProto:
    dims = dims_of(declared) if declared else None
    if declared is None or dims is None or not declared.tensor_type.elem_type:
        raise UnsupportedError(f"{label(node)}: --keep-custom needs the type and shape of '{name}' in the value_info")
    shape = [sizes.get(dim) if isinstance(dim, str) else dim for dim in dims]
    return helper.make_tensor_type_proto(declared.tensor_type.elem_type, shape)


def _options(model: Model, node: NodeProto) -> bytes:
    """A flexbuffer map of the attributes. A tensor is nested vectors."""
    settings = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                value = value.decode(errors="replace")
            case AttributeProto.STRINGS:
                value = [text.decode(errors="replace") for text in value]
            case AttributeProto.TENSOR if storage.byte_size(value) <= MAX_TENSOR_BYTES:
                value = model.array(value).tolist()
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
                pass
            case _:
                raise UnsupportedError(f"{label(node)}: a custom operator cannot hold its attribute '{attribute.name}'")
        if node.op_type != "ATen" or attribute.name not in ATEN_NAMING:
            settings[attribute.name] = value
    try:
        return bytes(flexbuffers.Dumps(settings))
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"{label(node)}: its attributes do not fit a flexbuffer: {error}") from error
