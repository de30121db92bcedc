"""A GPU delegate stores channels in fours, and computes on the spare ones too.

A division or a logarithm leaves NaN there, which a later sum or layer multiplies by 0 and adds to its result. Padding
the channels with zeros and slicing them off again clears the spare ones.
"""

from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import reemitted
from encircle.targets.gpu_forms import is_stored
from encircle.targets.target import Target

_UNBOUNDED = ("EXP", "LOG", "POW", "RSQRT", "SQRT")
_DIVISIONS = ("ATAN2", "DIV", "FLOOR_DIV", "FLOOR_MOD")
_LAYERS = ("BATCH_MATMUL", "CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_SUMS = ("MEAN", "REDUCE_PROD", "SUM")


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        spoiled: set[Value] = set()
        cleared: dict[Value, Value] = {}
        for op in reemitted(each):
            if _adds_up_channels(op) and not spoiled.isdisjoint(op.inputs) and target.takes(op):
                for x in [x for x in op.inputs if x in spoiled]:
                    cleared[x] = cleared.get(x) or _cleared(Builder(each, op.origin), x)
                    op.replace_input(x, cleared[x])
            for y in op.outputs:
                inherits = any(x in spoiled and _channels(x) == _channels(y) for x in op.inputs)
                if (inherits or _may_spoil(op)) and _has_spare_channels(y):
                    spoiled.add(y)


def _channels(x: Value) -> Dim:
    """A vector lies along the batch."""
    return x.shape[-1] if x.rank > 1 else 1


def _has_spare_channels(x: Value) -> bool:
    channels = _channels(x)
    return x.dtype == FLOAT32 and isinstance(channels, int) and channels % 4 != 0


def _adds_up_channels(op: Op) -> bool:
    if op.kind in _SUMS:
        return op.inputs[0].rank > 1 and op.inputs[0].rank - 1 in op.attrs["axes"]
    return op.kind in _LAYERS


def _may_spoil(op: Op) -> bool:
    """A divisor that is broadcast along the channels has its own value in the spare ones."""
    if op.kind in _DIVISIONS:
        divisor = op.inputs[1]
        is_broadcast = divisor.shape[-1:] != op.output.shape[-1:] or (is_stored(divisor) and divisor.size == 1)
        return not is_broadcast
    return op.kind in _UNBOUNDED


def _cleared(b: Builder, x: Value) -> Value:
    channels = x.shape[-1]
    padded = b.pad(b.with_rank(x, 4), [(0, 0)] * 3 + [(0, -channels % 4)])
    return b.reshape(b.slice(padded, 3, 0, channels), x.shape)
