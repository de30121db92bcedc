"""XNNPACK works out in advance what follows from a factor of zero.

It takes a MAXIMUM or MINIMUM with such a result for a clamp of the other operand, and so loses the broadcast. It sees
through a TRANSPOSE that changes nothing, but not through a PAD or a CAST.
"""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import reemitted
from encircle.targets.copies import copy_of
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        if any(map(_stretching, each.ops)):
            _hide_products(each, target)


def _hide_products(graph: Graph, target: Target) -> None:
    foreseen: set[Value] = set()
    for op in reemitted(graph):
        for value in filter(foreseen.__contains__, _stretching(op)):
            op.replace_input(value, copy_of(Builder(graph, op.origin), value, target, ("PAD", "CAST")))
        has_zero = op.kind in ("MUL", "DIV") and any(x.is_constant and not x.array.any() for x in op.inputs)
        if has_zero or not foreseen.isdisjoint(op.inputs):
            foreseen.update(op.outputs)


def _stretching(op: Op) -> list[Value]:
    """The computed operands of a MAXIMUM or MINIMUM that make its result larger than the other one."""
    if op.kind not in ("MAXIMUM", "MINIMUM") or op.output.dtype != FLOAT32:
        return []
    return [x for x, other in (op.inputs, op.inputs[::-1]) if x.producer and other.shape != op.output.shape]
