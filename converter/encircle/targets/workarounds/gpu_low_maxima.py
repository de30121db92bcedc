"""The accelerator's MAX_POOL_2D starts from -10,000, and gives that for a window whose values are all lower.

A pool stays if its values are proven to be higher, or if its result is clamped anyway. Any other is spelled out.
"""

import numpy as np

from encircle.analysis.intervals import Intervals
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import FLOAT32, lowest
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators.network import same_padding
from encircle.ir.operators.table import replaced
from encircle.ir.operators.value_rules import CLAMPS
from encircle.passes.rewriting import rewrite
from encircle.targets.gpu_forms import is_neutral_padding
from encircle.targets.target import Target

_START = -10_000


def apply(graph: Graph, target: Target) -> None:
    intervals = Intervals()
    pools = {op for op in graph.all_ops() if op.kind == "MAX_POOL_2D" and _may_be_too_low(op, intervals)}
    if pools:
        rewrite(graph, lambda b, op: _spelled_out(b, op) if op in pools else None)


def _may_be_too_low(pool: Op, intervals: Intervals) -> bool:
    x = pool.inputs[0]
    if pool.attrs.get("activation") or all(user.kind in CLAMPS for user in pool.output.users):
        return False
    if record := x.quantization:
        return (np.iinfo(x.dtype).min - record.zero_points[0]) * record.scales[0] < _START
    if x.producer and is_neutral_padding(x.producer):
        x = x.producer.inputs[0]
    return x.dtype == FLOAT32 and intervals.of(x).low < _START


def _spelled_out(b: Builder, pool: Op) -> Value:
    x, window, strides = pool.inputs[0], pool.attrs["window"], pool.attrs["strides"]
    record = x.quantization
    if record:
        x = b.emit("DEQUANTIZE", x, quantization=record)
    if pool.attrs["padding"] == "SAME":
        x = b.pad(x, [(0, 0), *map(same_padding, x.shape[1:3], window, strides), (0, 0)], lowest(FLOAT32))
    for axis, taps, stride in zip((1, 2), window, strides, strict=True):
        count = pool.output.shape[axis]
        if taps > 1 and (taps == stride or count == 1) and dims.is_static(x.shape[1:]):
            x = _maxima_of_blocks(b, x, axis, taps, count)
        else:
            x = _maxima_of_shifts(b, x, axis, taps, stride)
    if record:
        x = b.emit("QUANTIZE", x, dtype=pool.output.dtype, quantization=pool.output.quantization)
        x.quantization = pool.output.quantization
    return x


def _maxima_of_blocks(b: Builder, x: Value, axis: int, taps: int, count: Dim) -> Value:
    """Windows that do not overlap become an axis of their own."""
    covered = b.slice(x, axis, 0, count * taps)
    blocks = b.reshape(
        covered, (x.shape[0], dims.product(x.shape[1:axis]) * count, taps, dims.product(x.shape[axis + 1 :]))
    )
    return b.reshape(b.reduce("REDUCE_MAX", blocks, [2]), replaced(x.shape, axis, count))


def _maxima_of_shifts(b: Builder, x: Value, axis: int, taps: int, stride: int) -> Value:
    """Each maximum of two shifted copies doubles the part of the window that is covered."""
    covered = 1
    while covered < taps:
        shift, size = min(covered, taps - covered), x.shape[axis]
        x = b.maximum(b.slice(x, axis, 0, size - shift), b.slice(x, axis, shift, size))
        covered += shift
    return b.slice(x, axis, 0, x.shape[axis], stride)
