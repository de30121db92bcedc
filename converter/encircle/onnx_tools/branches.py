"""Replaces an If whose condition is known by the branch that runs."""

from collections.abc import Mapping

from onnx import GraphProto, NodeProto, helper

from encircle.onnx_tools.edit import assign, prune
from encircle.onnx_tools.walk import is_op, subgraphs


def take_branches(graph: GraphProto, conditions: Mapping[str, bool]) -> None:
    """Names must be unique. Loop bodies are left alone, as a condition can change from one turn to the next."""
    nodes: list[NodeProto] = []
    for node in graph.node:
        if is_op(node, "If"):
            for branch in subgraphs(node):
                take_branches(branch, conditions)
        if not is_op(node, "If") or node.input[0] not in conditions:
            nodes.append(node)
            continue
        branch = helper.get_node_attr_value(node, "then_branch" if conditions[node.input[0]] else "else_branch")
        nodes += [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in branch.initializer]
        nodes += branch.node
        pairs = zip(branch.output, node.output, strict=False)
        nodes += [helper.make_node("Identity", [value.name], [name]) for value, name in pairs if name]
        graph.sparse_initializer.extend(branch.sparse_initializer)
        graph.value_info.extend(branch.value_info)
    assign(graph.node, nodes)
    prune(graph)
