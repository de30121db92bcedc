"""Spells divisions and square roots with RSQRT, so that a norm does not cut a model for an NPU in two."""

import numpy as np

from encircle.analysis.intervals import Intervals
from encircle.analysis.norms import base_of, match_radicand
from encircle.ir import Builder, Op, Value
from encircle.passes.rewriting import Replacement

_TINY = float(np.finfo(np.float32).tiny)
"""An RSQRT's operand is raised to this, which keeps the float graph finite and is 0 in integers."""


def divide_by_rsqrt(b: Builder, op: Op, intervals: Intervals) -> Replacement:
    """Turn a division into a product, if its divisor is a guarded norm or is proven to be positive."""
    x, divisor = op.inputs
    if expansion := divisor.made_by("BROADCAST_TO"):
        divisor = expansion.inputs[0]
    if radicand := _guarded_radicand(b, x, divisor):
        inverse = b.emit("RSQRT", radicand)
    elif intervals.of(divisor).low > 0:
        root = b.emit("RSQRT", divisor)
        inverse = b.mul(root, root)
    else:
        return None
    return b.broadcast_to(b.emit("MUL", x, inverse, **op.attrs), op.output.shape)


def _guarded_radicand(b: Builder, x: Value, divisor: Value) -> Value | None:
    """Return the square of a divisor that is a root with a guard against zero."""
    if guard := divisor.made_by("MAXIMUM"):
        squares, least = base_of(guard.inputs[0], 0.5), guard.inputs[1].scalar
        return b.maximum(squares, max(least**2, _TINY)) if squares and least and least > 0 else None
    guard = divisor.made_by("SELECT_V2")
    if guard is None:
        return None
    condition, replacement, norm = guard.inputs
    test, squares = condition.made_by("EQUAL"), base_of(norm, 0.5)
    replaces_zero = test and test.inputs[0] is norm and test.inputs[1].scalar == 0 and replacement.scalar
    if not (squares and replaces_zero):
        return None
    # Where the norm of `x` is zero, so is `x`, and any finite factor will do.
    found = match_radicand(squares)
    is_own_norm = found.is_plain and found.x is x and found.reduction and found.reduction.attrs["keep_dims"]
    return b.maximum(squares, _TINY) if is_own_norm and found.guard is None else None


def root_by_rsqrt(b: Builder, op: Op) -> Replacement:
    [x] = op.inputs
    return b.mul(x, b.emit("RSQRT", b.maximum(x, _TINY)))
