"""Folds the elementwise operators for which NumPy has no function, on arrays and on dynamic dimensions."""

import math
from typing import Any

import numpy as np

from encircle.ir import dims
from encircle.ir.dims import Dim
from encircle.ir.dtypes import INT32, INT64, Array, DType, is_integer
from encircle.ir.operators.table import UndecidedError, ValueRule

CLAMPS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
"""Each of these activations clamps to this lower and upper limit."""


def clamp(kind: str) -> ValueRule:
    low, high = CLAMPS[kind]
    return lambda x: np.maximum(x, low) if high == math.inf else np.clip(x, low, high)


def activated(function: ValueRule) -> ValueRule:
    def evaluate(x: Array, y: Array, activation: str | None = None) -> Any:
        return clamp(activation)(function(x, y)) if activation else function(x, y)

    return evaluate


def leaky_relu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, x * alpha)


def divide(x: Array, y: Array) -> Array:
    """Integers round toward zero, in ONNX and TFLite alike."""
    quotient: Array = (x - np.fmod(x, y)) // y if is_integer(x.dtype) else x / y
    return quotient


def power(x: Array, y: Array) -> Array:
    result: Array = x.astype(np.float64) ** y if is_integer(x.dtype) and (y < 0).any() else x**y
    return result


def divide_dims(x: Dim, y: Dim) -> Dim:
    _decided(dims.at_least(y, 0), False)
    return dims.if_negative(x, -(-x // y), x // y)


def _decided(yes: bool, no: bool) -> bool:
    if not yes and not no:
        raise UndecidedError
    return yes


def less_dims(x: Dim, y: Dim) -> bool:
    return _decided(dims.at_least(y, x + 1), dims.at_least(x, y))


def equal_dims(x: Dim, y: Dim) -> bool:
    return _decided(x == y, dims.differ(x, y))


def differ_dims(x: Dim, y: Dim) -> bool:
    return not equal_dims(x, y)


def at_least_dims(x: Dim, y: Dim) -> bool:
    return not less_dims(x, y)


def cast_dims(x: Array, dtype: DType) -> Array:
    _decided(dtype in (INT32, INT64), False)
    return x
