"""Runs ONNX's own inference of types and shapes, and its full check."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from encircle.errors import InvalidModelError
from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.editing import sort_nodes
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import (
    DEFAULT_DOMAINS,
    all_bodies,
    all_graphs,
    all_tensors,
    captured_names,
    default_opset,
    label,
)

FALLBACK_OPSET = 13  # A model made only of other domains gets this opset for the nodes that a rewrite adds.
SHAPE_BYTES = 1024  # A larger tensor does not decide a shape.
Dims = list[int | str | None]
# An annotator declares the shapes that it knows beyond ONNX's inference, and drops the branches that cannot run.
Annotator = Callable[[Model], None]


def weightless(model: Model, *, need_data: bool = True) -> onnx.ModelProto:
    """Return a copy for ONNX's own tools: sorted, with all data that may decide a shape, and without the rest.

    Without `need_data`, external tensors stay as they are, even the smallest.
    """
    light = model.edit().proto
    for name, tensor in all_tensors(light):
        size = tensor_storage.byte_size(tensor)
        if size > SHAPE_BYTES and tensor.data_type not in (TensorProto.INT64, TensorProto.STRING):
            if need_data or not tensor_storage.on_disk(tensor):
                tensor_storage.point_to(tensor, tensor_storage.EMBEDDED, 0, size)
        elif tensor_storage.on_disk(tensor) and (need_data or tensor_storage.external_location(tensor) is None):
            model.load(tensor, name)
    tidy(light)
    return light


def inferred(model: Model, *, need_data: bool = True) -> onnx.ModelProto:
    """Return a copy without weights, in which each graph declares all that is known of its tensors."""
    light = weightless(model, need_data=need_data)
    with onnx_rules():
        return onnx.shape_inference.infer_shapes(light, data_prop=True)


def all_types(model: Model) -> dict[str, TypeProto]:
    """Return the known types in all graphs of a model whose names are unique."""
    graphs = reversed(all_graphs(inferred(model).graph))
    return {name: declared for graph in graphs for name, declared in declared_types(graph).items()}


@contextmanager
def onnx_rules() -> Iterator[None]:
    """Turn the complaints of ONNX's own tools into a refusal."""
    try:
        yield
    except (InferenceError, ValidationError, DecodeError, RuntimeError, ValueError, IndexError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InvalidModelError(f"the model breaks ONNX's rules: {first_line}") from error


def tidy(model: onnx.ModelProto) -> None:
    """Mend what runtimes forgive and ONNX's own tools do not."""
    sort_nodes(model.graph)
    for entry in (*model.opset_import, *(entry for function in model.functions for entry in function.opset_import)):
        if entry.domain and entry.domain in DEFAULT_DOMAINS:
            entry.domain = ""
    if all(entry.domain for entry in model.opset_import):
        model.opset_import.add(domain="", version=FALLBACK_OPSET)
    opset = default_opset(model)
    for body in all_bodies(model):
        body.name = body.name or "graph"
        for node in body.node:
            if node.domain and node.domain in DEFAULT_DOMAINS:
                node.domain = ""
            _spell_out_defaults(node, opset)
    for value in (*model.graph.input, *derived_declarations(model)):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.ClearField("dim_value")


def _spell_out_defaults(node: NodeProto, opset: int) -> None:
    """Give the node its default attributes, which ONNX forgets where it infers shapes through a function body."""
    schema = schema_of(node, opset)
    if schema and not schema.has_type_and_shape_inference_function:
        given = {attribute.name for attribute in node.attribute}
        defaults = (attribute.default_value for name, attribute in schema.attributes.items() if name not in given)
        node.attribute.extend(default for default in defaults if default.name)


def schema_of(node: NodeProto, opset: int) -> onnx.defs.OpSchema | None:
    """Return the node's schema, or None for an operator outside the default domain or unknown to ONNX."""
    return _schema(node.op_type, opset) if node.domain in DEFAULT_DOMAINS else None


@cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, max(0, min(opset, onnx.defs.onnx_opset_version())))
    except onnx.defs.SchemaError:
        return None


def types_of(schema: onnx.defs.OpSchema, parameter: onnx.defs.OpSchema.FormalParameter) -> set[str]:
    """Return the types, such as "tensor(int32)", of an input or output. `parameter.types` would raise in onnx 1.20."""
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return set(constraints.get(parameter.type_str, [parameter.type_str]))


def allowed_types(schema: onnx.defs.OpSchema, position: int, *, of_output: bool = False) -> set[str]:
    """Return the types of the input or output at `position`. The last parameter stands for all after it."""
    parameters = schema.outputs if of_output else schema.inputs
    return types_of(schema, parameters[min(position, len(parameters) - 1)]) if parameters else set()


def declared_types(graph: GraphProto) -> dict[str, TypeProto]:
    """Return the types of the graph's own tensors, as far as it declares them."""
    types = {value.name: value.type for value in (*graph.value_info, *graph.output) if value.type.WhichOneof("value")}
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    for sparse in graph.sparse_initializer:
        types[sparse.values.name] = helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
    return types | {value.name: value.type for value in graph.input if value.type.WhichOneof("value")}


def dims_of(declared: TypeProto) -> Dims | None:
    """Return each dimension as a size, a name or None. Return None if even the rank is unknown."""
    if not declared.tensor_type.HasField("shape"):
        return None
    dims = declared.tensor_type.shape.dim
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None for dim in dims
    ]


def is_static(declared: TypeProto) -> bool:
    dims = dims_of(declared)
    return dims is not None and all(isinstance(dim, int) for dim in dims)


def derived_declarations(model: onnx.ModelProto) -> Iterator[ValueInfoProto]:
    """Yield all declarations but those of the model's inputs, from which they follow. They may be out of date."""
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
                value.type.tensor_type.shape.SetInParent()  # The checker wants a rank, though runtimes do without.
        onnx.checker.check_model(light)
