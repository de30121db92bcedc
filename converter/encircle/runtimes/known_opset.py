"""A source in an opset that onnxruntime has kernels for. ONNX's tools may crash, so only a child process calls this."""

import onnx
from onnx.inliner import inline_selected_functions
from onnx.version_converter import convert_version

from encircle.onnx_tools.graph.infer import schema_of
from encircle.onnx_tools.graph.walk import all_graphs, all_nodes, default_opset

_OLDEST_OPSET, _FULLEST_OPSET = 7, 21


def in_a_known_opset(path: str, *, inlines: bool) -> bytes:
    """With `inlines`, the operators of later opsets give way to the functions that define them."""
    model = onnx.load(path, load_external_data=False)
    opset = min(max(default_opset(model), _OLDEST_OPSET), _FULLEST_OPSET)
    converted = convert_version(_inlined(model) if inlines else model, opset)
    # It writes down the shapes that it infers, which are not for every size.
    del converted.graph.value_info[:], converted.graph.output[:]
    converted.graph.output.extend(model.graph.output)
    return bytes(converted.SerializeToString())


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner needs the type of each input declared, and each attribute given."""
    model, later = onnx.shape_inference.infer_shapes(model), set()
    for graph in all_graphs(model.graph):
        graph.value_info.extend(
            onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer
        )
    for node in all_nodes(model.graph):
        if (schema := schema_of(node, default_opset(model))) and schema.since_version > _FULLEST_OPSET:
            later.add((node.domain, node.op_type))
            missing = schema.attributes.keys() - {attribute.name for attribute in node.attribute}
            defaults = (schema.attributes[name].default_value for name in missing)
            node.attribute.extend(default for default in defaults if default.name)
    return inline_selected_functions(model, list(later), inline_schema_functions=True)
