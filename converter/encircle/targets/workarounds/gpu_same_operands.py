"""A GPU delegate cannot read one tensor as two operands, nor hand it out of a subgraph twice."""

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op
from encircle.passes.rewriting import reemitted
from encircle.targets.copies import times_one
from encircle.targets.target import Target

_UNHARMED = ("ADD", "CONCATENATION", "MUL")


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind not in _UNHARMED and len(set(op.inputs)) < len(op.inputs) and target.takes(op):
                _copy_repeats(each, op, target)
        _copy_repeats(each, each.sink, target)


def _copy_repeats(graph: Graph, op: Op, target: Target) -> None:
    inputs, seen = list(op.inputs), set()
    for place, x in enumerate(inputs):
        if x in seen and (op is not graph.sink or (x.producer and target.takes(x.producer))):
            inputs[place] = times_one(Builder(graph, x.producer.origin if x.producer else op.origin), x)
        seen.add(x)
    op.set_inputs(inputs)
