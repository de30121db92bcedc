"""onert crashes on the empty shape of a RESHAPE to a scalar. SQUEEZE does the same without a shape."""

from encircle.ir.graph import Graph
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for op in graph.all_ops():
        if op.kind == "RESHAPE" and op.output.rank == 0:
            op.kind, op.attrs = "SQUEEZE", {}
