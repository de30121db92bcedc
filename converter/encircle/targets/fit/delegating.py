"""What `fit` decides only for a delegate: which operators stay with its fallback, and how they get there."""

import numpy as np

from encircle.analysis.intervals import Interval, Intervals
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT32, INT64
from encircle.ir.graph import Op, Value
from encircle.ir.operators import Effect
from encircle.ir.roles import data_operands, effect_of
from encircle.passes.rewriting import Replacement
from encircle.targets.fit.failing import is_meant_to_fail
from encircle.targets.fit.ranks import with_more_axes
from encircle.targets.target import Target

_SMALL = Interval.symmetric(2**15)
"""This only keeps exact what --int32 would allow to wrap around, so no result depends on it for being right."""


def belongs_to_fallback(op: Op, target: Target) -> bool:
    """Whether a rewrite for the delegate would lose something: a failure, or the high bits of int64.

    With --int32, arithmetic goes to the delegate, unless even small inputs overflow it.
    """
    if not target.host.takes(op) or target.gets_wrong(op):
        return False
    wide = [x for x in (*data_operands(op), *op.outputs) if x.dtype == INT64]
    if effect_of(op) is Effect.ORDERS:  # a constant there is only a limit
        wide = [x for x in wide if not x.constant]
    graph = op.output.graph
    may_wrap = graph and graph.narrowing.is_allowed and effect_of(op) is not Effect.MOVES
    intervals = Intervals(unknown=_SMALL) if may_wrap else Intervals()
    return is_meant_to_fail(op) or not all(intervals.of(x).fits(INT32) for x in wide)


def declined(b: Builder, op: Op, target: Target) -> Replacement:
    """`op` with more axes than the delegate takes, so that it reaches the fallback."""
    rank = target.tensors.rank + 1
    return with_more_axes(b, op, rank) if rank <= target.host.rank_limit(op.kind) else None


def in_floats(b: Builder, op: Op) -> Replacement:
    """A quantized operator as a float one between its scales, which other rewrites may then change.

    A GPU delegate computes it in floats anyway.
    """

    def leave(result: Value, old: Value) -> Value:
        if old.quantization is None:
            return result
        stored = b.emit("QUANTIZE", result, dtype=old.dtype, quantization=old.quantization)
        stored.quantization = old.quantization
        return stored

    return list(map(leave, b.redo(op, *(_real(b, x) for x in op.inputs)), op.outputs))


def _real(b: Builder, x: Value) -> Value:
    record = x.quantization
    if record is None:
        return x
    if not x.constant:
        return b.emit("DEQUANTIZE", x, quantization=record)
    spread = [-1 if axis == record.axis else 1 for axis in range(x.rank)]
    scales, zeros = (np.reshape(numbers, spread) for numbers in (record.scales, record.zero_points))
    return b.constant((x.array - zeros) * scales, FLOAT32)
