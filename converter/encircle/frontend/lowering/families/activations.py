"""Lowers the activation functions."""

from encircle.errors import invalid_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.families.transcendental import expm1
from encircle.ir import FLOAT32, Builder, Value, is_float

_ATANH_FIT = (1.2393345, 0.115286884, 1.04937501, 1.37954863)
"""With these as c, 2 * atanh(s) / s = c0 + c1 * s * s + c2 / (c3 - s * s), within 2e-8 for |s| <= 1/3."""


@lowering("Relu")
def relu(b: Builder, x: Value) -> Value:
    return b.emit("RELU", x) if is_float(x.dtype) else b.maximum(x, 0)


@lowering("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    if alpha == 0:
        return relu(b, x)
    return x if alpha == 1 else b.emit("LEAKY_RELU", x, alpha=alpha)


@lowering("PRelu", since=7)
def prelu(b: Builder, x: Value, slope: Value) -> Value:
    if not is_float(x.dtype):
        return b.add(b.maximum(x, 0), b.mul(b.minimum(x, 0), slope))
    return b.binary("PRELU", x, slope) if slope.scalar is None else leaky_relu(b, x, alpha=slope.scalar)


@lowering("PRelu")
def prelu_by_channel(b: Builder, x: Value, slope: Value) -> Value:
    """Lower PRelu before opset 7, which had no broadcasting and took a vector as one slope for each channel."""
    return prelu(b, x, b.reshape(slope, slope.shape + (1,) * (x.rank - 2)) if slope.rank == 1 else slope)


@lowering("Elu")
def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return leaky_relu(b, b.emit("ELU", x), alpha=alpha)


@lowering("Selu")
def selu(b: Builder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return b.mul(elu(b, x, alpha=alpha), gamma)


@lowering("Celu")
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha > 0:
        return b.mul(b.emit("ELU", b.div(x, alpha)), alpha)
    return b.select(b.less(0, x), x, b.mul(expm1(b, b.div(x, alpha)), alpha))


@lowering("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.clip(b.add(b.mul(x, alpha), beta), 0, 1)


@lowering("HardSwish")
def hard_swish(b: Builder, x: Value) -> Value:
    return b.emit("HARD_SWISH", x)


@lowering("Softplus")
def softplus(b: Builder, x: Value) -> Value:
    """Compute relu(x) + softplus(-|x|), so that nothing overflows, even in float16.

    log(1 + g) would round a small result to zero, so it is computed as 2 * atanh(g / (g + 2)).
    """
    growth = b.emit("EXP", b.emit("NEG", b.emit("ABS", x)))
    ratio = b.div(growth, b.add(growth, 2))
    square = b.mul(ratio, ratio)
    offset, slope, weight, pole = _ATANH_FIT
    factor = b.add(b.add(b.mul(square, slope), offset), b.div(weight, b.sub(pole, square)))
    return b.add(b.mul(ratio, factor), relu(b, x))


@lowering("Softsign")
def softsign(b: Builder, x: Value) -> Value:
    return b.div(x, b.add(b.emit("ABS", x), 1))


@lowering("Mish")
def mish(b: Builder, x: Value) -> Value:
    """Compute x * tanh(softplus(x)) as x * q / (2 - q), where q = p * (2 - p) and p = sigmoid(x)."""
    p = b.emit("LOGISTIC", x)
    q = b.mul(p, b.sub(2, p))
    return b.mul(x, b.div(q, b.sub(2, q)))


@lowering("Gelu")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    invalid_unless(approximate in ("none", "tanh"), "'{}' is no approximation of Gelu", approximate)
    return b.emit("GELU", x, approximate=approximate == "tanh")


@lowering("GeGLU")
def geglu(b: Builder, gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return b.mul(gelu(b, gate, approximate=approximate), x)


@lowering("Swish")
def swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.mul(x, b.emit("LOGISTIC", b.mul(x, alpha)))


@lowering("SwiGLU")
def swiglu(b: Builder, gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return b.mul(swish(b, gate, alpha=alpha), x)


@lowering("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.select(b.less(alpha, x), x, 0)


@lowering("Shrink", limits="integers beyond 2**24 are rounded")
def shrink(b: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = b.cast(x, FLOAT32)
    above = b.select(b.less(lambd, real), b.sub(real, bias), 0)
    return b.cast(b.select(b.less(real, -lambd), b.add(real, bias), above), x.dtype)
