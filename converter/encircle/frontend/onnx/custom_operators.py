"""Applies `--define` and `--keep-custom`, which say what to do with operators of other domains."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from flatbuffers import flexbuffers
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TypeProto, helper, numpy_helper

from encircle.errors import InvalidModelError, OptionError, UnsupportedError
from encircle.frontend.onnx import tensor_storage
from encircle.frontend.onnx.editing import assign, keep
from encircle.frontend.onnx.functions import callee, changed_operators, functions_of
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.reading import check_tensors, read
from encircle.frontend.onnx.shape_inference import declared_types, dims_of
from encircle.frontend.onnx.walk import (
    ATEN_NAMING,
    CUSTOM_DOMAIN,
    Body,
    all_graphs,
    all_nodes,
    default_opset,
    label,
    qualified_type,
    require_name,
)
from encircle.options import Definition

MAX_TENSOR_BYTES = 1 << 20
MAX_TEXT_BYTES = 1 << 20
MAX_TEXT_DEPTH = 100
"""Brackets may nest this deep. ONNX's parser recurses for each, and has no limit of its own."""


def mark_custom(model: Model, op_types: Sequence[str], sizes: Mapping[str, int]) -> None:
    """Move the nodes of `op_types` to `CUSTOM_DOMAIN`, with their options and declared results as attributes.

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
        raise UnsupportedError(
            f"--keep-custom needs the type and shape of '{name}' in the value_info", node=label(node)
        )
    shape = [sizes.get(dim) if isinstance(dim, str) else dim for dim in dims]
    return helper.make_tensor_type_proto(declared.tensor_type.elem_type, shape)


def _options(model: Model, node: NodeProto) -> bytes:
    """Return the node's attributes as a flexbuffer map, in which a tensor is nested vectors."""
    attributes = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                value = value.decode(errors="replace")
            case AttributeProto.STRINGS:
                value = [text.decode(errors="replace") for text in value]
            case AttributeProto.TENSOR if tensor_storage.byte_size(value) <= MAX_TENSOR_BYTES:
                value = model.array(value).tolist()
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
                pass
            case _:
                raise UnsupportedError(
                    f"a custom operator cannot hold its attribute '{attribute.name}'", node=label(node)
                )
        if node.op_type != "ATen" or attribute.name not in ATEN_NAMING:
            attributes[attribute.name] = value
    try:
        return bytes(flexbuffers.Dumps(attributes))
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"its attributes do not fit a flexbuffer: {error}", node=label(node)) from error


def add_definitions(model: ModelProto, definitions: Sequence[Definition]) -> None:
    """Add the functions in `definitions` to `model`. They replace its own functions and encircle's lowerings."""
    given = {(each.domain, each.name, each.overload): each for source in definitions for each in _functions(source)}
    for node in all_nodes(model.graph):
        domain, _, name = qualified_type(node).rpartition("::")
        if domain == "ATen" and (domain, name, "") in given:
            node.domain, node.op_type = domain, name
            keep(node.attribute, lambda attribute: attribute.name not in ATEN_NAMING)
    bodies: list[Body] = [model.graph, *(functions_of(model) | given).values()]
    calls = [node for body in bodies for node in all_nodes(body) if callee(node) in given]
    if not calls:
        names = ", ".join(f"{domain}::{name}" for domain, name, _ in list(given)[:5])
        raise OptionError(f"--define: the model uses none of the functions that are given: {names}")
    for call in calls:
        _check_call(call, given[callee(call)], model)
    keep(model.functions, lambda function: (function.domain, function.name, function.overload) not in given)
    model.functions.extend(given[key] for key in dict.fromkeys(map(callee, calls)))


def _check_call(call: onnx.NodeProto, function: FunctionProto, model: ModelProto) -> None:
    """Refuse a call with an attribute that the function would silently drop, or a function for another opset."""
    taken = {*function.attribute, *(attribute.name for attribute in function.attribute_proto)}
    if unknown := {attribute.name for attribute in call.attribute} - taken:
        raise OptionError(f"--define: function '{function.name}' lacks the attribute '{min(unknown)}' of {label(call)}")
    if changed := changed_operators(function, model):
        opset = default_opset(model)
        raise OptionError(f"--define: write '{function.name}' for opset {opset}, in which {changed[0]} differs")


def _functions(source: Definition) -> Sequence[FunctionProto]:
    try:
        if isinstance(source, FunctionProto | ModelProto):
            model = Model(source if isinstance(source, ModelProto) else ModelProto(functions=[source]))
        elif isinstance(source, Message):
            raise InvalidModelError(f"a {type(source).__name__} is no function and no model")
        else:
            model = read(source) if Path(source).suffix == ".onnx" else Model(_parsed(Path(source)))
        check_tensors(model)
        functions = model.loaded().functions
    except InvalidModelError as error:
        raise OptionError(f"--define: {error}") from error
    if not functions:
        raise OptionError(f"--define: {model.path or 'what was given'} holds no function")
    return functions


def _parsed(path: Path) -> ModelProto:
    """Parse a file in ONNX's text syntax, which holds a model with functions or functions alone."""
    with tensor_storage.reading(path):
        if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
            raise InvalidModelError(f"{path} is no file of at most {MAX_TEXT_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8", errors="replace")
    if _depth(text) > MAX_TEXT_DEPTH:
        raise InvalidModelError(f"{path} nests brackets more than {MAX_TEXT_DEPTH} deep")
    is_model = "ir_version" in text
    try:
        # The parser takes several functions only behind a graph. It stays on the first line, so that lines count right.
        return onnx.parser.parse_model(text if is_model else f"nothing () => () {{}} {text}")
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError, DecodeError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        reason = " ".join(line for line in detail.splitlines() if not line.startswith("Error context"))
        raise InvalidModelError(f"{path} is not in ONNX's text syntax: {reason[:200]}") from error


def _depth(text: str) -> int:
    brackets = re.sub(r'"(?:[^"\\]|\\.)*"|#.*|[^(){}"#]+', "", text)
    return max(itertools.accumulate(1 if letter in "({" else -1 for letter in brackets), default=0)
