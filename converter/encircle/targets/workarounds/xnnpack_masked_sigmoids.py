"""Keeps the huge numbers of masks away from LOGISTIC, for which XNNPACK with AVX-512 gives NaN from about 1e27 on."""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import reemitted
from encircle.targets.target import Target

_HUGE = 1e18
_SATURATED = 128.0
"""From here on the sigmoid is exactly 0 or 1 in float32."""
_MASKING = ("ADD", "SUB", "MUL", "SELECT_V2", "PADV2", "CONCATENATION", "IF", "WHILE")
_BOUNDED = ("SOFTMAX", "LOGISTIC", "TANH")


def apply(graph: Graph, target: Target) -> None:
    """Clamps only the inputs that a huge constant reaches, so that other models pay nothing."""
    if any(op.kind == "LOGISTIC" for op in graph.all_ops()):
        _bound(graph, masked=set())


def _bound(graph: Graph, masked: set[Value]) -> bool:
    """Returns whether a huge number may leave the graph."""
    for op in reemitted(graph):
        reached = not masked.isdisjoint(op.inputs) or _applies_mask(op)
        if reached and op.kind == "LOGISTIC" and op.output.dtype == FLOAT32:
            op.set_inputs([Builder(graph, op.origin).clip(op.inputs[0], -_SATURATED, _SATURATED)])
        leaving = [_bound(inner, set(inner.inputs if reached else ())) for inner in op.graphs]
        if (reached or any(leaving)) and op.kind not in _BOUNDED:
            masked.update(value for value in op.outputs if value.dtype == FLOAT32)
    return not masked.isdisjoint(graph.outputs)


def _applies_mask(op: Op) -> bool:
    if op.kind not in _MASKING:
        return False
    constants = (np.abs(value.array) for value in op.inputs if value.is_constant and value.dtype == FLOAT32)
    return any(((sizes >= _HUGE) & (sizes < np.inf)).any() for sizes in constants)
