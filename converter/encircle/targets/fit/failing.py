"""Makes a file fail on purpose, by an error that its consumer reports instead of computing on."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT32
from encircle.ir.graph import Op, Value
from encircle.targets.target import Target

_BEYOND_FLOATS = 2**30 + 1
"""Keeps the division in integers, and marks it."""


def zero_or_failure(b: Builder, condition: Value, target: Target) -> Value:
    failed = b.cast(condition, INT32)
    if target.tensors.open_sizes:
        # onert reports neither a wrong index nor a division by zero, so one element is reshaped to four.
        (side,) = b.as_dims(b.add(b.reshape(failed, [1]), 1))
        square = b.reshape(b.constant([0], INT32), [side, side])  # one open size would be written as -1, which fits
        return b.gather(b.gather(square, failed, 0), failed, 0)
    division = target.host.operators.get("FLOOR_DIV")
    if division and INT32 in division.types:
        divisor = b.sub(1, failed)
        if target.fallback and target.tensors.rank < target.host.rank_limit("FLOOR_DIV"):  # a delegate checks nothing
            divisor = b.with_rank(divisor, target.tensors.rank + 1)
        return b.sub(b.reshape(b.binary("FLOOR_DIV", _BEYOND_FLOATS, divisor), failed.shape), _BEYOND_FLOATS)
    return b.cast(b.binary("FLOOR_DIV", 0, b.sub(1, b.cast(condition, FLOAT32))), INT32)


def is_meant_to_fail(op: Op) -> bool:
    return op.kind == "FLOOR_DIV" and op.inputs[0].scalar == _BEYOND_FLOATS
