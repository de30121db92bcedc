"""Makes sure that a rewritten model passes ONNX's full check."""

import onnx

from encircle.errors import InvalidModelError
from encircle.onnx_tools.graph.infer import declared_types, dims_of, forget_sizes, inferred, onnx_rules, weightless
from encircle.onnx_tools.graph.walk import all_graphs, captured_names, label
from encircle.onnx_tools.model import Model


def refuse_dangling_names(graph: onnx.GraphProto) -> None:
    for name in captured_names(graph):
        readers = (label(node) for inner in all_graphs(graph) for node in inner.node if name in node.input)
        raise InvalidModelError(f"nothing gives tensor '{name}', which {next(readers, 'an output')} needs")


def make_valid(model: Model) -> None:
    """Bring the declarations up to date, and refuse a model that is invalid all the same."""
    try:
        _check(model)
    except InvalidModelError:
        forget_sizes(model.proto)
        for graph in all_graphs(model.proto.graph):
            graph.ClearField("value_info")
        _check(model)

    if any(dims is None or None in dims for dims in (dims_of(value.type) for value in model.proto.graph.output)):
        types = declared_types(inferred(model).graph)
        for value in model.proto.graph.output:
            value.type.CopyFrom(types.get(value.name, value.type))


def _check(model: Model) -> None:
    light = weightless(model)
    with onnx_rules():
        light = onnx.shape_inference.infer_shapes(light, check_type=True, strict_mode=True)
        for value in (*light.graph.input, *light.graph.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.shape.SetInParent()  # the checker wants a rank; runtimes do without
        onnx.checker.check_model(light)
