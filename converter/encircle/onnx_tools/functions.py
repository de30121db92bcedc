"""Model-local functions."""

from graphlib import CycleError, TopologicalSorter

from onnx import FunctionProto, ModelProto, NodeProto

from encircle.errors import InvalidModelError, UnsupportedError
from encircle.onnx_tools.infer import onnx_rules, schema_of, tidy
from encircle.onnx_tools.model import Model
from encircle.onnx_tools.walk import DEFAULT_DOMAINS, Body, default_opset, nested_graphs

MAX_INLINED_NODES = 1_000_000
MAX_CALL_DEPTH = 64
FunctionId = tuple[str, str, str]


def callee(node: NodeProto) -> FunctionId:
    return node.domain, node.op_type, node.overload


def functions_of(model: ModelProto) -> dict[FunctionId, FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def all_nodes(body: Body) -> list[NodeProto]:
    return [*body.node, *(node for graph in nested_graphs(body) for node in graph.node)]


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


def inline_functions(model: Model) -> None:
    """Replace each call by the function's nodes. A function stays if its operators mean something else in the model."""
    from onnx import inliner

    check_calls(model.proto)
    tidy(model.proto)
    for function in model.proto.functions:
        _adopt_opset(function, model.proto)
    with onnx_rules():
        model.proto = inliner.inline_local_functions(model.proto)


def _adopt_opset(function: FunctionProto, model: ModelProto) -> None:
    """ONNX's inliner passes over a function of another opset, even if none of its operators changed in between."""
    own, wanted = default_opset(function), default_opset(model)
    if own == wanted:
        return
    schemas = ((schema_of(node, own), schema_of(node, wanted)) for node in all_nodes(function))
    if all((old and old.since_version) == (new and new.since_version) for old, new in schemas):
        for entry in function.opset_import:
            if entry.domain in DEFAULT_DOMAINS:
                entry.version = wanted
