"""The accelerator's SOFTMAX gives NaN for a row that starts with four times -inf, as under a mask for left padding.

In float16 any fill beyond 65,504 is -inf. So masked scores are raised to a floor that lies at least 128 below the
largest of their row, where the exponential is zero in float32 too.
"""

import math

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import Effect, kinds_with
from encircle.passes.rewriting import reemitted
from encircle.targets.gpu_forms import LARGEST_HALF
from encircle.targets.target import Target

_DEPTH = 128
_MASKING = ("ADD", "DIV", "MINIMUM", "MUL", "NEG", "SELECT_V2", "SUB")
"""These pass a huge number on, and keep each element in its column."""
_PASSING = {*_MASKING, *kinds_with(Effect.MOVES)}


def apply(graph: Graph, target: Target) -> None:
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
        operands = [chosen] * bool(first_column.any()) + [other] * (not first_column.all())
    return [x for x in operands if x.dtype == FLOAT32]
