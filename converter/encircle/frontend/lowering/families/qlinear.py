"""Lowers the QLinear operators, as the QDQ that they abbreviate, and the products of 8-bit integers.

No kernel gives such a product in int32, so it is computed exactly in floats.
"""

import math
from collections.abc import Callable, Sequence

from encircle.errors import unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node, lower_as
from encircle.frontend.lowering.families.quantize import dequantize, quantize
from encircle.frontend.lowering.helpers.arguments import fixed
from encircle.frontend.lowering.helpers.sliding_windows import Ints
from encircle.ir import FLOAT32, INT32, Builder, Shape, Value
from encircle.ir.quantize_in_float import limits

_EXACT = 2**24
"""float32 holds every integer up to this."""
_LIMITS = "the number of terms in a sum must be known, and at most 32,768"


@lowering("MatMulInteger", limits=_LIMITS)
def matmul_integer(
    b: Builder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, node: Node
) -> Value:
    weights = _centred(b, w, w_zero, axis=-1)
    terms = w.shape[-2:-1] or w.shape

    def product(digits: Value) -> Value:
        return lower_as(b, node, "MatMul", digits, weights)

    return _exactly(b, product, _centred(b, x, x_zero, axis=-2), _reach(x, x_zero), _gain(terms, w, w_zero))


@lowering("ConvInteger", limits=_LIMITS)
def conv_integer(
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
        return lower_as(b, node, "Conv", digits, weights, **attributes)

    return _exactly(b, product, _centred(b, x, x_zero, axis=1), _reach(x, x_zero), _gain(w.shape[1:], w, w_zero))


def _centred(b: Builder, x: Value, zero_point: Value | None, axis: int) -> Value:
    """Return x - zero_point as floats. Weights stay one byte each in the file."""
    return dequantize(b, x, b.full(zero_point.shape if zero_point else (), 1, FLOAT32), zero_point, axis=axis)


def _reach(x: Value, zero_point: Value | None) -> int:
    """Return the largest possible magnitude of x - zero_point."""
    low, high = limits(x.dtype)
    if zero_point and not zero_point.is_constant:
        return high - low
    zero_points: list[int] = zero_point.array.ravel().tolist() if zero_point else [0]
    return max(high - min(zero_points), max(zero_points) - low)


def _gain(terms: Shape, w: Value, zero_point: Value | None) -> int:
    """Return the factor by which a sum of products with these weights can exceed its largest input."""
    return math.prod(fixed(terms, "the number of terms in a sum")) * _reach(w, zero_point)


def _exactly(b: Builder, product: Callable[[Value], Value], x: Value, reach: int, gain: int) -> Value:
    """Return the linear function `product` of `x` in int32.

    `x` is split into digits so small that no sum is rounded.
    """
    if reach * gain <= _EXACT:
        return b.cast(product(x), INT32)
    unsupported_unless(2 * gain <= _EXACT, "its sums have too many terms to be exact in float32")
    base = 2 ** ((_EXACT // gain).bit_length() - 1)
    upper = b.emit("FLOOR", b.mul(x, 1 / base))
    lowest_digit = b.cast(product(b.sub(x, b.mul(upper, base))), INT32)
    return b.add(lowest_digit, b.mul(_exactly(b, product, upper, math.ceil(reach / base), gain), base))


def _finish(b: Builder, y: Value, scale: Value, zero_point: Value | None, like: Value, axis: int = 1) -> Value:
    """Quantize the result `y`. Without a zero point, it gets the type of `like`."""
    return quantize(b, y, scale, zero_point or b.constant(0, like.dtype), axis=axis)


def _real_bias(b: Builder, bias: Value | None, x_scale: Value, w_scale: Value) -> Value | None:
    return bias and b.mul(b.cast(bias, FLOAT32), b.mul(b.reshape(x_scale, ()), w_scale))


@lowering("QLinearConv", "com.microsoft::QLinearConv")
def conv(
    b: Builder,
    *inputs: Value | None,
    auto_pad: str | None = None,
    channels_last: int = 0,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    node: Node,
) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = (*inputs, None)[:9]
    assert x and x_scale and w and w_scale and y_scale
    image = b.move_axis(dequantize(b, x, x_scale, x_zero), -1 if channels_last else 1, 1)
    operands = image, dequantize(b, w, w_scale, w_zero, axis=0), _real_bias(b, bias, x_scale, w_scale)
    window = {"auto_pad": auto_pad, "dilations": dilations, "kernel_shape": kernel_shape, "pads": pads}
    y = lower_as(b, node, "Conv", *operands, group=group, strides=strides, **window)
    return _finish(b, b.move_axis(y, 1, -1 if channels_last else 1), y_scale, y_zero, x)


@lowering("QLinearMatMul")
def matmul(b: Builder, *inputs: Value, node: Node) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs
    operands = dequantize(b, x, x_scale, x_zero, axis=-2), dequantize(b, w, w_scale, w_zero, axis=-1)
    return _finish(b, lower_as(b, node, "MatMul", *operands), y_scale, y_zero, x, axis=-2)


@lowering("com.microsoft::QGemm")
def gemm(b: Builder, *inputs: Value | None, alpha: float = 1, transA: int = 0, transB: int = 0, node: Node) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, bias, y_scale, y_zero = (*inputs, None, None, None)[:9]
    assert x and x_scale and w and w_scale
    w_scale = b.mul(w_scale, alpha)
    operands = dequantize(b, x, x_scale, x_zero), dequantize(b, w, w_scale, w_zero, axis=0 if transB else 1)
    y = lower_as(b, node, "Gemm", *operands, _real_bias(b, bias, x_scale, w_scale), transA=transA, transB=transB)
    return _finish(b, y, y_scale, y_zero, x) if y_scale else y


@lowering("com.microsoft::QLinearAdd", "com.microsoft::QLinearMul")
def binary(b: Builder, *inputs: Value | None, node: Node) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero_point = (*inputs, None)[:8]
    assert x and x_scale and y and y_scale and scale
    operands = dequantize(b, x, x_scale, x_zero), dequantize(b, y, y_scale, y_zero)
    return _finish(b, lower_as(b, node, _float_type(node), *operands), scale, zero_point, x)


@lowering(
    "com.microsoft::QLinearAveragePool",
    "com.microsoft::QLinearGlobalAveragePool",
    "com.microsoft::QLinearLeakyRelu",
    "com.microsoft::QLinearReduceMean",
    "com.microsoft::QLinearSigmoid",
    "com.microsoft::QLinearSoftmax",
)
def unary(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: int = 0,
    node: Node,
    **attributes: object,
) -> Value:
    real = dequantize(b, x, x_scale, x_zero)
    if _float_type(node) == "Softmax":  # Its default axis is the last, whichever opset it names.
        attributes.setdefault("axis", -1)
    y = lower_as(b, node, _float_type(node), b.move_axis(real, -1, 1) if channels_last else real, **attributes)
    return _finish(b, b.move_axis(y, 1, -1) if channels_last else y, y_scale, y_zero, x)


@lowering("com.microsoft::QLinearConcat")
def concat(b: Builder, scale: Value, zero_point: Value, *triples: Value, axis: int) -> Value:
    return quantize(b, b.concat(_dequantize_each(b, triples), axis), scale, zero_point)


@lowering("com.microsoft::QLinearWhere")
def where(b: Builder, condition: Value, *inputs: Value) -> Value:
    *triples, scale, zero_point = inputs
    return quantize(b, b.select(condition, *_dequantize_each(b, triples)), scale, zero_point)


def _dequantize_each(b: Builder, triples: Sequence[Value]) -> list[Value]:
    """Dequantize each tensor in `triples`, which lists a tensor, its scale and its zero point, and so on."""
    return [dequantize(b, *triples[start : start + 3]) for start in range(0, len(triples), 3)]


def _float_type(node: Node) -> str:
    return node.op_type.partition("QLinear")[2]
