"""Exporters spell out the same arithmetic on shapes in every layer. Each such node is lowered only once."""

from collections.abc import Hashable, Sequence

from onnx import NodeProto

from encircle.ir.constants import Constant
from encircle.ir.dtypes import is_integer
from encircle.ir.graph import Value
from encircle.onnx_tools.graph.walk import subgraphs


def twin_key(node: NodeProto, inputs: Sequence[object]) -> Hashable | None:
    """Equal for nodes that do the same to the same short lists of integers. None for a node that reads more."""
    constants = short_integers(inputs)
    if constants is None or subgraphs(node):
        return None
    attributes = [attribute.SerializeToString() for attribute in node.attribute[:]]
    return node.op_type, node.domain, tuple(map(bool, node.output[:])), *attributes, *[each.key for each in constants]


def short_integers(items: Sequence[object]) -> list[Constant] | None:
    """Their contents, if that is what all of them are."""
    constants = []
    for item in items:
        if not (isinstance(item, Value) and item.constant and item.constant.small and is_integer(item.dtype)):
            return None
        constants.append(item.constant)
    return constants
