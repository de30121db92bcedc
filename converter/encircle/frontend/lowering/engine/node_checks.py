"""Checks a node against its operator's definition, and decides whether a failure is the model's fault or ours."""

import functools
import inspect
import logging
import typing
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema

from encircle.errors import (
    ConversionError,
    ImpossibleNodeError,
    InvalidModelError,
    UnsupportedError,
    bug,
    invalid_unless,
    unsupported_unless,
)
from encircle.frontend.lowering.engine.branch_joining import Item
from encircle.frontend.lowering.tensors import declared_type, working_type
from encircle.frontend.onnx.node_order import ordered_nodes
from encircle.frontend.onnx.shape_inference import SHAPE_BYTES, refuse_dangling_names, schema_of, types_of
from encircle.frontend.onnx.walk import all_graphs, is_op, subgraphs
from encircle.ir import DType, Origin, Value

logger = logging.getLogger("encircle")
_NEEDS_NO_WITNESS = ("Gather", "Reshape", "Transpose")
"""ONNX's inference does not check indices, element counts or the length of `perm`. These lowerings check just that."""
_FLAGS = frozenset({
    "align_corners", "allowzero", "antialias", "ceil_mode", "center_point_box", "count_include_pad", "exclude_outside",
    "exclusive", "fmod", "input_forget", "interleaved", "inverse", "is_causal", "keepdims", "largest", "new_axis",
    "noop_with_empty_axes", "onesided", "periodic", "reverse", "select_last_index", "sorted", "storage_order", "upper",
})  # fmt: skip
"""These attributes are booleans. Runtimes disagree on what any number but 0 and 1 means."""


def blame(error: Exception, node: NodeProto, opset: int, inputs: Sequence[Item], in_subgraph: bool) -> ConversionError:
    """Return the refusal for `error`, which the lowering of `node` raised.

    ONNX's inference decides whose fault it is.
    """
    origin = origin_of(node)
    if isinstance(error, MemoryError):
        return UnsupportedError("it needs more memory than there is", node=origin)
    if isinstance(error, OverflowError):
        return UnsupportedError(f"a number is out of range: {error}", node=origin)
    if not isinstance(error, ConversionError):
        logger.debug("the lowering of %s raised", origin, exc_info=error)
        objection = _objection(node, opset, inputs)
        return ImpossibleNodeError(objection, node=origin) if objection else bug(error, origin)
    error.nodes.insert(0, origin)
    if not isinstance(error, InvalidModelError):
        return error
    if is_op(node, "If"):
        is_proven = isinstance(error, ImpossibleNodeError)
    else:  # A loop is never proven to fail, which is right: its body may never run.
        is_proven = in_subgraph and (is_op(node, *_NEEDS_NO_WITNESS) or bool(_objection(node, opset, inputs)))
    refusal = ImpossibleNodeError(error.reason) if is_proven else InvalidModelError(error.reason)
    refusal.nodes = error.nodes
    return refusal


def _objection(node: NodeProto, opset: int, inputs: Sequence[Item]) -> str:
    """Return what ONNX finds wrong with the node on these inputs, or "" if it finds nothing or cannot judge."""
    # Exporters use operators before the opset that brings them.
    schema = schema_of(node, opset) or schema_of(node, onnx.defs.onnx_opset_version())
    given = {name: item for name, item in zip(node.input, inputs, strict=False) if name}
    if schema is None or subgraphs(node):
        return ""
    if len(given) < schema.min_input or any(node.input[schema.max_input :]):
        return f"the operator cannot take {len(given)} inputs"
    tensors = {name: item for name, item in given.items() if isinstance(item, Value)}
    if len(tensors) < len(given):
        takes_sequences = any("seq(" in kind for parameter in schema.inputs for kind in types_of(schema, parameter))
        return "" if takes_sequences else "the operator takes only tensors"
    types = {name: _type_of(value) for name, value in tensors.items()}
    data = {name: numpy_helper.from_array(value.array) for name, value in tensors.items() if _is_short_constant(value)}
    try:
        onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except onnx.shape_inference.InferenceError as error:
        reason = str(error).strip().partition("\n")[0].rpartition("Error] ")[2]
        return f"{reason} (its inputs are {', '.join(map(str, tensors.values()))})"
    except (onnx.checker.ValidationError, ValueError, IndexError, RuntimeError):
        pass  # These concern types, of which runtimes take more than ONNX lists, or are faults of the inference.
    return ""


def _type_of(value: Value) -> TypeProto:
    sizes = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), sizes)


def _is_short_constant(value: Value) -> bool:
    return value.constant is not None and value.is_constant and value.constant.nbytes <= SHAPE_BYTES


class _Definition(NamedTuple):
    """Holds what is checked at every node, copied out of the schema, which is slow to query."""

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
        ordered_nodes(inner)  # This refuses cycles.
    for node in (node for each in graphs for node in each.node):
        try:
            _check_node(node, opset)
        except (InvalidModelError, UnsupportedError) as error:
            error.nodes.insert(0, str(origin_of(node)))
            raise


def _check_node(node: NodeProto, opset: int) -> None:
    """Refuse missing or surplus inputs and attributes, and attributes of the wrong type."""
    schema = schema_of(node, opset)
    if schema is None:
        return
    definition, inputs = _definition(schema), node.input[:]
    for index, name in definition.required_inputs.items():
        invalid_unless(index < len(inputs) and inputs[index], "its input '{}' is missing", name)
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
        count = len(graph.output) - (1 if node.op_type == "Loop" else 0)  # A Loop's body first gives its condition.
        invalid_unless(count == len(node.output), "it has {} outputs, and its subgraph {}", len(node.output), count)


@functools.cache
def _definition(schema: OpSchema) -> _Definition:
    optional = OpSchema.FormalParameterOption.Optional
    required = {
        index: parameter.name
        for index, parameter in enumerate(schema.inputs[: schema.min_input])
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
    for index, item in enumerate(inputs if parameters else ()):
        name, types = parameters[min(index, len(parameters) - 1)]  # A variadic last parameter covers the rest.
        if item is not None and (item.dtype if isinstance(item, Value) else list) not in types:
            raise InvalidModelError(f"its input '{name}' cannot be {item if isinstance(item, Value) else 'a sequence'}")


@functools.cache
def _parameters(schema: OpSchema) -> list[tuple[str, set[DType | type]]]:
    """Return each input's name and types. Exporters often use a type that only a later opset allows, so those count."""
    newest = onnx.defs.get_schema(schema.name)
    later = {parameter.name: types_of(newest, parameter) for parameter in newest.inputs}
    return [
        (parameter.name, set(map(_item_type, types_of(schema, parameter).union(later.get(parameter.name, ())))))
        for parameter in schema.inputs
    ]


@functools.cache
def _item_type(spelling: str) -> DType | type:
    """Return the element type, or `list`, to which a type such as `optional(tensor(float))` is lowered."""
    if "seq(" in spelling or "map(" in spelling:
        return list
    name = spelling.rpartition("(")[2].rstrip(")")
    return working_type(declared_type(onnx.TensorProto.DataType.Value(name.upper())))


def check_call(function: Callable[..., Any], inputs: Sequence[object], attributes: Mapping[str, object]) -> None:
    """Check a node that ONNX does not define against the signature of its lowering, which serves as the definition."""
    remaining, parameters = list(inputs), _signature(function).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        unknown = attributes.keys() - parameters.keys()
        unsupported_unless(not unknown, f"attribute '{min(unknown, default='')}' is not supported")
    for name, parameter in list(parameters.items())[1:]:
        wanted, required = parameter.annotation, parameter.default is parameter.empty
        if parameter.kind is parameter.KEYWORD_ONLY and name != "node":
            invalid_unless(name in attributes or not required, "its attribute '{}' is missing", name)
            fits = name not in attributes or _is_of(attributes[name], wanted)
            invalid_unless(fits, "attribute '{}' has the wrong type", name)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            invalid_unless(all(_is_of(item, wanted) for item in remaining), "an input is missing or no tensor")
            remaining = []
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            invalid_unless(name not in attributes, "'{}' is an input, not an attribute", name)
            given = remaining.pop(0) if remaining else None
            invalid_unless(_is_of(given, wanted), "its input '{}' is {}", name, "no tensor" if given else "missing")
    unsupported_unless(not remaining, f"inputs after the first {len(inputs) - len(remaining)} are not supported")


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


def _is_of(given: object, wanted: Any) -> bool:
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if origin in (UnionType, typing.Union):
        return any(_is_of(given, option) for option in arguments)
    if origin in (tuple, Sequence):
        return isinstance(given, tuple) and all(isinstance(item, arguments[0]) for item in given)
    return isinstance(given, wanted) if wanted in (Value, int, float, str, type(None)) else True
