"""Finds the constants that decide shapes, indices or control flow, and so cannot be replaced by filler."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from encircle.onnx_tools.graph.constants import constants, elements
from encircle.onnx_tools.graph.functions import FunctionId, callee, functions_of
from encircle.onnx_tools.graph.infer import allowed_types, schema_of
from encircle.onnx_tools.graph.walk import Body, default_opset, is_op, nested_graphs, real_inputs, subgraphs

# A tensor's name, with the function that it is in.
Key = tuple[FunctionId | None, str]

INDEX_TYPES = {"tensor(int32)", "tensor(int64)"}
# Inputs that decide the model's structure, although ONNX allows them types other than indices.
DECISIVE_INPUTS = {
    "Compress": (1,),
    "If": (0,),
    "Loop": (1,),
    "NonZero": (0,),
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Split": (1,),
    "Unique": (0,),
    "Upsample": (1,),
}
# These give valid sizes and indices, or plain numbers, whatever values they get.
BARRIERS = ("Shape", "Size", "DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger")
DISCRETE = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)


def scopes(model: ModelProto) -> Iterator[tuple[FunctionId | None, int, list[Body]]]:
    """The main graph and each function: its id, its opset, and its bodies, outer ones first."""
    yield None, default_opset(model), [model.graph, *nested_graphs(model.graph)]
    for key, function in functions_of(model).items():
        yield key, default_opset(function), [function, *nested_graphs(function)]


def decisive_constants(model: ModelProto) -> set[Key]:
    """Floats count as structural only along constant tensors, so the weights before a NonZero or TopK do not."""
    functions = functions_of(model)
    sources: dict[Key, list[Key]] = defaultdict(list)
    decisive: list[Key] = []
    types: dict[Key, int] = {}
    for scope, opset, bodies in scopes(model):
        for body in bodies:
            types.update(((scope, name), elements(stored).data_type) for name, stored in constants(body))
            for node in body.node:
                function = functions.get(callee(node))
                for result, source in _call_flow(scope, node, function) if function else _flow(scope, node):
                    sources[result].append(source)
                if function is None:
                    decisive += [(scope, name) for name in _decisive_inputs(node, opset, scope, types)]

    readers: dict[Key, list[Key]] = defaultdict(list)
    for result, found in sources.items():
        for source in found:
            readers[source].append(result)
    varying = _reach([(None, value.name) for value in real_inputs(model.graph)], readers)
    exact = _reach([key for key in decisive if key not in varying], sources)
    return {key for key in _reach(decisive, sources) if key in exact or types.get(key) in DISCRETE}


def _decisive_inputs(node: NodeProto, opset: int, scope: FunctionId | None, types: dict[Key, int]) -> Iterator[str]:
    schema = schema_of(node, opset)
    for position, name in enumerate(node.input):
        if schema is None:
            decides = types.get((scope, name)) == TensorProto.INT64
        else:
            is_index = allowed_types(schema, schema.inputs, position) <= INDEX_TYPES and node.op_type not in BARRIERS
            decides = is_index or position in DECISIVE_INPUTS.get(node.op_type, ())
        if decides and name:
            yield name


def _flow(scope: FunctionId | None, node: NodeProto) -> Iterator[tuple[Key, Key]]:
    """Pairs of a tensor and a source of its values. Routing all through the first result keeps them few."""
    if is_op(node, *BARRIERS):
        return
    graphs: list[GraphProto] = subgraphs(node)
    results = [*filter(None, node.output), *(value.name for graph in graphs for value in graph.input)]
    origins = [*filter(None, node.input), *(value.name for graph in graphs for value in graph.output)]
    for hub in results[:1]:
        yield from (((scope, result), (scope, hub)) for result in results[1:])
        yield from (((scope, hub), (scope, origin)) for origin in origins)


def _call_flow(scope: FunctionId | None, node: NodeProto, function: FunctionProto) -> Iterator[tuple[Key, Key]]:
    inner = callee(node)
    yield from (((inner, formal), (scope, actual)) for formal, actual in zip(function.input, node.input, strict=False))
    yield from (
        ((scope, actual), (inner, formal)) for formal, actual in zip(function.output, node.output, strict=False)
    )


def _reach(start: Iterable[Key], edges: dict[Key, list[Key]]) -> set[Key]:
    reached = set(start)
    pending = list(reached)
    while pending:
        new = set(edges.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached
