"""Checks and inlines a model's local functions."""

from collections.abc import Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import zip_longest

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from encircle.errors import InvalidModelError, UnsupportedError
from encircle.frontend.onnx.editing import Names, assign, keep, rename
from encircle.frontend.onnx.shape_inference import schema_of
from encircle.frontend.onnx.walk import (
    DEFAULT_DOMAINS,
    all_graphs,
    all_nodes,
    captured_names,
    default_opset,
    defined_names,
    label,
    subgraphs,
)

MAX_INLINED_NODES = 300_000
MAX_INLINED_BYTES = 128 << 20
MAX_CALL_DEPTH = 64
FunctionId = tuple[str, str, str]
"""A function is identified by its domain, name and overload."""


def callee(node: NodeProto) -> FunctionId:
    return node.domain, node.op_type, node.overload


def functions_of(model: ModelProto) -> dict[FunctionId, FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def check_calls(model: ModelProto) -> None:
    """Refuse functions that call themselves, or that a few bytes of calls would blow up past the limits."""
    calls = {key: list(map(callee, all_nodes(function))) for key, function in functions_of(model).items()}
    try:
        callees_first = [key for key in TopologicalSorter(calls).static_order() if key in calls]
    except CycleError as error:
        raise InvalidModelError(f"function '{error.args[1][0][1]}' calls itself") from error
    sizes: dict[FunctionId, int] = {}
    depths: dict[FunctionId, int] = {}
    for key in callees_first:
        sizes[key] = sum(sizes.get(called, 1) for called in calls[key])
        depths[key] = 1 + max((depths.get(called, 0) for called in calls[key]), default=0)
        if depths[key] > MAX_CALL_DEPTH:
            raise UnsupportedError(f"function '{key[1]}' nests calls more than {MAX_CALL_DEPTH} deep")
    if sum(sizes.get(callee(node), 0) for node in all_nodes(model.graph)) > MAX_INLINED_NODES:
        raise UnsupportedError(f"the model's functions expand to more than {MAX_INLINED_NODES:,} nodes")


def inline_functions(model: ModelProto, spared: Collection[str] = ()) -> None:
    """Replace each call by the function's nodes. ONNX's own inliner will not do: it loses the defaults of attributes.

    A function stays if its operators mean something else at the model's opset, or if `spared` has its `domain::Name`.
    """
    check_calls(model)
    functions = {
        key: function
        for key, function in functions_of(model).items()
        if f"{function.domain}::{function.name}" not in spared and not changed_operators(function, model)
    }
    domains = {entry.domain for entry in model.opset_import}.union(DEFAULT_DOMAINS)
    for entry in (entry for function in functions.values() for entry in function.opset_import):
        if entry.domain not in domains:
            domains.add(entry.domain)
            model.opset_import.append(entry)
    _Inliner(functions, Names(model)).inline(model.graph)
    if len(functions) == len(model.functions):
        model.ClearField("functions")


def bind_attributes(body: GraphProto, function: FunctionProto, call: NodeProto) -> None:
    """Replace each attribute reference in `body`, a copy of the function's nodes, by its value in `call`."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    for node in all_nodes(body):
        if any(attribute.ref_attr_name for attribute in node.attribute):
            keep(node.attribute, lambda attribute: not attribute.ref_attr_name or attribute.ref_attr_name in given)
            for attribute in node.attribute:
                if attribute.ref_attr_name:
                    name = attribute.name
                    attribute.CopyFrom(given[attribute.ref_attr_name])
                    attribute.name = name


def changed_operators(function: FunctionProto, model: ModelProto) -> list[str]:
    """Return the function's operators whose definition differs between its opset and the model's."""
    own, wanted = default_opset(function), default_opset(model)

    def version(node: NodeProto, opset: int) -> int | None:
        schema = schema_of(node, opset)
        return schema.since_version if schema else None

    return [node.op_type for node in all_nodes(function) if version(node, own) != version(node, wanted)]


class _Inliner:
    """Inlines calls and counts the bytes that it copies, which are known only once a call's attributes are bound."""

    def __init__(self, functions: Mapping[FunctionId, FunctionProto], names: Names) -> None:
        self.functions, self.names, self.copied = functions, names, 0

    def inline(self, graph: GraphProto) -> None:
        assign(graph.node, self._expanded(graph))

    def _expanded(self, graph: GraphProto) -> Iterator[NodeProto]:
        for node in graph.node:
            if function := self.functions.get(callee(node)):
                body = _instance(function, node, self.names)
                self.copied += body.ByteSize()
                if self.copied > MAX_INLINED_BYTES:
                    raise UnsupportedError(f"the model's functions expand to more than {MAX_INLINED_BYTES >> 20} MiB")
                yield from self._expanded(body)
            else:
                for inner in subgraphs(node):
                    self.inline(inner)
                yield node


def _instance(function: FunctionProto, call: NodeProto, names: Names) -> GraphProto:
    """Return a copy of the function's nodes, wired to the inputs and outputs of `call`."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise InvalidModelError(f"{label(call)} has more inputs or outputs than its function")
    body = GraphProto(node=function.node)
    if outside := set(captured_names(body)).difference(function.input):
        raise InvalidModelError(f"nothing gives tensor '{min(outside)}' in function '{function.name}'")
    prefix = call.name or function.name
    wiring = dict(zip_longest(function.input, call.input, fillvalue=""))
    copies = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and wiring.setdefault(formal, actual) != actual:
            copies.append(helper.make_node("Identity", [wiring[formal]], [actual]))
    for name in sorted({name for graph in all_graphs(body) for name in defined_names(graph)} - wiring.keys()):
        wiring[name] = names.fresh(f"{prefix}/{name}")
    rename(body, wiring)
    for node in body.node:
        node.name = node.name and names.fresh(f"{prefix}/{node.name}")
    bind_attributes(body, function, call)
    body.node.extend(copies)
    return body
