"""Lowers elementwise arithmetic, comparisons and selections, with broadcasting."""

import functools
import math

from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.families.transcendental import with_sign_of
from encircle.ir import BOOL, FLOAT32, Builder, Value, is_float
from encircle.ir.builder import axis_of

# Each of these ONNX operators is one operator of the IR.
UNARY = {
    "Abs": "ABS",
    "Ceil": "CEIL",
    "Cos": "COS",
    "Erf": "ERF",
    "Exp": "EXP",
    "Floor": "FLOOR",
    "Log": "LOG",
    "Neg": "NEG",
    "Not": "LOGICAL_NOT",
    "Round": "ROUND",
    "Sigmoid": "LOGISTIC",
    "Sign": "SIGN",
    "Sin": "SIN",
    "Sqrt": "SQRT",
    "Tanh": "TANH",
}
BINARY = {
    "Add": "ADD",
    "Sub": "SUB",
    "Mul": "MUL",
    "Div": "DIV",
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "And": "LOGICAL_AND",
    "Or": "LOGICAL_OR",
    "Xor": "NOT_EQUAL",
}
FLOAT32_MAX = float.fromhex("0x1.fffffep127")


def aligned(b: Builder, y: Value, x: Value, axis: int | None) -> Value:
    """Reshape `y` to broadcast as before opset 7, where `axis` says at which axis of `x` the axes of `y` start."""
    if axis is None or y.size == 1:
        return y
    return b.reshape(y, y.shape + (1,) * (x.rank - axis_of(axis, x.rank) - y.rank))


@lowering(*UNARY)
def unary(b: Builder, x: Value, *, node: Node) -> Value:
    return b.emit(UNARY[node.op_type], x)


@lowering(*BINARY)
def binary(b: Builder, x: Value, y: Value, *, node: Node, broadcast: int = 0, axis: int | None = None) -> Value:
    return b.emit(BINARY[node.op_type], x, aligned(b, y, x, axis) if broadcast else y)


@lowering("Max", "Min", limits="the kernels may give the other operand for NaN")
def extreme(b: Builder, *operands: Value, node: Node) -> Value:
    return functools.reduce(b.maximum if node.op_type == "Max" else b.minimum, operands)


@lowering("Sum")
def total(b: Builder, *operands: Value) -> Value:
    return functools.reduce(b.add, operands)


@lowering("Mean")
def mean(b: Builder, *operands: Value) -> Value:
    return b.div(total(b, *operands), len(operands))


@lowering("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return b.div(1, x)


@lowering("Mod")
def mod(b: Builder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    """Return the remainder with the sign of `y`, or with `fmod` the sign of `x`."""
    if not fmod or x.dtype.kind == "u":
        return b.binary("FLOOR_MOD", x, y)
    if not is_float(x.dtype):
        return b.sub(x, b.mul(b.div(x, y), y))
    return with_sign_of(b, x, b.binary("FLOOR_MOD", b.emit("ABS", x), b.emit("ABS", y)))


@lowering("Pow")
def power(b: Builder, x: Value, y: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    y = aligned(b, y, x, axis) if broadcast else y
    if y.scalar is not None and (cheap := _constant_power(b, x, y.scalar)):
        return b.broadcast_to(cheap, y.shape)
    if is_float(x.dtype):
        return b.binary("POW", x, b.cast(y, x.dtype))
    whole = _integer_power(b, x, b.cast(y, x.dtype))
    if not is_float(y.dtype):
        return whole
    # float32 would round a whole power beyond 2**24.
    fractional = b.cast(b.binary("POW", b.cast(x, FLOAT32), y), x.dtype)
    return b.select(b.equal(b.emit("FLOOR", y), y), whole, fractional)


def _constant_power(b: Builder, x: Value, exponent: float) -> Value | None:
    """Return the power without POW, which is many times slower, or None if the exponent has no such form."""
    match exponent, is_float(x.dtype):
        case 1, _:
            return x
        case 2, True:
            return b.emit("SQUARE", x)
        case 0.5, True:
            return b.emit("SQRT", x)
        case -0.5, True:
            return b.div(1, b.emit("SQRT", x))
        case -1, True:
            return b.div(1, x)
        case 2 | 3 | 4, _:
            return functools.reduce(b.mul, [x] * int(exponent))
    return None


def _integer_power(b: Builder, x: Value, y: Value) -> Value:
    """Raise integers to a power. POW fails on a negative exponent, whose result is 0 unless the base is 1 or -1."""
    if y.is_constant and (y.array >= 0).all():
        return b.binary("POW", x, y)
    vanishes = b.binary("LOGICAL_AND", b.less(y, 0), b.less(1, b.emit("ABS", x)))
    return b.select(vanishes, 0, b.binary("POW", x, b.emit("ABS", y)))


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
    """Clip `x`. Where the limits cross, the upper one wins."""
    if low:
        x = b.maximum(x, b.reshape(low, ()))
    return b.minimum(x, b.reshape(high, ())) if high else x


@lowering("Clip")
def clip_by_attributes(b: Builder, x: Value, *, min: float = -FLOAT32_MAX, max: float = FLOAT32_MAX) -> Value:
    low, high = (b.constant(limit, FLOAT32) if abs(limit) != FLOAT32_MAX else None for limit in (min, max))
    return clip(b, x, low, high)
