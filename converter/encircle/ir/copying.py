"""Copies a graph, so that passes can be tried on it. The two graphs share the contents of their constants."""

import copy
from typing import TypeVar, cast

from encircle.ir.graph import Graph, Op, Value

Part = TypeVar("Part", Op, Value)


class GraphCopy:
    """Holds the copy as `graph`. Called with an operator or a value of the original, it returns that of the copy."""

    def __init__(self, original: Graph) -> None:
        self._copies: dict[Op | Value, Op | Value] = {}
        self.graph = self._copy(original, Graph({}, copy.copy(original.allowance)))

    def __call__(self, part: Part) -> Part:
        if isinstance(part, Value) and part not in self._copies:  # A constant is copied at its first use.
            self._value(part, None, None)
        return cast(Part, self._copies[part])

    def _copy(self, original: Graph, graph: Graph) -> Graph:
        graph.inputs = [self._value(value, graph, None) for value in original.inputs]
        graph.ops = [self._op(op, graph) for op in original.ops]
        graph.sink.set_inputs([self(value) for value in original.outputs])
        graph.output_names = list(original.output_names)
        graph.narrowing = original.narrowing
        return graph

    def _op(self, op: Op, graph: Graph) -> Op:
        duplicate = self._copies[op] = Op(op.kind, [self(value) for value in op.inputs], op.attrs, op.origin)
        duplicate.outputs, duplicate.computed = (
            [self._value(value, graph, duplicate) for value in op.outputs],
            op.computed,
        )
        duplicate.tags = op.tags
        if op.graphs:
            duplicate.adopt(tuple(self._copy(inner, Graph(graph.notes, graph.allowance)) for inner in op.graphs))
            duplicate.attrs = op.attrs | {"graphs": duplicate.graphs}
        return duplicate

    def _value(self, value: Value, graph: Graph | None, producer: Op | None) -> Value:
        duplicate = self._copies[value] = copy.copy(value)
        duplicate.graph, duplicate.producer, duplicate.users = graph, producer, {}
        return duplicate
