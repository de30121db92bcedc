"""Approximates erf, tanh and atan2 with operators that every target has. The fits are minimax in relative error."""

import functools
import math

from encircle.ir import Builder, Value

ERF_POLYNOMIAL = (
    1.41933305e-07,
    -5.66976839e-06,
    8.76440052e-05,
    -6.1979803e-04,
    -1.91820257e-04,
    0.102769053,
    1.12837927,
)
"""erf(x) = tanh(x * P(x * x)) within 1e-7, highest power first. P grows beyond the fit, so x needs no clamp."""
ATAN_OFFSET = 0.176295881
ATAN_FRACTIONS = ((2.81965586, 8.08831277), (0.654009838, 2.13026883), (0.193362698, 1.15037042))
"""atan(t) / t = offset + the sum of a / (t * t + b), within 1e-9 for |t| <= 1."""
TANH_REACH = 0.4
TANH_FRACTION = (0.165726613, 2.08809199, 2.5028872)
"""tanh(x) / x = offset + a / (x * x + b), within 1e-7 for |x| <= TANH_REACH."""


def tanh(b: Builder, x: Value) -> Value:
    """Compute 2 * sigmoid(2 * x) - 1, except near zero, where that cancels and a rational fit takes over."""
    offset, weight, pole = TANH_FRACTION
    square = b.mul(x, x)
    near_zero = b.mul(x, b.add(b.div(weight, b.add(square, pole)), offset))
    elsewhere = b.sub(b.mul(b.emit("LOGISTIC", b.mul(x, 2)), 2), 1)
    return b.select(b.less(square, TANH_REACH**2), near_zero, elsewhere)


def erf(b: Builder, x: Value) -> Value:
    square = b.emit("SQUARE", x)
    total = b.like(ERF_POLYNOMIAL[0], x)
    for coefficient in ERF_POLYNOMIAL[1:]:
        total = b.add(b.mul(square, total), coefficient)
    return b.emit("TANH", b.mul(x, total))


def atan2(b: Builder, y: Value, x: Value) -> Value:
    """Compute the angle of the point (x, y), whose coordinates must not both be zero or both be infinite.

    The lowerings give either the sine and cosine of an angle, or x = 1.
    """
    height, width = b.emit("ABS", y), b.emit("ABS", x)
    steep = b.less(width, height)
    angle = _atan_of_fraction(b, b.div(b.select(steep, width, height), b.select(steep, height, width)))
    angle = b.select(steep, b.sub(math.pi / 2, angle), angle)
    if x.scalar is None or x.scalar < 0:
        angle = b.select(b.less(x, 0), b.sub(math.pi, angle), angle)
    return b.select(b.less(y, 0), b.emit("NEG", angle), angle)


def _atan_of_fraction(b: Builder, t: Value) -> Value:
    square = b.emit("SQUARE", t)
    fractions = [b.div(weight, b.add(square, pole)) for weight, pole in ATAN_FRACTIONS]
    return b.mul(t, b.add(functools.reduce(b.add, fractions), ATAN_OFFSET))
