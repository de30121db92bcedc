"""Holds a node against ONNX's definition of its operator, so that a lowering can rely on it."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import onnx
from onnx import AttributeProto, NodeProto
from onnx.defs import OpSchema

from encircle.errors import InvalidModelError
from encircle.ir.graph import Value
from encircle.ir.operators.table import expect
from encircle.lowering.paths import Item
from encircle.lowering.tensors import declared_type, working_type
from encircle.onnx_tools.infer import allowed_types, schema_of

logger = logging.getLogger("encircle")
_MOST_SHOWN = 8
_FLAGS = frozenset({
    "align_corners", "allowzero", "antialias", "ceil_mode", "center_point_box", "count_include_pad", "exclude_outside",
    "exclusive", "fmod", "input_forget", "interleaved", "inverse", "is_causal", "keepdims", "largest", "new_axis",
    "noop_with_empty_axes", "onesided", "periodic", "reverse", "select_last_index", "sorted", "storage_order", "upper",
})  # fmt: skip
"""Runtimes differ on whether 2 means true here."""


class _Definition(NamedTuple):
    """What is checked at every node, copied out of the schema, which is slow to ask."""

    required_inputs: dict[int, str]
    most_inputs: int
    most_outputs: int
    attribute_types: dict[str, int]
    required_attributes: frozenset[str]


def check_node(node: NodeProto, opset: int) -> None:
    """Refuse missing or surplus inputs and attributes, and attributes of the wrong type."""
    schema = schema_of(node, opset)
    if schema is None:
        return
    definition, inputs = _definition(schema), node.input
    for place, name in definition.required_inputs.items():
        expect(place < len(inputs) and inputs[place], "its input '{}' is missing", name)
    for what, names, most in (
        ("inputs", inputs, definition.most_inputs),
        ("outputs", node.output, definition.most_outputs),
    ):
        if len(names) > most and any(names[most:]):
            raise InvalidModelError(f"it has {len(names)} {what}, and opset {opset} allows {most}")
    given = {attribute.name: attribute for attribute in node.attribute}
    for name, attribute in given.items():
        wanted = definition.attribute_types.get(name)
        expect(wanted, "the operator has no attribute '{}' in opset {}", name, opset)
        if wanted and attribute.type != wanted:
            found_name, wanted_name = map(AttributeProto.AttributeType.Name, (attribute.type, wanted))
            raise InvalidModelError(f"attribute '{name}' has type {found_name}, not {wanted_name}")
        expect(name not in _FLAGS or attribute.i in (0, 1), "attribute '{}' is {}, not 0 or 1", name, attribute.i)
    if missing := definition.required_attributes - given.keys():
        raise InvalidModelError(f"its attribute '{min(missing)}' is missing")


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
        schema.max_input,
        schema.max_output,
        {name: int(attribute.type) for name, attribute in attributes.items()},
        frozenset(name for name, attribute in attributes.items() if attribute.required),
    )


def misfit(node: NodeProto, opset: int, inputs: Sequence[Item], error: Exception) -> str:
    """Why a lowering failed with `error`, in the model's terms rather than Python's."""
    logger.debug("the lowering of %s raised %r", node.op_type, error)
    schema = schema_of(node, opset)
    if schema and (complaint := _wrong_type(schema, inputs)):
        return complaint
    shown = [_show_input(item) for item in inputs[:_MOST_SHOWN]] + list(map(_show_attribute, node.attribute))
    fault = "a number is out of range" if isinstance(error, ArithmeticError) else "ranks, sizes or values do not fit"
    return f"{fault} among its inputs and attributes: {', '.join(shown)}"


def _wrong_type(schema: OpSchema, inputs: Sequence[Item]) -> str | None:
    codes = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items() if code}
    for place, item in enumerate(inputs):
        allowed = allowed_types(schema.inputs, place)
        if isinstance(item, Value):
            fits = item.dtype in [working_type(declared_type(codes[name])) for name in allowed & codes.keys()]
        else:
            fits = item is None or bool(allowed - codes.keys())
        if allowed and not fits:
            name = schema.inputs[min(place, len(schema.inputs) - 1)].name
            return f"its input '{name}' cannot be {_show_input(item)}"
    return None


def _show_input(item: Item) -> str:
    if not isinstance(item, Value):
        return "none" if item is None else "a sequence"
    is_short = item.is_constant and item.constant and item.constant.nbytes <= _MOST_SHOWN * item.dtype.itemsize
    return f"{item} = {item.array.tolist()}" if is_short else str(item)


def _show_attribute(attribute: AttributeProto) -> str:
    match attribute.type:
        case AttributeProto.INT:
            return f"{attribute.name}={attribute.i}"
        case AttributeProto.FLOAT:
            return f"{attribute.name}={attribute.f:g}"
        case AttributeProto.STRING:
            return f"{attribute.name}={attribute.s.decode(errors='replace')!r}"
        case AttributeProto.INTS if len(attribute.ints) <= _MOST_SHOWN:
            return f"{attribute.name}={list(attribute.ints)}"
    return attribute.name
