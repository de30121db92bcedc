"""Walks a model's graphs, nodes, tensors and names at every depth.

The walks that every conversion makes go through `field[:]`, since protobuf's own iteration takes half as long again.
"""

from collections.abc import Collection, Iterator

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from encircle.errors import OptionError

ATEN_NAMING = ("operator", "overload_name")
"""These attributes say which operator an ATen node holds."""
CUSTOM_DOMAIN = "encircle.custom"
"""`--keep-custom` moves its nodes to this domain."""
DEFAULT_DOMAINS = ("", "ai.onnx")
Body = GraphProto | FunctionProto


def is_op(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in DEFAULT_DOMAINS


def node_name(node: NodeProto) -> str:
    """Return the node's name, or else the name of its first output."""
    return node.name or next(filter(None, node.output), "")


def qualified_type(node: NodeProto) -> str:
    """Return a name such as `Conv` or `com.microsoft::Gelu`, or `ATen::layer_norm` for what an ATen node holds."""
    if node.op_type == "ATen" and (names := [entry.s for entry in node.attribute if entry.name == "operator"]):
        return f"ATen::{names[0].decode(errors='replace').removeprefix('aten::')}"
    return node.op_type if node.domain in DEFAULT_DOMAINS else f"{node.domain}::{node.op_type}"


def label(node: NodeProto) -> str:
    """Return the words by which messages name a node."""
    return f"{node.op_type} node '{node_name(node)}'"


def default_opset(owner: ModelProto | FunctionProto) -> int:
    return max((entry.version for entry in owner.opset_import if entry.domain in DEFAULT_DOMAINS), default=1)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    found = []
    for attribute in node.attribute[:]:
        if attribute.HasField("g"):
            found.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            found.extend(attribute.graphs)
    return found


def nested_graphs(body: Body) -> Iterator[GraphProto]:
    """Yield the graphs inside `body` at any depth, outer ones first."""
    for node in body.node:
        for graph in subgraphs(node):
            yield graph
            yield from nested_graphs(graph)


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    """Return `graph`, then the graphs inside it.

    To replace nodes, go in reverse: copying a node copies its subgraphs.
    """
    return [graph, *nested_graphs(graph)]


def all_nodes(body: Body) -> list[NodeProto]:
    return [*body.node, *(node for graph in nested_graphs(body) for node in graph.node)]


def all_bodies(model: ModelProto) -> Iterator[Body]:
    """Yield everything that holds nodes: the main graph, the functions and their subgraphs."""
    roots: list[Body] = [model.graph, *model.functions]
    for root in roots:
        yield root
        yield from nested_graphs(root)


def all_tensors(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Yield each stored tensor with the name that a user knows it by. A sparse one comes as its two parts."""
    for body in all_bodies(model):
        if isinstance(body, GraphProto):
            for tensor in body.initializer:
                yield tensor.name, tensor
            for sparse in body.sparse_initializer:
                yield sparse.values.name, sparse.values
                yield sparse.values.name, sparse.indices
        for node in body.node:
            for attribute in node.attribute[:]:
                if attribute.HasField("t"):
                    held = [attribute.t]
                elif attribute.HasField("sparse_tensor"):
                    held = [attribute.sparse_tensor.values, attribute.sparse_tensor.indices]
                elif attribute.type == AttributeProto.TENSORS:
                    held = list(attribute.tensors)
                else:
                    continue
                for tensor in held:
                    yield node.output[0] if node.output else node.name, tensor


def initializer_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {sparse.values.name for sparse in graph.sparse_initializer}


def real_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Return the inputs that must be fed. Old exporters list their weights as inputs too."""
    weights = initializer_names(graph)
    return [value for value in graph.input if value.name not in weights]


def defined_names(body: Body) -> set[str]:
    """Return the names that `body` itself gives a value."""
    names = {name for node in body.node for name in node.output[:] if name}
    if isinstance(body, FunctionProto):
        return names.union(body.input)
    return names.union(initializer_names(body), (value.name for value in body.input))


def captured_names(graph: GraphProto) -> list[str]:
    """Return the names that `graph` takes from the graphs around it, in order of use."""
    used = [name for node in graph.node for name in used_names(node)] + [value.name for value in graph.output]
    own = defined_names(graph)
    return [name for name in dict.fromkeys(used) if name not in own]


def used_names(node: NodeProto) -> list[str]:
    """Return the node's inputs and the names that its subgraphs capture."""
    names = [name for name in node.input[:] if name]
    for graph in subgraphs(node):
        names += captured_names(graph)
    return names


def require_name(name: str, known: Collection[str], flag: str, kind: str) -> None:
    """Refuse a name that is not among `known`, and offer the nearest that are."""
    if name not in known:
        import difflib

        nearest = ", ".join(f"'{match}'" for match in difflib.get_close_matches(name, sorted(set(known)), 3, cutoff=0))
        raise OptionError(f"{flag}: the model has no {kind} '{name}'", hint=nearest and f"nearest: {nearest}")
