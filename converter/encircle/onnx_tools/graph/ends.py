"""Where a model could end, so that some nodes are left out."""

from collections.abc import Callable

from onnx import GraphProto, NodeProto

from encircle.onnx_tools.graph.node_order import ordered_nodes
from encircle.onnx_tools.graph.walk import all_nodes, real_inputs, subgraphs, used_names


def outputs_before(graph: GraphProto, is_unwanted: Callable[[NodeProto], bool]) -> list[str]:
    """The outputs that need no unwanted node, then the computed tensors that flow into the first such nodes."""
    inputs = {value.name for value in real_inputs(graph)}
    computed: set[str] = set()
    lost: set[str] = set()
    ends: list[str] = []
    for node in ordered_nodes(graph):
        used = list(used_names(node))
        if not lost.isdisjoint(used):
            lost.update(filter(None, node.output))
        elif is_unwanted(node) or any(is_unwanted(inner) for body in subgraphs(node) for inner in all_nodes(body)):
            lost.update(filter(None, node.output))
            ends += [name for name in used if name in computed]
        elif any(name in inputs or name in computed for name in used):
            computed.update(filter(None, node.output))
    return list(dict.fromkeys([value.name for value in graph.output if value.name in computed] + ends))
