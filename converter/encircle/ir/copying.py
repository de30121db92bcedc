"""A second graph like the first, on which passes can be tried. The two share the contents of their constants."""

import copy
from typing import TypeVar, cast

from encircle.ir.graph import Graph, Op, Value

Part = TypeVar("Part", Op, Value)


class GraphCopy:
    """`graph` is the copy. Called with an operator or a value of the original, it gives the copy's."""

    def __init__(self, original: Graph) -> None:
        self._twins: dict[Op | Value, Op | Value] = {}
        self.graph = self._copy(original, Graph({}, copy.copy(original.allowance)))

    def __call__(self, part: Part) -> Part:
        if isinstance(part, Value) and part not in self._twins:  # a constant, at its first use
            self._value(part, None, None)
        return cast(Part, self._twins[part])

    def _copy(self, original: Graph, graph: Graph) -> Graph:
        graph.inputs = [self._value(value, graph, None) for value in original.inputs]
        graph.ops = [self._op(op, graph) for op in original.ops]
        graph.sink.set_inputs([self(value) for value in original.outputs])
        graph.output_names = list(original.output_names)
        graph.narrowing = original.narrowing
        return graph

    def _op(self, op: Op, graph: Graph) -> Op:
        twin = self._twins[op] = Op(op.kind, [self(value) for value in op.inputs], op.attrs, op.origin)
        twin.outputs, twin.computed = [self._value(value, graph, twin) for value in op.outputs], op.computed
        twin.tags = op.tags
        if op.graphs:
            twin.adopt(tuple(self._copy(inner, Graph(graph.notes, graph.allowance)) for inner in op.graphs))
            twin.attrs = op.attrs | {"graphs": twin.graphs}
        return twin

    def _value(self, value: Value, graph: Graph | None, producer: Op | None) -> Value:
        twin = self._twins[value] = copy.copy(value)
        twin.graph, twin.producer, twin.users = graph, producer, {}
        return twin
