"""Holds a node against ONNX's definition of its operator, so that a lowering can rely on it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx
from onnx import AttributeProto, GraphProto, NodeProto
from onnx.defs import OpSchema

from encircle.errors import InvalidModelError, UnsupportedError, invalid_unless
from encircle.ir.dtypes import DType
from encircle.ir.graph import Origin, Value
from encircle.lowering.branch_joining import Item
from encircle.lowering.tensors import declared_type, working_type
from encircle.onnx_tools.graph.infer import schema_of, types_of
from encircle.onnx_tools.graph.node_order import ordered_nodes
from encircle.onnx_tools.graph.validity import refuse_dangling_names
from encircle.onnx_tools.graph.walk import all_graphs, subgraphs

_FLAGS = frozenset({
    "align_corners", "allowzero", "antialias", "ceil_mode", "center_point_box", "count_include_pad", "exclude_outside",
    "exclusive", "fmod", "input_forget", "interleaved", "inverse", "is_causal", "keepdims", "largest", "new_axis",
    "noop_with_empty_axes", "onesided", "periodic", "reverse", "select_last_index", "sorted", "storage_order", "upper",
})  # fmt: skip
"""Attributes that mean yes or no. Runtimes disagree on what any number but 0 and 1 means."""


class _Definition(NamedTuple):
    """What is checked at every node, copied out of the schema, which is slow to ask."""

    required_inputs: dict[int, str]
    is_variadic: bool
    most_inputs: int
    most_outputs: int
    attribute_types: dict[str, int]
    required_attributes: frozenset[str]


def origin_of(node: NodeProto) -> Origin:
    return Origin(node.op_type, node.name, next(filter(None, node.output[:]), ""))


def check_graph(graph: GraphProto, opset: int) -> None:
    """Refuse what is wrong whatever the inputs are. This comes first, so that no branch is dropped for it."""
    refuse_dangling_names(graph)
    graphs = all_graphs(graph)
    for inner in graphs[1:]:
        ordered_nodes(inner)  # refuses cycles
    for node in (node for each in graphs for node in each.node):
        try:
            _check_node(node, opset)
        except (InvalidModelError, UnsupportedError) as error:
            raise type(error)(f"{origin_of(node)}: {error}") from error


def _check_node(node: NodeProto, opset: int) -> None:
    """Refuse missing or surplus inputs and attributes, and attributes of the wrong type."""
    schema = schema_of(node, opset)
    if schema is None:
        return
    definition, inputs = _definition(schema), node.input[:]
    for place, name in definition.required_inputs.items():
        invalid_unless(place < len(inputs) and inputs[place], "its input '{}' is missing", name)
    invalid_unless(not definition.is_variadic or all(inputs[len(schema.inputs) - 1 :]), "one of its inputs has no name")
    for what, names, most in (
        ("inputs", inputs, definition.most_inputs),
        ("outputs", node.output, definition.most_outputs),
    ):
        if len(names) > most and any(names[most:]):
            raise InvalidModelError(f"it has {len(names)} {what}, and opset {opset} allows {most}")
    given = {attribute.name: attribute for attribute in node.attribute[:]}
    for name, attribute in given.items():
        wanted = definition.attribute_types.get(name)
        invalid_unless(wanted, "the operator has no attribute '{}' in opset {}", name, opset)
        if wanted and attribute.type != wanted:
            found_name, wanted_name = map(AttributeProto.AttributeType.Name, (attribute.type, wanted))
            raise InvalidModelError(f"attribute '{name}' has type {found_name}, not {wanted_name}")
        if name in _FLAGS and attribute.i not in (0, 1):
            raise UnsupportedError(f"attribute '{name}' is {attribute.i}, not 0 or 1")
    if missing := definition.required_attributes - given.keys():
        raise InvalidModelError(f"its attribute '{min(missing)}' is missing")
    for graph in subgraphs(node) if given else ():
        count = len(graph.output) - (node.op_type == "Loop")  # a Loop's body first gives its condition
        invalid_unless(count == len(node.output), "it has {} outputs, and its subgraph {}", len(node.output), count)


@functools.cache
def _definition(schema: OpSchema) -> _Definition:
    optional = OpSchema.FormalParameterOption.Optional
    required = {
        place: parameter.name
        for place, parameter in enumerate(schema.inputs[: schema.min_input])
        if parameter.option != optional
    }
    attributes = schema.attributes
    return _Definition(
        required,
        any(parameter.option == OpSchema.FormalParameterOption.Variadic for parameter in schema.inputs),
        schema.max_input,
        schema.max_output,
        {name: attribute.type.value for name, attribute in attributes.items()},  # type: ignore[attr-defined]
        frozenset(name for name, attribute in attributes.items() if attribute.required),
    )


def check_types(node: NodeProto, opset: int, inputs: Sequence[Item]) -> None:
    """Refuse an input of a type that the operator does not take."""
    schema = schema_of(node, opset)
    parameters = _parameters(schema) if schema else ()
    for place, item in enumerate(inputs if parameters else ()):
        name, types = parameters[min(place, len(parameters) - 1)]  # a variadic last parameter covers the rest
        if item is not None and (item.dtype if isinstance(item, Value) else list) not in types:
            raise InvalidModelError(f"its input '{name}' cannot be {item if isinstance(item, Value) else 'a sequence'}")


@functools.cache
def _parameters(schema: OpSchema) -> list[tuple[str, set[DType | type]]]:
    """Each input's name and types. Exporters often use a type that only a later opset allows, so those count too."""
    newest = onnx.defs.get_schema(schema.name)
    later = {parameter.name: types_of(newest, parameter) for parameter in newest.inputs}
    return [
        (parameter.name, set(map(_item_type, types_of(schema, parameter).union(later.get(parameter.name, ())))))
        for parameter in schema.inputs
    ]


@functools.cache
def _item_type(spelling: str) -> DType | type:
    """What stands for a type such as `optional(tensor(float))` while lowering."""
    if "seq(" in spelling or "map(" in spelling:
        return list
    name = spelling.rpartition("(")[2].rstrip(")")
    return working_type(declared_type(onnx.TensorProto.DataType.Value(name.upper())))
