"""The integer kernel of a fused LSTM. Each weight has one scale, and the writer gives the cell its own."""

import numpy as np

from encircle.ir.dtypes import INT8, INT32
from encircle.ir.graph import Op
from encircle.ir.operators.recurrent import GATES
from encircle.passes.rewriting import Replacement
from encircle.quantization.native.grids import destination, grid_of
from encircle.quantization.native.integers import Integers
from encircle.quantization.native.layers import bias_in_steps


def lstm(q: Integers, op: Op) -> Replacement:
    tensors, result = op.inputs[:-GATES], destination(op)
    grids = [grid for grid in map(grid_of, tensors) if grid]
    if not result or len(grids) < len(tensors) or not q.has(op.kind, INT8, result, *grids):
        return None
    source, *of_weights = grids
    sum_scales = [np.array([source.scale * grid.scale], np.float32) for grid in of_weights[:GATES]]
    biases = [bias_in_steps(q, *pair, INT32) for pair in zip(op.inputs[-GATES:], sum_scales, strict=True)]
    if None in biases or any(grid.zero_point for grid in of_weights):
        return None
    stored = [q.stored(x, grid, INT8) for x, grid in zip(tensors, grids, strict=True)]
    return q.compute(op, [*stored, *filter(None, biases)], result)
