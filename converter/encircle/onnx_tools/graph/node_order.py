"""Puts nodes in an order in which they can run."""

from collections.abc import Iterable

from onnx import GraphProto, NodeProto

from encircle.errors import InvalidModelError
from encircle.onnx_tools.graph.walk import initializer_names, label, used_names


def ordered_nodes(graph: GraphProto, wanted: Iterable[str] | None = None) -> list[NodeProto]:
    """The nodes needed for `wanted` (by default the outputs), each after those it reads from, else in the file's order.

    Names that no node produces are taken as given.
    """
    nodes = list(graph.node)
    producers = _producers(graph, nodes)
    names = (value.name for value in graph.output) if wanted is None else wanted

    parents: dict[int, list[int]] = {}
    pending = [producers[name] for name in names if name in producers]
    in_order = True
    while pending:
        index = pending.pop()
        if index not in parents:
            parents[index] = found = [producers[name] for name in used_names(nodes[index]) if name in producers]
            pending += found
            in_order = in_order and max(found, default=-1) < index
    return [nodes[index] for index in (sorted(parents) if in_order else _parents_first(parents, nodes))]


def _producers(graph: GraphProto, nodes: list[NodeProto]) -> dict[str, int]:
    given = initializer_names(graph).union(value.name for value in graph.input)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if name in producers or name in given:
                raise InvalidModelError(f"tensor '{name}' is defined twice, the second time by {label(node)}")
            producers[name] = index
    return producers


def _parents_first(parents: dict[int, list[int]], nodes: list[NodeProto]) -> list[int]:
    placed: dict[int, None] = {}
    for root in sorted(parents):
        if root in placed:
            continue
        trail = [(root, iter(parents[root]))]
        entered = {root}
        while trail:
            index, remaining = trail[-1]
            parent = next((parent for parent in remaining if parent not in placed), None)
            if parent is None:
                placed[index] = None
                trail.pop()
            elif parent in entered:
                raise InvalidModelError(f"the graph has a cycle through {label(nodes[parent])}")
            else:
                entered.add(parent)
                trail.append((parent, iter(parents[parent])))
    return list(placed)
