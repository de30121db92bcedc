"""Counts the multiply-adds of layers and matrix products, which take most of a model's time."""

import math

from encircle.ir import Graph, Op, Value
from encircle.ir.dims import stored_size
from encircle.ir.operators import LAYERS
from encircle.ir.operators.network import GATES, SEQUENCE_LSTM


def multiply_adds(op: Op) -> int:
    if op.kind == "TRANSPOSE_CONV":
        return _positions(op.inputs[0]) * _elements(op.inputs[1])
    if op.kind in LAYERS:
        return _positions(op.output) * _elements(op.inputs[1])
    if op.kind == "BATCH_MATMUL":
        return _elements(op.output) * stored_size(op.inputs[0].shape[-2 if op.attrs["adj_x"] else -1])
    if op.kind == SEQUENCE_LSTM:
        return _positions(op.output) * sum(map(_elements, op.inputs[1:-GATES]))
    return 0


def total_multiply_adds(graph: Graph) -> int:
    """Return those of one run. Each branch counts, and so does one turn of each loop."""
    return sum(map(multiply_adds, graph.all_ops()))


def _elements(value: Value) -> int:
    return math.prod(map(stored_size, value.shape))


def _positions(value: Value) -> int:
    return math.prod(map(stored_size, value.shape[:-1]))
