"""Decomposes activations, arithmetic on floats, comparisons and logic."""

import functools
import math

from encircle.ir import BOOL, FLOAT32, INT32, Builder, Value
from encircle.ir.operators.table import broadcast_shapes
from encircle.ir.operators.value_rules import CLAMPS
from encircle.targets.decompositions.registry import BOOLS, FLOATS, INTEGERS, SIGNED, decomposes
from encircle.targets.decompositions.special_functions import atan2, erf, tanh

_LARGEST_MULTIPLIED_POWER = 64
_MIRRORED = {"LESS": "GREATER", "GREATER": "LESS", "LESS_EQUAL": "GREATER_EQUAL", "GREATER_EQUAL": "LESS_EQUAL"}


def clamp(low: float, high: float, b: Builder, x: Value) -> Value:
    return b.maximum(x, low) if high == math.inf else b.clip(x, low, high)


def mirrored(kind: str, b: Builder, x: Value, y: Value) -> Value:
    return b.emit(kind, y, x)


def with_broadcast_operands(kind: str, b: Builder, x: Value, y: Value) -> Value:
    """Broadcast both operands first, for a kernel that does not broadcast."""
    shape = broadcast_shapes(x.shape, y.shape)
    return b.emit(kind, b.broadcast_to(x, shape), b.broadcast_to(y, shape))


for _kind, _limits in CLAMPS.items():
    decomposes(_kind)(functools.partial(clamp, *_limits))
for _kind, _mirror in _MIRRORED.items():
    decomposes(_kind)(functools.partial(mirrored, _mirror))
decomposes("ATAN2")(functools.partial(with_broadcast_operands, "ATAN2"))
decomposes("MUL")(functools.partial(with_broadcast_operands, "MUL"))
decomposes("ATAN2")(atan2)
decomposes("ERF")(erf)
decomposes("TANH")(tanh)


@decomposes("HARD_SWISH")
def hard_swish(b: Builder, x: Value) -> Value:
    return b.mul(b.mul(x, 1 / 6), b.emit("RELU6", b.add(x, 3)))


@decomposes("PRELU")
def prelu(b: Builder, x: Value, slope: Value) -> Value:
    return b.add(b.emit("RELU", x), b.mul(b.minimum(x, 0), slope))


@decomposes("LEAKY_RELU")
def leaky_relu(b: Builder, x: Value, *, alpha: float) -> Value:
    return prelu(b, x, b.like(alpha, x))


@decomposes("ELU")
def elu(b: Builder, x: Value) -> Value:
    return b.add(b.emit("RELU", x), b.sub(b.emit("EXP", b.minimum(x, 0)), 1))


@decomposes("GELU")
def gelu(b: Builder, x: Value, *, approximate: bool = False) -> Value:
    if approximate:
        cubic = b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715), 1))
        step = b.emit("TANH", b.mul(cubic, math.sqrt(2 / math.pi)))
    else:
        step = b.emit("ERF", b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(step, 1))


@decomposes("LOGISTIC")
def logistic(b: Builder, x: Value) -> Value:
    return b.div(1, b.add(b.emit("EXP", b.emit("NEG", x)), 1))


@decomposes("CEIL", of=FLOATS)
def ceil(b: Builder, x: Value) -> Value:
    return b.emit("NEG", b.emit("FLOOR", b.emit("NEG", x)))


@decomposes("NEG")
def negate(b: Builder, x: Value) -> Value:
    return b.sub(0, x)


@decomposes("SUB", of=FLOATS + SIGNED)
def subtract(b: Builder, x: Value, y: Value) -> Value:
    return b.add(x, b.mul(y, -1))


@decomposes("ABS")
def absolute(b: Builder, x: Value) -> Value:
    return x if x.dtype.kind == "u" else b.maximum(x, b.emit("NEG", x))


@decomposes("SIGN", of=INTEGERS)
def integer_sign(b: Builder, x: Value) -> Value:
    return b.sub(b.cast(b.less(0, x), x.dtype), b.cast(b.less(x, 0), x.dtype))


@decomposes("SIGN", of=FLOATS)
def sign(b: Builder, x: Value) -> Value:
    """Select 1 or -1, and pass zero and NaN through as they are."""
    return b.select(b.less(0, x), b.like(1, x), b.select(b.less(x, 0), -1, x))


@decomposes("SQUARE")
def square(b: Builder, x: Value) -> Value:
    return b.mul(x, x)


@decomposes("SQUARED_DIFFERENCE")
def squared_difference(b: Builder, x: Value, y: Value) -> Value:
    return b.emit("SQUARE", b.sub(x, y))


@decomposes("RSQRT")
def reciprocal_root(b: Builder, x: Value) -> Value:
    return b.div(1, b.emit("SQRT", x))


@decomposes("POW")
def whole_power(b: Builder, x: Value, y: Value) -> Value | None:
    exponent = y.scalar
    least = -_LARGEST_MULTIPLIED_POWER if x.dtype == FLOAT32 else 0
    if exponent is None or not least <= exponent <= _LARGEST_MULTIPLIED_POWER or exponent % 1:
        return None
    if exponent == 0:
        return b.full(broadcast_shapes(x.shape, y.shape), 1, x.dtype)
    x = power = b.div(1, x) if exponent < 0 else x
    for bit in f"{int(abs(exponent)):b}"[1:]:
        power = b.mul(power, power)
        power = b.mul(power, x) if bit == "1" else power
    return b.broadcast_to(power, y.shape)


@decomposes("POW", of=FLOATS)
def fractional_power(b: Builder, x: Value, y: Value) -> Value | None:
    """Compute exp(y * log(x)), which gives NaN for a negative base, as POW does."""
    if y.scalar is None or not math.isfinite(y.scalar) or y.scalar % 1 == 0:
        return None
    return b.emit("EXP", b.mul(b.emit("LOG", x), y))


@decomposes("POW", of=FLOATS)
def power_of_magnitude(b: Builder, x: Value, y: Value) -> Value | None:
    """Raise the absolute value and restore the sign, for a kernel that takes the logarithm of its base."""
    if x.made_by("ABS"):
        return None
    parity = b.binary("FLOOR_MOD", y, 2)
    sign = b.select(b.equal(parity, b.emit("FLOOR", parity)), b.sub(1, b.mul(parity, 2)), math.nan)
    magnitude = b.binary("POW", b.emit("ABS", b.select(b.equal(y, 0), 1, x)), y)
    return b.mul(magnitude, b.select(b.less(x, 0), sign, 1))


@decomposes("FLOOR_DIV", of=FLOATS)
def floor_divide(b: Builder, x: Value, y: Value) -> Value:
    return b.emit("FLOOR", b.div(x, y))


@decomposes("MAXIMUM", of=FLOATS)
def maximum(b: Builder, x: Value, y: Value) -> Value:
    return b.emit("NEG", b.minimum(b.emit("NEG", x), b.emit("NEG", y)))


@decomposes("MINIMUM", of=FLOATS)
def minimum(b: Builder, x: Value, y: Value) -> Value:
    return b.emit("NEG", b.maximum(b.emit("NEG", x), b.emit("NEG", y)))


@decomposes("NOT_EQUAL")
def not_equal(b: Builder, x: Value, y: Value) -> Value:
    return b.emit("LOGICAL_NOT", b.equal(x, y))


@decomposes("LOGICAL_NOT")
def logical_not(b: Builder, x: Value) -> Value:
    return b.equal(b.cast(x, FLOAT32), 0)


def with_whole_operand_first(kind: str, b: Builder, x: Value, y: Value) -> Value | None:
    """Put the operand of the result's shape first, or else count in integers, as onert cannot broadcast booleans."""
    shape = broadcast_shapes(x.shape, y.shape)
    if x.shape == shape:
        return None
    if y.shape == shape:
        return b.emit(kind, y, x)
    return b.less(int(kind == "LOGICAL_AND"), b.add(b.cast(x, INT32), b.cast(y, INT32)))


for _kind in ("LOGICAL_AND", "LOGICAL_OR"):
    decomposes(_kind)(functools.partial(with_whole_operand_first, _kind))


@decomposes("LOGICAL_AND")
def logical_and(b: Builder, x: Value, y: Value) -> Value:
    return b.cast(b.mul(b.cast(x, FLOAT32), b.cast(y, FLOAT32)), BOOL)


@decomposes("LOGICAL_OR")
def logical_or(b: Builder, x: Value, y: Value) -> Value:
    return b.cast(b.add(b.cast(x, FLOAT32), b.cast(y, FLOAT32)), BOOL)


@decomposes("SELECT_V2", of=FLOATS)
def select_among_equals(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    shape = broadcast_shapes(condition.shape, x.shape, y.shape)
    choices = [b.reshape(choice, ()) if choice.size == 1 else b.broadcast_to(choice, shape) for choice in (x, y)]
    return b.broadcast_to(b.select(condition, *choices), shape)


@decomposes("SELECT_V2")
def select_among_whole_tensors(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    """Broadcast every operand to the shape of the result, except for a constant scalar."""
    shape = broadcast_shapes(condition.shape, x.shape, y.shape)
    choices = [b.reshape(v, ()) if v.is_constant and v.size == 1 else b.broadcast_to(v, shape) for v in (x, y)]
    return b.select(b.broadcast_to(condition, shape), *choices)


@decomposes("SELECT_V2", of=BOOLS)
def select_truth(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    otherwise = b.binary("LOGICAL_AND", b.emit("LOGICAL_NOT", condition), y)
    return b.binary("LOGICAL_OR", b.binary("LOGICAL_AND", condition, x), otherwise)
