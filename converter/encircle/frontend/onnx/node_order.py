"""Orders the nodes of an ONNX graph, and finds where it could end to leave some of them out."""

import heapq
from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter

from onnx import GraphProto, NodeProto

from encircle.errors import InvalidModelError
from encircle.frontend.onnx.walk import all_nodes, initializer_names, label, real_inputs, subgraphs, used_names


def ordered_nodes(graph: GraphProto, wanted: Iterable[str] | None = None) -> list[NodeProto]:
    """Return the nodes that `wanted` (by default the outputs) needs, each after its producers and else in file order.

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
    sorter = TopologicalSorter(parents)
    try:
        sorter.prepare()
    except CycleError as error:
        raise InvalidModelError(f"the graph has a cycle through {label(nodes[error.args[1][0]])}") from error
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def outputs_before(graph: GraphProto, is_unwanted: Callable[[NodeProto], bool]) -> list[str]:
    """Return the outputs that need no unwanted node, then the computed tensors that flow into the first such nodes."""
    inputs = {value.name for value in real_inputs(graph)}
    computed: set[str] = set()
    lost: set[str] = set()
    last_tensors: list[str] = []
    for node in ordered_nodes(graph):
        used = list(used_names(node))
        if not lost.isdisjoint(used):
            lost.update(filter(None, node.output))
        elif is_unwanted(node) or any(is_unwanted(inner) for body in subgraphs(node) for inner in all_nodes(body)):
            lost.update(filter(None, node.output))
            last_tensors += [name for name in used if name in computed]
        elif any(name in inputs or name in computed for name in used):
            computed.update(filter(None, node.output))
    return list(dict.fromkeys([value.name for value in graph.output if value.name in computed] + last_tensors))
