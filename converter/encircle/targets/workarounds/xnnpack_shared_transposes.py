"""XNNPACK merges a TRANSPOSE into the right factor of a product, and so changes the left one if it is the same."""

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph
from encircle.passes.rewriting import reemitted
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        for op in reemitted(each):
            x, y = op.inputs if op.kind == "BATCH_MATMUL" else (None, None)
            if x and x is y and (move := x.made_by("TRANSPOSE")):
                [twin] = Builder(each, move.origin).redo(move, *move.inputs)
                twin.quantization = x.quantization
                op.set_inputs([x, twin])
