"""Products of 8-bit integers with exact int32 results. No kernel gives those, so they are float products."""

import math
from collections.abc import Callable

from encircle.errors import unsupported_unless
from encircle.ir.affine import limits
from encircle.ir.builder import Builder
from encircle.ir.dims import Shape
from encircle.ir.dtypes import FLOAT32, INT32
from encircle.ir.graph import Value
from encircle.lowering.arguments import fixed
from encircle.lowering.families.qlinear import in_float
from encircle.lowering.families.quantize import dequantize
from encircle.lowering.registry import lowering
from encircle.lowering.scope import Node

_EXACT = 2**24
"""Up to here float32 holds every integer."""
_LIMITS = "the number of terms in a sum must be known, and at most 32,768"


@lowering("MatMulInteger", limits=_LIMITS)
def matmul(
    b: Builder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, node: Node
) -> Value:
    weights = _centred(b, w, w_zero, axis=-1)
    terms = w.shape[-2:-1] or w.shape

    def product(digits: Value) -> Value:
        return in_float(b, node, "MatMul", digits, weights)

    return _exactly(b, product, _centred(b, x, x_zero, axis=-2), _reach(x, x_zero), _gain(terms, w, w_zero))


@lowering("ConvInteger", limits=_LIMITS)
def conv(
    b: Builder,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    node: Node,
    **attributes: object,
) -> Value:
    weights = _centred(b, w, w_zero, axis=0)

    def product(digits: Value) -> Value:
        return in_float(b, node, "Conv", digits, weights, **attributes)

    return _exactly(b, product, _centred(b, x, x_zero, axis=1), _reach(x, x_zero), _gain(w.shape[1:], w, w_zero))


def _centred(b: Builder, x: Value, zero_point: Value | None, axis: int) -> Value:
    """x - zero_point as floats. Weights stay one byte each in the file."""
    return dequantize(b, x, b.full(zero_point.shape if zero_point else (), 1, FLOAT32), zero_point, axis=axis)


def _reach(x: Value, zero_point: Value | None) -> int:
    """The largest magnitude of x - zero_point."""
    low, high = limits(x.dtype)
    if zero_point and not zero_point.is_constant:
        return high - low
    zero_points: list[int] = zero_point.array.ravel().tolist() if zero_point else [0]
    return max(high - min(zero_points), max(zero_points) - low)


def _gain(terms: Shape, w: Value, zero_point: Value | None) -> int:
    """By how much a sum of products with these weights can exceed its largest input."""
    return math.prod(fixed(terms, "the number of terms in a sum")) * _reach(w, zero_point)


def _exactly(b: Builder, product: Callable[[Value], Value], x: Value, reach: int, gain: int) -> Value:
    """A linear function of `x`, applied to digits of `x` that are so small that no sum is rounded."""
    if reach * gain <= _EXACT:
        return b.cast(product(x), INT32)
    unsupported_unless(2 * gain <= _EXACT, "its sums have too many terms to be exact in float32")
    base = 2 ** ((_EXACT // gain).bit_length() - 1)
    upper = b.emit("FLOOR", b.mul(x, 1 / base))
    lowest_digit = b.cast(product(b.sub(x, b.mul(upper, base))), INT32)
    return b.add(lowest_digit, b.mul(_exactly(b, product, upper, math.ceil(reach / base), gain), base))
