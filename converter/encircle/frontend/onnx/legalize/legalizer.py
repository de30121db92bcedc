"""Rewrites ONNX into ONNX that simpler consumers take, and that computes the same."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from encircle.frontend.onnx.cutting import prepare
from encircle.frontend.onnx.editing import Names, assign, make_names_unique, prune, rename, sparse_initializers_to_nodes
from encircle.frontend.onnx.fixed_inputs import Shapes
from encircle.frontend.onnx.functions import functions_of
from encircle.frontend.onnx.legalize.to_int32 import narrow_to_int32
from encircle.frontend.onnx.legalize.unroll_recurrent import NodeWriter, unroll_layers
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.node_order import ordered_nodes
from encircle.frontend.onnx.shape_inference import Annotator, make_valid, refuse_dangling_names, tidy
from encircle.frontend.onnx.walk import all_graphs, all_nodes, defined_names, initializer_names, is_op, label, subgraphs

logger = logging.getLogger("encircle")
BRANCHES = {True: "then_branch", False: "else_branch"}


def number_inputs_and_outputs(model: ModelProto) -> None:
    """Prefix each input and output with its position, as in `0001_a`. A weight among the inputs keeps its name."""
    make_names_unique(model)
    graph = model.graph
    digits = max(4, len(str(max(len(graph.input), len(graph.output)))))
    inputs = [f"{position:0{digits}}_{value.name}" for position, value in enumerate(graph.input, 1)]
    outputs = [f"{position:0{digits}}_{value.name}" for position, value in enumerate(graph.output, 1)]

    weights = initializer_names(graph)
    renamed = {value.name: new for value, new in zip(graph.input, inputs, strict=True) if value.name not in weights}
    for value, new in zip(graph.output, outputs, strict=True):
        renamed.setdefault(value.name, new)

    names = Names(model)
    wanted = {*renamed.values(), *outputs}
    for name in sorted(wanted):
        names.fresh(name)
    in_the_way = {name for inner in all_graphs(graph) for name in defined_names(inner) & wanted} - renamed.keys()
    rename(graph, renamed | {name: names.fresh(name) for name in sorted(in_the_way)})

    # A tensor that is an input too, or an output twice, needs a second name.
    for value, new in zip(graph.output, outputs, strict=True):
        if value.name != new:
            graph.node.append(helper.make_node("Identity", [value.name], [new]))
            value.name = new


def take_branches(model: Model, conditions: Mapping[str, bool], impossible: Collection[str]) -> None:
    """Replace each If that can go only one way by the branch that runs. The model's names must be unique.

    `conditions` are the known ones, and `impossible` are tensors that cannot be computed for the model's input shapes.
    """
    _Chooser(conditions, impossible, model.opset, Names(model.proto)).rewrite(model.proto.graph)


@dataclass(frozen=True)
class _Chooser:
    conditions: Mapping[str, bool]
    impossible: Collection[str]
    opset: int
    names: Names

    def rewrite(self, graph: GraphProto) -> None:
        """Replace the If nodes of `graph`. Loop bodies are left alone, as a condition can change between steps."""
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


def legalized(
    source: Model,
    *,
    input_shapes: Shapes | None = None,
    unrolled: Collection[str] = (),
    int32: bool = False,
    keep_io_order: bool = False,
    annotate: Annotator | None = None,
) -> Model:
    """Return a new, valid model with the requested rewrites. `unrolled` names the operators to unroll."""
    model = prepare(source, input_shapes=input_shapes)
    model = model.edit() if model is source else model
    refuse_dangling_names(model.proto.graph)
    tidy(model.proto)
    make_names_unique(model.proto)
    sparse_initializers_to_nodes(model.proto.graph)
    if annotate and input_shapes and any(is_op(node, "If") for node in all_nodes(model.proto.graph)):
        annotate(model)  # Runtimes check fixed shapes even in the branches that those shapes rule out.
    make_valid(model)

    unroll_layers(model, unrolled, annotate)
    if int32:
        narrow_to_int32(model)
    if keep_io_order:
        number_inputs_and_outputs(model.proto)
    if unrolled or int32:
        make_valid(model)
    left = functions_of(model.proto)
    model.proto.functions.extend(function for key, function in functions_of(source.proto).items() if key not in left)
    return model
