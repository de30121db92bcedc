"""Applies `--softmax`, which turns the logits of an output into probabilities under the same name."""

from collections.abc import Mapping, Sequence

from onnx import helper

from encircle.errors import OptionError
from encircle.frontend.onnx.editing import Names
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import all_nodes


def with_probabilities(model: Model, orders: Mapping[str, Sequence[int]]) -> Model:
    """Return a copy with a Softmax behind each of these outputs.

    Each has the order of its axes that puts the classes last, since before opset 13 a Softmax spans all later axes
    too. An output with one class has no order, and gets a Sigmoid.
    """
    model = model.edit()
    graph, names = model.proto.graph, Names(model.proto)
    for output, order in orders.items():
        if not any(output in node.output for node in graph.node):
            raise OptionError(f"--softmax: no node computes '{output}'")
        logits, moved, shares = (names.fresh(f"{output}_{step}") for step in ("logits", "moved", "shares"))
        for node in all_nodes(graph):
            for tensors in (node.input, node.output):
                tensors[:] = [logits if name == output else name for name in tensors]
        if not order:
            graph.node.append(helper.make_node("Sigmoid", [logits], [output]))
        elif list(order) == sorted(order):
            graph.node.append(helper.make_node("Softmax", [logits], [output], axis=len(order) - 1))
        else:
            back = sorted(range(len(order)), key=order.__getitem__)
            graph.node.append(helper.make_node("Transpose", [logits], [moved], perm=order))
            graph.node.append(helper.make_node("Softmax", [moved], [shares], axis=len(order) - 1))
            graph.node.append(helper.make_node("Transpose", [shares], [output], perm=back))
    return model
