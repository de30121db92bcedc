"""Quantizes and dequantizes by plain arithmetic, which rounds exactly as ONNX does."""

import ml_dtypes

from encircle.ir.builder import Builder, Operand
from encircle.ir.dtypes import FLOAT32, DType
from encircle.ir.graph import Value


def limits(dtype: DType) -> tuple[int, int]:
    """Return the least and the greatest integer of a type, those of 2 and 4 bits included."""
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return info.min, info.max


def to_quantized(b: Builder, x: Value, scale: Operand, zero_point: Operand, dtype: DType) -> Value:
    """Return the quantized values of `x` for `dtype`, still as floats. Halves round to even."""
    quantized, offset = b.emit("ROUND", b.div(x, scale)), b.like(zero_point, x)
    return b.clip(quantized if offset.scalar == 0 else b.add(quantized, offset), *limits(dtype))


def from_quantized(b: Builder, quantized: Value, scale: Operand, zero_point: Operand) -> Value:
    """Return the floats that these quantized values stand for."""
    quantized = b.cast(quantized, FLOAT32)
    offset, factor = b.like(zero_point, quantized), b.like(scale, quantized)
    centred = quantized if offset.scalar == 0 else b.sub(quantized, offset)
    return centred if factor.scalar == 1 else b.mul(centred, factor)
