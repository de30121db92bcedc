"""The types and shapes that ONNX's own inference finds."""

from collections.abc import Iterator

import onnx
from onnx import GraphProto, TypeProto, ValueInfoProto, helper

from encircle.errors import InvalidModelError
from encircle.onnx_tools import storage
from encircle.onnx_tools.edit import sort_nodes
from encircle.onnx_tools.model import Model
from encircle.onnx_tools.walk import DEFAULT_DOMAINS, all_bodies, all_tensors

SHAPE_BYTES = 1024  # a larger tensor does not decide a shape
Dims = list[int | str | None]


def inferred(model: Model, *, need_data: bool = True) -> onnx.ModelProto:
    """A copy without weights and with sorted nodes, in which each graph declares all that is known of its tensors."""
    light = model.edit().proto
    for name, tensor in all_tensors(light):
        size = storage.byte_size(tensor)
        if size > SHAPE_BYTES:
            storage.point_to(tensor, storage.EMBEDDED, 0, size)
        elif storage.on_disk(tensor) and need_data:
            model.load(tensor, name)
    sort_nodes(light.graph)
    spell_default_domain(light)
    try:
        return onnx.shape_inference.infer_shapes(light, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, IndexError) as error:
        raise InvalidModelError(f"the model breaks ONNX's rules: {str(error).strip()}") from error


def spell_default_domain(model: onnx.ModelProto) -> None:
    """ONNX's own tools know the default domain only by its empty name."""
    for entry in (*model.opset_import, *(entry for function in model.functions for entry in function.opset_import)):
        if entry.domain and entry.domain in DEFAULT_DOMAINS:
            entry.domain = ""
    for body in all_bodies(model):
        for node in body.node:
            if node.domain and node.domain in DEFAULT_DOMAINS:
                node.domain = ""


def declared_types(graph: GraphProto) -> dict[str, TypeProto]:
    """The types of the graph's own tensors, as far as it declares them."""
    types = {value.name: value.type for value in (*graph.value_info, *graph.output) if value.type.WhichOneof("value")}
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    for sparse in graph.sparse_initializer:
        types[sparse.values.name] = helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
    return types | {value.name: value.type for value in graph.input if value.type.WhichOneof("value")}


def dims_of(declared: TypeProto) -> Dims | None:
    """Each dimension as a size, a name or None; None if even the rank is open."""
    if not declared.tensor_type.HasField("shape"):
        return None
    dims = declared.tensor_type.shape.dim
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None for dim in dims
    ]


def derived_declarations(model: onnx.ModelProto) -> Iterator[ValueInfoProto]:
    """All declarations but those of the model's inputs: what follows from them, and may be out of date."""
    for body in all_bodies(model):
        yield from body.value_info
        if isinstance(body, GraphProto):
            yield from body.output
            if body is not model.graph:
                yield from body.input


def forget_sizes(model: onnx.ModelProto) -> None:
    """Keep only the ranks of derived declarations. Exporters often leave the sizes of their example input there."""
    for value in derived_declarations(model):
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_value")
