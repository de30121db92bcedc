"""ONE imports no IF whose branches take no input, so such branches are handed the condition."""

from encircle.ir import control
from encircle.ir.graph import Graph
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for op in graph.all_ops():
        if op.kind == "IF" and len(op.inputs) == 1:
            control.add_input(op, op.inputs[0])
