"""Keeps each common subexpression and each duplicate constant once."""

from collections.abc import Hashable

from encircle.ir import Graph, Op, Value
from encircle.ir.operators import OPERATORS


def merge_duplicates(graph: Graph) -> None:
    constants: dict[Hashable, Value] = {}
    for each in graph.walk():
        seen: dict[Hashable, Op] = {}
        for op in each.ops:
            if op.erased or op.graphs or not op.outputs or OPERATORS[op.kind].random:
                continue
            for value in op.inputs:
                if value.constant and value.users:
                    _merge_constant(op, value, constants.setdefault((value.constant.key, value.quantization), value))
            key = (op.kind, *op.inputs, frozenset(op.attrs.items()), op.output.quantization)
            first = seen.get(key)
            if first is None or first.erased:
                seen[key] = op
                continue
            for old, new in zip(op.outputs, first.outputs, strict=True):
                old.replace_with(new)
            first.add_tags(*op.tags)
            op.erase()
        each.prune()


def _merge_constant(op: Op, value: Value, first: Value) -> None:
    """Change only this user, since a constant that is also an output must keep a tensor of its own."""
    if first is not value:
        op.replace_input(value, first)
