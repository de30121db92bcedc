"""Turns a product with a stack of constant matrices into one FULLY_CONNECTED each, as NPU back ends expect weights."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op
from encircle.passes.patterns import is_weight
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.decompositions.network import matmul_with_constant_second, unfold_matmul
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    rewrite(graph, _unfolded)


def _unfolded(b: Builder, op: Op) -> Replacement:
    if op.kind != "BATCH_MATMUL" or op.output.dtype != FLOAT32:
        return None
    rewritten = unfold_matmul if is_weight(op.inputs[1]) else matmul_with_constant_second
    return rewritten(b, *op.inputs, **op.attrs)
