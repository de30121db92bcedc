"""Operators that work on each element, with NumPy's broadcasting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.dims import Dim
from encircle.ir.dtypes import BOOL, FLOAT32, INT32, INT64, Array, DType, is_integer
from encircle.ir.graph import Value
from encircle.ir.operators.table import Result, UndecidedError, broadcast_shapes, operator

ValueRule = Callable[..., Any]
CLAMPS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
"""Those that ADD, SUB, MUL, DIV and the network operators can take as their `activation` are the first three."""


def _clamp(low: float, high: float) -> ValueRule:
    return lambda x: np.maximum(x, low) if high == math.inf else np.clip(x, low, high)


def _activated(function: ValueRule) -> ValueRule:
    return lambda x, y, activation=None: UNARY[activation](function(x, y)) if activation else function(x, y)


def _divide(x: Array, y: Array) -> Array:
    """Integers round toward zero, in ONNX and TFLite alike."""
    quotient: Array = (x - np.fmod(x, y)) // y if is_integer(x.dtype) else x / y
    return quotient


def _power(x: Array, y: Array) -> Array:
    power: Array = x.astype(np.float64) ** y if is_integer(x.dtype) and (y < 0).any() else x**y
    return power


def _divide_dims(x: Dim, y: Dim) -> Dim:
    _decided(dims.at_least(y, 0), False)
    return dims.if_negative(x, -(-x // y), x // y)


def _decided(yes: bool, no: bool) -> bool:
    if not yes and not no:
        raise UndecidedError
    return yes


def _less(x: Dim, y: Dim) -> bool:
    return _decided(dims.at_least(y, x + 1), dims.at_least(x, y))


def _equal(x: Dim, y: Dim) -> bool:
    return _decided(x == y, dims.differ(x, y))


def _cast_dims(x: Array, dtype: DType) -> Array:
    _decided(dtype in (INT32, INT64), False)
    return x


UNARY: dict[str, ValueRule] = {
    "ABS": np.abs,
    "CEIL": np.ceil,
    "COS": np.cos,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "ERF": np.vectorize(math.erf, otypes=[float]),  # no target has it; GELU is recognized before it is rewritten
    "EXP": np.exp,
    "FLOOR": np.floor,
    "HARD_SWISH": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LEAKY_RELU": lambda x, alpha: np.where(x > 0, x, x * alpha),
    "LOG": np.log,
    "LOGICAL_NOT": np.logical_not,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "NEG": np.negative,
    "ROUND": np.round,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SIGN": np.sign,
    "SIN": np.sin,
    "SQRT": np.sqrt,
    "SQUARE": np.square,
    "TANH": np.tanh,
    **{kind: _clamp(*limits) for kind, limits in CLAMPS.items()},
}
ARITHMETIC: dict[str, ValueRule] = {
    "ADD": _activated(np.add),
    "SUB": _activated(np.subtract),
    "MUL": _activated(np.multiply),
    "DIV": _activated(_divide),
    "ATAN2": np.arctan2,
    "BITWISE_XOR": np.bitwise_xor,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "POW": _power,
    "PRELU": lambda x, slope: np.where(x >= 0, x, x * slope),
    "RIGHT_SHIFT": np.right_shift,
    "SQUARED_DIFFERENCE": lambda x, y: np.square(x - y),
}
COMPARISONS: dict[str, ValueRule] = {
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
}
_ON_DIMS: dict[str, ValueRule] = {
    "ABS": lambda x: dims.maximum(x, -x),
    "NEG": lambda x: -x,
    "ADD": lambda x, y: x + y,
    "SUB": lambda x, y: x - y,
    "MUL": lambda x, y: x * y,
    "DIV": _divide_dims,
    "FLOOR_DIV": lambda x, y: x // y,
    "FLOOR_MOD": lambda x, y: x % y,
    "MAXIMUM": dims.maximum,
    "MINIMUM": dims.minimum,
    "EQUAL": _equal,
    "NOT_EQUAL": lambda x, y: not _equal(x, y),
    "LESS": _less,
    "LESS_EQUAL": lambda x, y: not _less(y, x),
    "GREATER": lambda x, y: _less(y, x),
    "GREATER_EQUAL": lambda x, y: not _less(x, y),
}
ELEMENTWISE = frozenset({*UNARY, *ARITHMETIC, *COMPARISONS, "GELU", "CAST", "SELECT_V2"})


@operator("GELU")  # attribute: approximate
def unary(x: Value, **_: object) -> Result:
    return x.dtype, x.shape


def arithmetic(x: Value, y: Value, activation: str | None = None) -> Result:
    invalid_unless(x.dtype == y.dtype, "operands have different types: {} and {}", x.dtype, y.dtype)
    return x.dtype, broadcast_shapes(x.shape, y.shape)


def comparison(x: Value, y: Value) -> Result:
    return BOOL, arithmetic(x, y)[1]


for _family, _infer in ((UNARY, unary), (ARITHMETIC, arithmetic), (COMPARISONS, comparison)):
    for _kind, _evaluate in _family.items():
        _on_dims = np.vectorize(_ON_DIMS[_kind], otypes=[object]) if _kind in _ON_DIMS else None
        operator(_kind, evaluate=_evaluate, evaluate_dims=_on_dims)(_infer)


@operator("SELECT_V2", moves=lambda condition, x, y: np.where(condition.astype(bool), x, y))
def select(condition: Value, x: Value, y: Value) -> Result:
    invalid_unless(condition.dtype == BOOL, "the condition is {}, not bool", condition.dtype)
    return arithmetic(x, y)[0], broadcast_shapes(condition.shape, x.shape, y.shape)


@operator("CAST", evaluate=lambda x, dtype: x.astype(dtype), evaluate_dims=_cast_dims)
def cast(x: Value, *, dtype: DType) -> Result:
    return dtype, x.shape


@operator("QUANTIZE")
def quantize(x: Value, *, dtype: DType, quantization: object) -> Result:
    """The parameters are an attribute, and the result is plain integers, until integer kernels are chosen."""
    return dtype, x.shape


@operator("DEQUANTIZE")
def dequantize(x: Value, *, quantization: object = None) -> Result:
    """Never folded, so that weights stay small. Without `quantization` it widens float16."""
    return FLOAT32, x.shape
