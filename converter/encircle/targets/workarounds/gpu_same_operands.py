"""A GPU delegate cannot read one tensor as two operands, nor hand it out of a subgraph twice.

Nor can the CPU, and its cure in `early_preparation` makes sizes dynamic, with which the delegate fails to load.
"""

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op
from encircle.passes.rewriting import reemitted
from encircle.targets.copies import copy_of, times_one
from encircle.targets.parts import is_delegated
from encircle.targets.target import Target

_UNHARMED = ("ADD", "CONCATENATION", "MUL")


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind not in _UNHARMED and len(set(op.inputs)) < len(op.inputs) and is_delegated(op, target):
                _copy_repeats(each, op, target)
        _copy_repeats(each, each.sink, target)


def _copy_repeats(graph: Graph, op: Op, target: Target) -> None:
    inputs, seen = list(op.inputs), set()
    for place, x in enumerate(inputs):
        if x in seen and (op is not graph.sink or x.producer):
            b = Builder(graph, x.producer.origin if x.producer else op.origin)
            if op is not graph.sink or (x.producer and target.takes(x.producer)):
                inputs[place] = times_one(b, x)
            else:
                inputs[place] = copy_of(b, x, target) if x.rank else b.emit("SQUEEZE", x)
        seen.add(x)
    op.set_inputs(inputs)
