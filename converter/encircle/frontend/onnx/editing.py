"""Finds the constants of an ONNX graph, and makes the small edits that rewrites share."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from encircle.frontend.onnx.node_order import ordered_nodes
from encircle.frontend.onnx.walk import Body, all_bodies, all_graphs, defined_names, is_op, nested_graphs, used_names

Stored = TensorProto | SparseTensorProto
LITERAL_TYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": object}
Entry = TypeVar("Entry", bound=Message)


def constant_value(node: NodeProto) -> Stored | None:
    """Return the tensor of a Constant node, or None.

    Numbers and lists come as a new tensor, others as part of the node.
    """
    if not is_op(node, "Constant") or len(node.attribute) != 1 or len(node.output) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.HasField("t"):
        return attribute.t
    if attribute.HasField("sparse_tensor"):
        return attribute.sparse_tensor
    dtype = LITERAL_TYPES.get(attribute.name.removesuffix("s"))
    if dtype is None or attribute.ref_attr_name:
        return None
    return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))


def constants(body: Body) -> Iterator[tuple[str, Stored]]:
    if isinstance(body, GraphProto):
        yield from ((tensor.name, tensor) for tensor in body.initializer)
        yield from ((sparse.values.name, sparse) for sparse in body.sparse_initializer)
    for node in body.node:
        if (value := constant_value(node)) is not None:
            yield node.output[0], value


def sparse_initializers_to_nodes(graph: GraphProto) -> None:
    """Turn sparse initializers into Constant nodes, the only form in which ONNX's checker takes them as dense."""
    for inner in reversed(all_graphs(graph)):
        if held := {sparse.values.name: sparse for sparse in inner.sparse_initializer}:
            nodes = [helper.make_node("Constant", [], [name], sparse_value=sparse) for name, sparse in held.items()]
            assign(inner.node, [*nodes, *inner.node])
            keep(inner.input, lambda value: value.name not in held)
            inner.ClearField("sparse_initializer")


def elements(stored: Stored) -> TensorProto:
    """Return the tensor that holds the elements: a sparse one's values, or the tensor itself."""
    return stored.values if isinstance(stored, SparseTensorProto) else stored


class Names:
    """Makes new names that no tensor or node of the model has yet."""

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
    """Drop the entries that are not `wanted`, without copying the others, as they may hold weights."""
    count = sum(map(wanted, field))
    field.sort(key=lambda entry: not wanted(entry))
    del field[count:]


def sort_nodes(graph: GraphProto) -> None:
    """Order the nodes of `graph` and its subgraphs, as ONNX's checker and shape inference expect. None is dropped."""
    for inner in reversed(all_graphs(graph)):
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
    """Rename tensors in `graph` and its subgraphs, all at once."""
    for inner in all_graphs(graph):
        for value in (*inner.input, *inner.output, *inner.value_info):
            value.name = names.get(value.name, value.name)
        for tensor in (*inner.initializer, *(sparse.values for sparse in inner.sparse_initializer)):
            tensor.name = names.get(tensor.name, tensor.name)
        for annotation in inner.quantization_annotation:
            annotation.tensor_name = names.get(annotation.tensor_name, annotation.tensor_name)
            for parameter in annotation.quant_parameter_tensor_names:
                parameter.value = names.get(parameter.value, parameter.value)
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def make_names_unique(model: ModelProto) -> None:
    """Rename tensors in subgraphs until each name means one tensor. The main graph keeps its names."""
    inner_graphs = list(nested_graphs(model.graph))
    if not inner_graphs:
        return
    names = Names(model)
    uses = Counter(name for graph in (model.graph, *inner_graphs) for name in defined_names(graph))
    for graph in reversed(inner_graphs):
        if reused := sorted(name for name in defined_names(graph) if uses[name] > 1):
            rename(graph, {name: names.fresh(name) for name in reused})


def constant_node(name: str, value: NDArray[Any]) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
