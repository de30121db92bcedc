"""Operators that test each element, or choose between values."""

import math

from encircle.ir.builder import Builder
from encircle.ir.dtypes import BOOL, FLOAT32
from encircle.ir.graph import Value
from encircle.lowering.registry import lowering

FLOAT32_MAX = float.fromhex("0x1.fffffep127")


@lowering("Where")
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.select(condition, x, y)


@lowering("IsNaN")
def is_nan(b: Builder, x: Value) -> Value:
    return b.binary("NOT_EQUAL", x, x)


@lowering("IsInf")
def is_inf(b: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return b.equal(b.emit("ABS", x), math.inf)
    if detect_negative or detect_positive:
        return b.equal(x, math.inf if detect_positive else -math.inf)
    return b.full(x.shape, False, BOOL)


@lowering("Clip", since=11)
def clip(b: Builder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """Where the limits cross, the upper one wins."""
    if low:
        x = b.maximum(x, b.reshape(low, ()))
    return b.minimum(x, b.reshape(high, ())) if high else x


@lowering("Clip")
def clip_by_attributes(b: Builder, x: Value, *, min: float = -FLOAT32_MAX, max: float = FLOAT32_MAX) -> Value:
    low, high = (b.constant(limit, FLOAT32) if abs(limit) != FLOAT32_MAX else None for limit in (min, max))
    return clip(b, x, low, high)
