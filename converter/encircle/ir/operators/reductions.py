"""Declares the operators that combine the elements along some axes. Axes are never negative."""

from functools import partial
from typing import Any

import numpy as np

from encircle.ir.dtypes import INT32, Array, highest, lowest
from encircle.ir.graph import Value
from encircle.ir.operators.table import Axes, Effect, Result, Role, Scales, ValueRule, kinds_with, operator, replaced
from encircle.ir.operators.versions import INT8_THEN_INT16


def reduction(x: Value, *, axes: tuple[int, ...], keep_dims: bool) -> Result:
    return x.dtype, [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep_dims or axis not in axes]


def _reduction(kind: str, function: ValueRule, effect: Effect, *, on_dims: bool = False, **traits: Any) -> None:
    def evaluate(x: Array, axes: tuple[int, ...], keep_dims: bool) -> Any:
        return function(x, axis=axes, keepdims=keep_dims)

    traits |= {"evaluate": evaluate, "evaluate_dims": evaluate if on_dims else None}
    operator(kind, Axes.REDUCED, effect, operands=(0, "axes"), options="Reducer", **traits)(reduction)


def _maximum(x: Array, **keywords: Any) -> Any:
    return np.max(x, initial=lowest(x.dtype), **keywords)


def _minimum(x: Array, **keywords: Any) -> Any:
    return np.min(x, initial=highest(x.dtype), **keywords)


_reduction("SUM", np.sum, Effect.MODULAR, on_dims=True, scales=Scales.FREE, versions={2: "int8"})
_reduction("MEAN", np.mean, Effect.COMPUTES, scales=Scales.FREE, versions=INT8_THEN_INT16)
_reduction("REDUCE_PROD", np.prod, Effect.MODULAR, on_dims=True, versions={2: "int8 int16"})
_reduction("REDUCE_MAX", _maximum, Effect.ORDERS, scales=Scales.SHARED, versions=INT8_THEN_INT16)
_reduction("REDUCE_MIN", _minimum, Effect.ORDERS, scales=Scales.SHARED, versions=INT8_THEN_INT16)
_reduction("REDUCE_ANY", np.any, Effect.COMPUTES)
_reduction("REDUCE_ALL", np.all, Effect.COMPUTES)
REDUCTIONS = kinds_with(Axes.REDUCED)

_search = partial(
    operator,
    results=(Role.INDICES,),
    operands=(0, "axis"),
    implied=lambda op: {"output_type": op.output.dtype},
    versions={2: "int8", 3: "bool"},
)


@_search("ARG_MAX", Axes.SEARCHED, Effect.ORDERS, evaluate=np.argmax, options="ArgMax")
@_search("ARG_MIN", Axes.SEARCHED, Effect.ORDERS, evaluate=np.argmin, options="ArgMin")
def position(x: Value, *, axis: int) -> Result:
    """Ties give the first index."""
    return INT32, replaced(x.shape, axis)


def _cumulative_sum(x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    rows = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])
    return np.moveaxis(np.cumsum(rows, 0)[:: -1 if reverse else 1], 0, axis)


@operator("CUMSUM", Axes.ONE, Effect.MODULAR, evaluate=_cumulative_sum, operands=(0, "axis"), options="Cumsum")
def cumulative_sum(x: Value, *, axis: int, exclusive: bool, reverse: bool) -> Result:
    return x.dtype, x.shape


@operator(
    "SOFTMAX",
    Axes.LAST,
    Effect.COMPUTES,
    scales=Scales.DICTATED,
    options="Softmax",
    implied=lambda op: {"beta": op.attrs.get("beta", 1.0)},
    versions=INT8_THEN_INT16,
)
@operator("LOG_SOFTMAX", Axes.LAST, Effect.COMPUTES, options="LogSoftmax", versions={2: "int8"})
@operator("LOCAL_RESPONSE_NORMALIZATION", Axes.FIXED, Effect.COMPUTES, options="LocalResponseNormalization")
def normalization(x: Value, **_: float) -> Result:
    """Only LOCAL_RESPONSE_NORMALIZATION has attributes: radius, bias, alpha and beta."""
    return x.dtype, x.shape
