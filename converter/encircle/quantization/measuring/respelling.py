"""Spells a float graph the same way for every target, so that the outputs of a build can share its measurements.

Targets differ in how they split tensors and in the rank of constants. Neither changes a bit of any result.
"""

from encircle.ir import FLOAT32, Builder, Graph, Op
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.targets.decompositions.movement import split_unevenly

_rules = Rules()


def respell(graph: Graph) -> None:
    """Change the graph, unless it has QDQ, where the spelling decides which kernels are chosen."""
    if any(op.kind == "QUANTIZE" for op in graph.all_ops()):
        return
    rewrite(graph, _rules)
    for op in graph.all_ops():
        for x in op.inputs:
            if x.constant:
                x.name = None


@_rules.on("SPLIT_V")
def _split_as_slices(b: Builder, op: Op) -> Replacement:
    x = op.inputs[0]
    return split_unevenly(b, x, **op.attrs) if x.dtype == FLOAT32 and x.is_static and all(op.attrs["sizes"]) else None


@_rules.on("ADD", "SUB", "MUL", "DIV")
def _constant_without_leading_ones(b: Builder, op: Op) -> Replacement:
    """The other operand must have the result's rank, so that broadcasting puts the axes back."""
    if op.output.dtype != FLOAT32 or not any(not x.constant and x.rank == op.output.rank for x in op.inputs):
        return None
    operands = [b.reshape(x, x.shape[1:]) if x.constant and x.rank > 1 and x.shape[0] == 1 else x for x in op.inputs]
    return None if operands == list(op.inputs) else b.emit(op.kind, *operands, **op.attrs)
