"""`--define`: ONNX functions from the user, which say what operators of other domains compute."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import FunctionProto, ModelProto

from encircle.errors import InvalidModelError, OptionError
from encircle.onnx_tools.files import storage
from encircle.onnx_tools.files.read import check_tensors, read
from encircle.onnx_tools.graph.edit import keep
from encircle.onnx_tools.graph.functions import Definition, callee, changed_operators, functions_of
from encircle.onnx_tools.graph.walk import ATEN_NAMING, Body, all_nodes, default_opset, label, qualified_type
from encircle.onnx_tools.model import Model

MAX_TEXT_BYTES = 1 << 20
MAX_TEXT_DEPTH = 100
"""Of brackets. ONNX's parser calls itself for each, and has no limit of its own."""


def add_definitions(model: ModelProto, definitions: Sequence[Definition]) -> None:
    """Make them functions of `model`. They take the place of its own functions, and of encircle's lowerings."""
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
    """An attribute that the function does not take would be dropped without a word."""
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
    """ONNX's text syntax: a model with functions, or functions alone."""
    with storage.reading(path):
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
