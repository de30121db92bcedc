"""LiteRT's Python API cannot read an empty output that was sized while running. It can read a copy."""

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Value
from encircle.targets.copies import copy_of
from encircle.targets.target import Target
from encircle.targets.workarounds._partitions import is_sized_while_running


def apply(graph: Graph, target: Target) -> None:
    given = {size for value in graph.inputs for size in value.shape}

    def readable(value: Value) -> Value:
        op = value.producer
        if not op or dims.at_least(value.size, 1):
            return value
        is_known_early = all(isinstance(size, int) or size in given for size in value.shape)
        if op.graphs or (is_sized_while_running(op) and not is_known_early):
            return copy_of(Builder(graph, op.origin), value, target, ("CAST", "PAD", "TRANSPOSE"))
        return value

    copies = {value: readable(value) for value in dict.fromkeys(graph.outputs)}
    graph.sink.set_inputs([copies[value] for value in graph.outputs])
