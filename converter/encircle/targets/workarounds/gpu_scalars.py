"""The accelerator fails on a RESHAPE to rank 0, and the older GPU delegate on any computed float of rank 0.

Such a RESHAPE becomes an operator that no delegate takes. For the target `gpu`, nothing else makes or reads a scalar
after `fit`, but at the model's edge or on the CPU.
"""

from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for op in graph.all_ops():
        if op.kind == "RESHAPE" and not op.computed:
            if op.output.rank == 0 and (not target.is_optional or _can_squeeze(op, target)):
                op.kind, op.attrs = "SQUEEZE", {}
            elif op.inputs[0].rank == 0 and op.output.dtype == FLOAT32 and not target.is_optional:
                op.kind = "BROADCAST_TO"


def _can_squeeze(op: Op, target: Target) -> bool:
    """Return whether the delegate would take this RESHAPE, and the CPU has a SQUEEZE for its type."""
    kernel = target.host.operators.get("SQUEEZE")
    if kernel is None or not target.takes(op):
        return False
    return op.output.dtype in (kernel.quantized if op.output.quantization else kernel.types)
