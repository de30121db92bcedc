"""The constants of a graph, whether they are initializers or Constant nodes."""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from encircle.onnx_tools.graph.edit import assign, keep
from encircle.onnx_tools.graph.walk import Body, all_graphs, is_op

Stored = TensorProto | SparseTensorProto
LITERAL_TYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": object}


def constant_value(node: NodeProto) -> Stored | None:
    """The tensor of a Constant node. Numbers and lists come as a new tensor, the others as part of the node."""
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
    """Runtimes read a sparse initializer as a dense tensor. ONNX's checker does so only for a Constant node."""
    for inner in reversed(all_graphs(graph)):
        if held := {sparse.values.name: sparse for sparse in inner.sparse_initializer}:
            nodes = [helper.make_node("Constant", [], [name], sparse_value=sparse) for name, sparse in held.items()]
            assign(inner.node, [*nodes, *inner.node])
            keep(inner.input, lambda value: value.name not in held)
            inner.ClearField("sparse_initializer")


def elements(stored: Stored) -> TensorProto:
    """The tensor that holds the elements: a sparse one's values, or the tensor itself."""
    return stored.values if isinstance(stored, SparseTensorProto) else stored
