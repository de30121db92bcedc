"""Operators that combine the elements along some axes. Axes are never negative."""

from collections.abc import Callable
from typing import Any

import numpy as np

from encircle.ir.dtypes import INT32, Array, highest, lowest
from encircle.ir.graph import Value
from encircle.ir.operators.table import Result, operator, replaced

REDUCTIONS: dict[str, Callable[..., Any]] = {
    "SUM": np.sum,
    "MEAN": np.mean,
    "REDUCE_PROD": np.prod,
    "REDUCE_MAX": lambda x, **where: np.max(x, initial=lowest(x.dtype), **where),
    "REDUCE_MIN": lambda x, **where: np.min(x, initial=highest(x.dtype), **where),
    "REDUCE_ANY": np.any,
    "REDUCE_ALL": np.all,
}
ALONG_LAST_AXIS = ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "LOCAL_RESPONSE_NORMALIZATION")


def reduction(x: Value, *, axes: tuple[int, ...], keep_dims: bool) -> Result:
    return x.dtype, [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep_dims or axis not in axes]


def _value_rule(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, keep_dims: function(x, axis=axes, keepdims=keep_dims)


for _kind, _function in REDUCTIONS.items():
    _rule = _value_rule(_function)
    _on_dims = _rule if _kind in ("SUM", "REDUCE_PROD") else None
    operator(_kind, evaluate=_rule, evaluate_dims=_on_dims, operands=(0, "axes"))(reduction)


@operator("ARG_MAX", evaluate=np.argmax, operands=(0, "axis"))
@operator("ARG_MIN", evaluate=np.argmin, operands=(0, "axis"))
def position(x: Value, *, axis: int) -> Result:
    """Ties give the first index."""
    return INT32, replaced(x.shape, axis)


def _cumulative_sum(x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    rows = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])
    return np.moveaxis(np.cumsum(rows, 0)[:: -1 if reverse else 1], 0, axis)


@operator("CUMSUM", evaluate=_cumulative_sum, operands=(0, "axis"))
def cumulative_sum(x: Value, *, axis: int, exclusive: bool, reverse: bool) -> Result:
    return x.dtype, x.shape


@operator(*ALONG_LAST_AXIS)
def normalization(x: Value, **_: float) -> Result:
    """Only LOCAL_RESPONSE_NORMALIZATION has attributes: radius, bias, alpha and beta."""
    return x.dtype, x.shape
