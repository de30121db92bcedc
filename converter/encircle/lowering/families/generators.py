"""Tensors made from a few numbers."""

import math

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import INT32_MAX, Dim
from encircle.ir.dtypes import FLOAT32, is_integer
from encircle.ir.graph import Value
from encircle.lowering.arguments import sizes
from encircle.lowering.registry import lowering


@lowering("ConstantOfShape", limits="the length of the shape must be known")
def constant_of_shape(b: Builder, shape: Value, *, value: Value | None = None) -> Value:
    return b.broadcast_to(b.reshape(value or b.constant(0, FLOAT32), ()), sizes(b, shape))


@lowering("Range")
def range_(b: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    start, limit, delta = (b.reshape(value, ()) for value in (start, limit, delta))
    invalid_unless(delta.scalar != 0, "delta is 0")
    length = _length(start, limit, delta)
    if length is None:
        return b.emit("RANGE", start, _reachable(b, start, limit, delta), delta, length=None)
    unsupported_unless(
        not dims.at_least(length, INT32_MAX + 1), f"{length} elements are more than TFLite's int32 sizes hold"
    )
    steps = b.cast(b.arange(length), start.dtype)
    scaled = steps if delta.scalar == 1 else b.mul(steps, delta)
    return scaled if start.scalar == 0 else b.add(scaled, start)


def _length(start: Value, limit: Value, delta: Value) -> Dim | None:
    """None if it depends on the data."""
    first, last, step = map(_whole_number, (start, limit, delta))
    if first is not None and last is not None and step is not None:
        return dims.maximum(-((first - last) // step), 0)
    if start.is_constant and limit.is_constant and delta.is_constant:
        return max(math.ceil(float(limit.array - start.array) / float(delta.array)), 0)
    return None


def _whole_number(x: Value) -> Dim | None:
    """A scalar as a dimension, also where a model counts to a size in floats."""
    if (cast := x.made_by("CAST")) and cast.inputs[0].constant:
        x = cast.inputs[0]
    if not x.constant:
        return None
    number = x.array.item()
    return number if is_integer(x.dtype) else int(number) if number.is_integer() else None


def _reachable(b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    """TFLite fails on a limit that lies behind the start, where ONNX gives no elements."""
    if delta.scalar is not None:
        return b.maximum(start, limit) if delta.scalar > 0 else b.minimum(start, limit)
    return b.select(b.less(delta, 0), b.minimum(start, limit), b.maximum(start, limit))
