"""Quantizing and dequantizing as plain arithmetic, which rounds exactly as ONNX does."""

import ml_dtypes

from encircle.ir.builder import Builder, Operand
from encircle.ir.dtypes import FLOAT32, DType
from encircle.ir.graph import Value


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest integer of a type, those of 2 and 4 bits included."""
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return info.min, info.max


def to_steps(b: Builder, x: Value, scale: Operand, zero_point: Operand, dtype: DType) -> Value:
    """The integers of `dtype` that stand for `x`, still as floats. Halves round to even."""
    steps, offset = b.emit("ROUND", b.div(x, scale)), b.like(zero_point, x)
    return b.clip(steps if offset.scalar == 0 else b.add(steps, offset), *limits(dtype))


def from_steps(b: Builder, steps: Value, scale: Operand, zero_point: Operand) -> Value:
    steps = b.cast(steps, FLOAT32)
    offset, factor = b.like(zero_point, steps), b.like(scale, steps)
    centred = steps if offset.scalar == 0 else b.sub(steps, offset)
    return centred if factor.scalar == 1 else b.mul(centred, factor)
