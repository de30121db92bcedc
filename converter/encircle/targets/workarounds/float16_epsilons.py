"""In float16 a small epsilon is zero, so it no longer keeps a divisor or the operand of a logarithm from being zero.

The result for that case is chosen instead.
"""

import math

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import with_scalar
from encircle.passes.rewriting import reemitted
from encircle.targets.gpu_forms import LEAST_HALF
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind in ("DIV", "LOG") and (guarded := _guarded(Builder(each, op.origin), op)):
                op.output.replace_with(guarded)
        each.prune()


def _guarded(b: Builder, op: Op) -> Value | None:
    x, least = op.inputs[0], _least(op.inputs[-1])
    if not 0 < least < LEAST_HALF or (op.kind == "DIV" and x.is_constant):
        return None
    [result] = b.redo(op, *op.inputs)
    if op.kind == "LOG":
        return b.select(b.equal(x, least), math.log(least), result)
    return b.select(b.equal(x, 0), 0, result)


def _least(x: Value) -> float:
    """What an epsilon makes of zero in `x`; 0 if it has none."""
    if moved := x.made_by("RESHAPE", "BROADCAST_TO", "SQRT"):
        return _least(moved.inputs[0]) ** (0.5 if moved.kind == "SQRT" else 1)
    found = with_scalar(x.made_by("ADD", "MAXIMUM"))
    return max(found[1], 0) if found else 0
