"""A GPU delegate's graph cannot hold a tensor twice among an operator's inputs. Three operators make up for that."""

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph
from encircle.passes.rewriting import reemitted
from encircle.targets.copies import times_one
from encircle.targets.target import Target

_UNHARMED = ("ADD", "CONCATENATION", "MUL")


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind not in _UNHARMED and len(set(op.inputs)) < len(op.inputs) and target.takes(op):
                b = Builder(each, op.origin)
                op.set_inputs([times_one(b, x) if x in op.inputs[:place] else x for place, x in enumerate(op.inputs)])
