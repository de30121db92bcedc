"""Lowers the functions that TFLite lacks, in forms that stay accurate near zero and do not overflow early."""

import math

from encircle.frontend.lowering.engine.registry import lowering
from encircle.ir import Builder, Value

HUGE = 2.0**12
"""Beyond this, x * x + 1 is x * x in float32."""


@lowering("Log1p")
def log1p(b: Builder, x: Value) -> Value:
    return _keeping_infinity(b, x, _finite_log1p(b, x))


def _finite_log1p(b: Builder, x: Value) -> Value:
    """Return log(1 + x). One Newton step on tanh(y / 2) = x / (x + 2) restores the digits that are lost near zero."""
    rough = b.emit("LOG", b.add(x, 1))
    miss = b.sub(b.div(x, b.add(x, 2)), b.emit("TANH", b.mul(rough, 0.5)))
    return b.add(rough, b.add(miss, miss))


def _keeping_infinity(b: Builder, x: Value, result: Value) -> Value:
    """Return `result`, or infinity where `x` is infinite. Kernels may saturate what is computed from `x`."""
    return b.select(b.equal(x, math.inf), x, result)


@lowering("Expm1")
def expm1(b: Builder, x: Value) -> Value:
    return b.mul(b.emit("TANH", b.mul(x, 0.5)), b.add(b.emit("EXP", x), 1))


@lowering("Cosh")
def cosh(b: Builder, x: Value) -> Value:
    """Compute exp(|x|) / (1 + tanh(|x|)) from the root of the exponential, which overflows later."""
    size = b.emit("ABS", x)
    root = b.emit("EXP", b.mul(size, 0.5))
    return b.mul(b.div(root, b.add(b.emit("TANH", size), 1)), root)


@lowering("Sinh")
def sinh(b: Builder, x: Value) -> Value:
    return b.mul(b.emit("TANH", x), cosh(b, x))


@lowering("Asinh")
def asinh(b: Builder, x: Value) -> Value:
    size, root = b.emit("ABS", x), b.emit("SQRT", b.add(b.emit("SQUARE", x), 1))
    excess = b.add(size, b.mul(size, b.div(size, b.add(root, 1))))
    return with_sign_of(b, x, _area(b, size, excess))


@lowering("Acosh")
def acosh(b: Builder, x: Value) -> Value:
    above = b.sub(x, 1)
    root = b.mul(b.emit("SQRT", above), b.emit("SQRT", b.add(x, 1)))
    return _area(b, x, b.add(above, root))


@lowering("Atanh")
def atanh(b: Builder, x: Value) -> Value:
    size = b.emit("ABS", x)
    result = b.mul(_finite_log1p(b, b.div(b.add(size, size), b.sub(1, size))), 0.5)
    return with_sign_of(b, x, b.select(b.equal(size, 1), math.inf, result))


@lowering("Tan")
def tan(b: Builder, x: Value) -> Value:
    return b.div(b.emit("SIN", x), b.emit("COS", x))


@lowering("Atan")
def atan(b: Builder, x: Value) -> Value:
    return b.binary("ATAN2", x, 1)


@lowering("Asin")
def asin(b: Builder, x: Value) -> Value:
    return b.binary("ATAN2", x, _other_leg(b, x))


@lowering("Acos")
def acos(b: Builder, x: Value) -> Value:
    return b.binary("ATAN2", _other_leg(b, x), x)


def _other_leg(b: Builder, x: Value) -> Value:
    """Return sqrt(1 - x * x), without cancellation near 1."""
    return b.emit("SQRT", b.mul(b.sub(1, x), b.add(x, 1)))


def _area(b: Builder, x: Value, excess: Value) -> Value:
    """Return log(1 + excess), where `excess` tends to 2 * x and may have overflowed."""
    is_huge = b.less(HUGE, x)
    result = _finite_log1p(b, b.select(is_huge, b.sub(x, 1), excess))
    return _keeping_infinity(b, x, b.select(is_huge, b.add(result, math.log(2)), result))


def with_sign_of(b: Builder, x: Value, magnitude: Value) -> Value:
    return b.select(b.less(x, 0), b.emit("NEG", magnitude), magnitude)
