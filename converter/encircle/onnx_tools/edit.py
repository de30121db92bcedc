"""Small edits that the rewrites share."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import Message
from onnx import GraphProto, ModelProto

from encircle.onnx_tools.order import ordered_nodes
from encircle.onnx_tools.walk import all_bodies, defined_names, nested_graphs, subgraphs, used_names

Entry = TypeVar("Entry", bound=Message)


class Names:
    """Hands out names that no tensor or node of a model has."""

    def __init__(self, model: ModelProto) -> None:
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}
        for body in all_bodies(model):
            self._taken.update(defined_names(body), (node.name for node in body.node))
            self._taken.update(value.name for value in body.value_info)

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._counts[wish] = self._counts.get(wish, 0) + 1
            name = f"{wish}_{self._counts[wish]}"
        self._taken.add(name)
        return name


def assign(field: "RepeatedCompositeFieldContainer[Entry]", entries: Iterable[Entry]) -> None:
    """Make `field` hold copies of `entries`, which may come from it."""
    entries = list(entries)
    del field[:]
    field.extend(entries)


def keep(field: "RepeatedCompositeFieldContainer[Entry]", wanted: Callable[[Entry], bool]) -> None:
    """Drop the other entries without copying those that stay, as they may hold weights."""
    count = sum(map(wanted, field))
    field.sort(key=lambda entry: not wanted(entry))
    del field[count:]


def sort_nodes(graph: GraphProto) -> None:
    """Order the nodes of `graph` and its subgraphs, as ONNX's checker and shape inference expect. None is dropped."""
    for inner in [*reversed(list(nested_graphs(graph))), graph]:
        nodes = ordered_nodes(inner, [name for node in inner.node for name in node.output])
        if any(node is not before for node, before in zip(nodes, inner.node, strict=False)):
            assign(inner.node, nodes)


def prune(graph: GraphProto) -> None:
    """Drop the nodes, weights and declarations that the outputs do not need. Real inputs stay."""
    assign(graph.node, ordered_nodes(graph))
    used = {name for node in graph.node for name in used_names(node)}.union(value.name for value in graph.output)
    unused = {tensor.name for tensor in graph.initializer} - used
    keep(graph.initializer, lambda tensor: tensor.name in used)
    keep(graph.sparse_initializer, lambda sparse: sparse.values.name in used)
    keep(graph.input, lambda value: value.name not in unused)
    produced = {name for node in graph.node for name in node.output}
    keep(graph.value_info, lambda value: value.name in produced)


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename tensors in `graph`, and in subgraphs unless they have a tensor of that name of their own."""
    sparse_values = (sparse.values for sparse in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for tensor in (*graph.initializer, *sparse_values):
        tensor.name = names.get(tensor.name, tensor.name)
    for annotation in graph.quantization_annotation:
        annotation.tensor_name = names.get(annotation.tensor_name, annotation.tensor_name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            shadowed = defined_names(inner) & names.keys()
            rename(inner, {old: new for old, new in names.items() if old not in shadowed} if shadowed else names)
