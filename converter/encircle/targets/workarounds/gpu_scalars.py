"""The accelerator fails on a RESHAPE to rank 0, and the older GPU delegate on any computed float of rank 0.

After `fit` only a RESHAPE makes or reads a scalar, at the model's edge or beside an operator on the CPU. It becomes an
operator that no delegate takes.
"""

from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for op in graph.all_ops():
        if op.kind == "RESHAPE" and not op.computed:
            if op.output.rank == 0:
                op.kind, op.attrs = "SQUEEZE", {}
            elif op.inputs[0].rank == 0 and op.output.dtype == FLOAT32:
                op.kind = "BROADCAST_TO"
