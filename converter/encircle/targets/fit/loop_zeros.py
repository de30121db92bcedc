"""Keeps the zeros into which a loop writes its rows out of the file, where the target can make them while running."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import reemitted
from encircle.targets.target import Target


def make_zeros_at_run_time(graph: Graph, target: Target) -> None:
    """Any later rewrite would fold them again."""
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind == "WHILE":
                op.set_inputs([_unfolded(Builder(each, op.origin), value, target) for value in op.inputs])


def _unfolded(b: Builder, value: Value, target: Target) -> Value:
    if not value.constant or value.constant.small or value.dtype != FLOAT32 or value.array.any():
        return value
    op = Op("BROADCAST_TO", [b.constant(0, FLOAT32)], {"shape": value.shape}, b.origin)
    op.outputs = [Value(FLOAT32, value.shape, b.graph, op)]
    if not target.host.takes(op):
        return value
    b.graph.ops.append(op)
    return op.output
