"""Avoids the faults that the GPU accelerator has with very low numbers, in max pools and in softmax."""

import math

import numpy as np

from encircle.analysis.intervals import Intervals
from encircle.ir import FLOAT32, Builder, Dim, Graph, Op, Value, dims
from encircle.ir.dtypes import lowest
from encircle.ir.operators import MOVES
from encircle.ir.operators.network import same_padding
from encircle.ir.operators.table import replaced
from encircle.ir.operators.value_rules import CLAMPS
from encircle.passes.rewriting import reemitted, rewrite
from encircle.targets.spec.gpu_forms import LARGEST_HALF, is_neutral_padding
from encircle.targets.spec.target import Target

_START = -10_000
_DEPTH = 128
_MASKING = ("ADD", "DIV", "MINIMUM", "MUL", "NEG", "SELECT_V2", "SUB")
"""These pass a huge number on, and keep each element in its column."""
_PASSING = {*_MASKING, *MOVES}


def gpu_low_maxima(graph: Graph, target: Target) -> None:
    """Spell out each MAX_POOL_2D, unless its values are proven to be above -10,000 or its result is clamped anyway.

    The accelerator's kernel starts from -10,000, and gives that for a window whose values are all lower.
    """
    intervals = Intervals()
    pools = {op for op in graph.all_ops() if op.kind == "MAX_POOL_2D" and _may_be_too_low(op, intervals)}
    if pools:
        rewrite(graph, lambda b, op: _spelled_out(b, op) if op in pools else None)


def _may_be_too_low(pool: Op, intervals: Intervals) -> bool:
    x = pool.inputs[0]
    if pool.attrs.get("activation") or all(user.kind in CLAMPS for user in pool.output.users):
        return False
    if quantization := x.quantization:
        return (np.iinfo(x.dtype).min - quantization.zero_points[0]) * quantization.scales[0] < _START
    if x.producer and is_neutral_padding(x.producer):
        x = x.producer.inputs[0]
    return x.dtype == FLOAT32 and intervals.of(x).low < _START


def _spelled_out(b: Builder, pool: Op) -> Value:
    x, window, strides = pool.inputs[0], pool.attrs["window"], pool.attrs["strides"]
    quantization = x.quantization
    if quantization:
        x = b.emit("DEQUANTIZE", x, quantization=quantization)
    if pool.attrs["padding"] == "SAME":
        x = b.pad(x, [(0, 0), *map(same_padding, x.shape[1:3], window, strides), (0, 0)], lowest(FLOAT32))
    for axis, taps, stride in zip((1, 2), window, strides, strict=True):
        count = pool.output.shape[axis]
        if taps > 1 and (taps == stride or count == 1) and dims.is_static(x.shape[1:]):
            x = _maxima_of_blocks(b, x, axis, taps, count)
        else:
            x = _maxima_of_shifts(b, x, axis, taps, stride)
    if quantization:
        x = b.emit("QUANTIZE", x, dtype=pool.output.dtype, quantization=pool.output.quantization)
        x.quantization = pool.output.quantization
    return x


def _maxima_of_blocks(b: Builder, x: Value, axis: int, taps: int, count: Dim) -> Value:
    """Reduce windows that do not overlap, as an axis of their own."""
    covered = b.slice(x, axis, 0, count * taps)
    blocks = b.reshape(
        covered, (x.shape[0], dims.product(x.shape[1:axis]) * count, taps, dims.product(x.shape[axis + 1 :]))
    )
    return b.reshape(b.reduce("REDUCE_MAX", blocks, [2]), replaced(x.shape, axis, count))


def _maxima_of_shifts(b: Builder, x: Value, axis: int, taps: int, stride: int) -> Value:
    """Take maxima of two shifted copies, each of which doubles the part of the window that is covered."""
    covered = 1
    while covered < taps:
        shift, size = min(covered, taps - covered), x.shape[axis]
        x = b.maximum(b.slice(x, axis, 0, size - shift), b.slice(x, axis, shift, size))
        covered += shift
    return b.slice(x, axis, 0, x.shape[axis], stride)


def gpu_infinite_scores(graph: Graph, target: Target) -> None:
    """Raise masked scores to a floor at least 128 below the largest of their row, where the exponential is still zero.

    The accelerator's SOFTMAX gives NaN for a row that starts with four times -inf, as under a mask for left padding. In
    float16 any fill beyond 65,504 is -inf.
    """
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind == "SOFTMAX" and op.output.dtype == FLOAT32 and op.attrs.get("beta", 1) > 0:
                fill = _largest_fill(op)
                if fill > LARGEST_HALF:
                    op.set_inputs([_raised(Builder(each, op.origin), op, fill)])


def _raised(b: Builder, softmax: Op, fill: float) -> Value:
    scores = softmax.inputs[0]
    largest = b.reduce("REDUCE_MAX", scores, [-1])
    half_floor = b.minimum(largest, -_DEPTH / softmax.attrs.get("beta", 1))
    floor = b.add(half_floor, half_floor)
    is_tested_for_nan = any(user.kind in ("EQUAL", "NOT_EQUAL") for user in softmax.output.users)
    if fill < math.inf and not is_tested_for_nan:  # A row that is hidden whole keeps its equal shares in float16.
        floor = b.select(b.equal(largest, -math.inf), 0, floor)
    return b.maximum(scores, floor)


def _largest_fill(softmax: Op) -> float:
    """Return the largest magnitude of the constants that may reach the first column. A causal mask's fill does not."""
    fill = 0.0
    pending = [(softmax, True)]
    seen = set(pending)
    while pending:
        op, keeps_columns = pending.pop()
        for x in _passed_on(op, keeps_columns):
            if x.constant:
                numbers = x.array[..., :1] if keeps_columns and x.rank else x.array
                fill = max(fill, float(np.abs(numbers).max(initial=0)))
            elif x.producer and x.producer.kind in _PASSING:
                step = x.producer, keeps_columns and x.producer.kind in _MASKING
                if step not in seen:
                    seen.add(step)
                    pending.append(step)
    return fill


def _passed_on(op: Op, keeps_columns: bool) -> list[Value]:
    """Return the floats that `op` may pass on to the first column of the scores."""
    operands = op.inputs
    if op.kind == "SELECT_V2" and keeps_columns and operands[0].is_constant and operands[0].rank:
        condition, chosen, other = operands
        first_column = condition.array[..., :1]
        operands = [x for x, is_taken in ((chosen, first_column), (other, ~first_column)) if is_taken.any()]
    return [x for x in operands if x.dtype == FLOAT32]
