"""onert loses a tensor that an output, an IF or a WHILE shares with another reader, so those get a copy."""

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import reemitted
from encircle.targets.copies import copy_of
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        for op in reemitted(each):
            if op.graphs:
                _read_copies(each, op, target)
        _read_copies(each, each.sink, target)


def _read_copies(graph: Graph, reader: Op, target: Target) -> None:
    def own(value: Value) -> Value:
        if not value.producer or list(value.users) == [reader]:
            return value
        return copy_of(Builder(graph, value.producer.origin), value, target, ("RESHAPE", "CAST", "PAD", "TRANSPOSE"))

    reader.set_inputs([own(value) for value in reader.inputs])
