"""DEQUANTIZE with a scale for each channel is declined by some versions of the accelerator, and misread by others.

All take one scale, so the weights are read with that, and then multiplied by the rest of each channel's own.
"""

import math

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT8, UINT8
from encircle.ir.graph import Graph, Op, Quantization, Value
from encircle.passes.rewriting import Replacement, rewrite
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    rewrite(graph, lambda b, op: _with_one_scale(b, op) if op.kind == "DEQUANTIZE" else None)


def _with_one_scale(b: Builder, op: Op) -> Replacement:
    x, record = op.inputs[0], op.inputs[0].quantization
    if not (x.constant and record and len(record.scales) > 1 and x.dtype in (INT8, UINT8) and x.rank <= 4):
        return None
    unit = 2.0 ** math.frexp(max(record.scales))[1]  # a power of two changes no digit
    codes = b.with_rank(Value.holding(x.constant), 4)
    codes.quantization = Quantization((unit,), record.zero_points[:1])
    spread = [-1 if axis == record.axis else 1 for axis in range(x.rank)]
    scales, zeros = (np.reshape(numbers, spread) for numbers in (record.scales, record.zero_points))
    real = b.emit("DEQUANTIZE", codes, quantization=codes.quantization)
    if (shifts := zeros - record.zero_points[0]).any():
        real = b.sub(real, b.with_rank(b.constant(shifts * unit, FLOAT32), 4))
    return b.reshape(b.mul(real, b.with_rank(b.constant(scales / unit, FLOAT32), 4)), x.shape)
