"""Makes a file fail on purpose, by an error that its consumer reports instead of computing on."""

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT32
from encircle.ir.graph import Value
from encircle.targets.target import Target

_BEYOND_FLOATS = 2**30 + 1
"""Keeps the division in integers, and so away from a delegate that would compute it in floats without a check."""


def zero_or_failure(b: Builder, condition: Value, target: Target) -> Value:
    failed = b.cast(condition, INT32)
    if target.tensors.open_sizes:
        # onert reports neither a wrong index nor a division by zero, so one element is reshaped to four.
        (side,) = b.as_dims(b.add(b.reshape(failed, [1]), 1))
        square = b.reshape(b.constant([0], INT32), [side, side])  # one open size would be written as -1, which fits
        return b.gather(b.gather(square, failed, 0), failed, 0)
    division = target.host.operators.get("FLOOR_DIV")
    if division and INT32 in division.types:
        return b.sub(b.binary("FLOOR_DIV", _BEYOND_FLOATS, b.sub(1, failed)), _BEYOND_FLOATS)
    return b.cast(b.binary("FLOOR_DIV", 0, b.sub(1, b.cast(condition, FLOAT32))), INT32)
