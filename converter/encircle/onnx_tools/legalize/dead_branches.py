"""Replaces an If that can only go one way by the branch that runs."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from encircle.onnx_tools.graph.edit import Names, assign, prune
from encircle.onnx_tools.graph.node_order import ordered_nodes
from encircle.onnx_tools.graph.walk import is_op, label, subgraphs
from encircle.onnx_tools.legalize.node_writer import NodeWriter
from encircle.onnx_tools.model import Model

logger = logging.getLogger("encircle")
BRANCHES = {True: "then_branch", False: "else_branch"}


def take_branches(model: Model, conditions: Mapping[str, bool], impossible: Collection[str]) -> None:
    """`impossible` are tensors that cannot be computed for the model's input shapes. Names must be unique."""
    _Chooser(conditions, impossible, model.opset, Names(model.proto)).rewrite(model.proto.graph)


@dataclass(frozen=True)
class _Chooser:
    conditions: Mapping[str, bool]
    impossible: Collection[str]
    opset: int
    names: Names

    def rewrite(self, graph: GraphProto) -> None:
        """Loop bodies are left alone, as a condition can change from one turn to the next."""
        nodes: list[NodeProto] = []
        for node in ordered_nodes(graph):
            nodes += self._replacement(node, graph) if is_op(node, "If") else [node]
        assign(graph.node, nodes)
        prune(graph)

    def _replacement(self, node: NodeProto, graph: GraphProto) -> list[NodeProto]:
        branches = {way: helper.get_node_attr_value(node, name) for way, name in BRANCHES.items()}
        settled = node.input[0] in self.conditions
        ways = [self.conditions[node.input[0]]] if settled else [way for way in branches if self._runs(branches[way])]
        kinds = {value.type.WhichOneof("value") for branch in branches.values() for value in branch.output}
        can_guard = kinds <= {"tensor_type", None}
        if len(ways) != 1 or not (settled or can_guard):
            for branch in subgraphs(node):
                self.rewrite(branch)
            return [node]

        branch = branches[ways[0]]
        self.rewrite(branch)
        graph.sparse_initializer.extend(branch.sparse_initializer)
        graph.value_info.extend(branch.value_info)
        weights = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in branch.initializer]
        results = {name: value.name for name, value in zip(node.output, branch.output, strict=False) if name}
        if settled:
            handing_over = [helper.make_node("Identity", [result], [name]) for name, result in results.items()]
        else:
            logger.warning("%s cannot take its %s, and fails if asked to", label(node), BRANCHES[not ways[0]])
            handing_over = self._guarded(results, node.input[0], ways[0])
        return [*weights, *branch.node, *handing_over]

    def _runs(self, branch: GraphProto) -> bool:
        return not any(name in self.impossible for node in ordered_nodes(branch) for name in node.output)

    def _guarded(self, results: Mapping[str, str], condition: str, way: bool) -> list[NodeProto]:
        """Hand the results on through a Gather whose index is out of range if the condition goes the other way."""
        emit = NodeWriter(self.opset, self.names, condition, np.dtype(np.float32))
        forbidden = emit("Cast", emit("Not", condition) if way else condition, to=TensorProto.INT32)
        index = emit("Reshape", forbidden, emit.constant(np.zeros(0, np.int64)))
        guarded = {emit("Gather", emit("Unsqueeze", result, axes=[0]), index): name for name, result in results.items()}
        return emit.finish(guarded)
