"""Declares the operators that work on each element, with NumPy's broadcasting, and the casts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.dtypes import BOOL, FLOAT32, INT16, UINT32, DType
from encircle.ir.graph import Op, Value
from encircle.ir.operators.table import (
    OPERATORS,
    Axes,
    Effect,
    Result,
    Role,
    Scales,
    ValueRule,
    broadcast_shapes,
    operator,
)
from encircle.ir.operators.value_rules import (
    activated,
    at_least_dims,
    cast_dims,
    clamp,
    differ_dims,
    divide,
    divide_dims,
    equal_dims,
    leaky_relu,
    less_dims,
    power,
)
from encircle.ir.operators.versions import (
    INT8_THEN_INT16,
    broadcasts_five_axes,
    from_or_to,
    has_many_scales,
    plain_int16,
)


def unary(x: Value, **_: object) -> Result:
    return x.dtype, x.shape


def arithmetic(x: Value, y: Value, activation: str | None = None) -> Result:
    invalid_unless(x.dtype == y.dtype, "operands have different types: {} and {}", x.dtype, y.dtype)
    return x.dtype, broadcast_shapes(x.shape, y.shape)


def comparison(x: Value, y: Value) -> Result:
    return BOOL, arithmetic(x, y)[1]


def _declare(
    infer: Callable[..., Result],
    kind: str,
    evaluate: ValueRule | None,
    on_dims: ValueRule | None = None,
    effect: Effect = Effect.COMPUTES,
    **traits: Any,
) -> None:
    """Add an elementwise row. `on_dims` folds it on one dimension of each input."""
    evaluate_dims = on_dims and np.vectorize(on_dims, otypes=[object])
    operator(kind, Axes.ELEMENTWISE, effect, evaluate=evaluate, evaluate_dims=evaluate_dims, **traits)(infer)


_unary = partial(_declare, unary)
_unary("CEIL", np.ceil)
_unary("COS", np.cos)
_unary("ELU", lambda x: np.where(x > 0, x, np.expm1(x)), scales=Scales.FREE)
_unary("ERF", np.vectorize(math.erf, otypes=[float]))  # No target has it. GELU is recognized before it is rewritten.
_unary("EXP", np.exp, scales=Scales.FREE, options="Exp", versions={2: "int8 int16"})
_unary("FLOOR", np.floor)
# GELU has the attribute `approximate`. Its int16 kernel has no version of its own, so it takes the next.
_unary("GELU", None, scales=Scales.FREE, options="Gelu", versions={2: "int8 uint8", 3: "int16"})
_unary("HARD_SWISH", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), scales=Scales.FREE)
_unary("LEAKY_RELU", leaky_relu, scales=Scales.FREE, options="LeakyRelu", versions={2: "int16"})
_unary("LOG", np.log, versions={2: "int8 int16"})
_unary("LOGICAL_NOT", np.logical_not)
_unary("LOGISTIC", lambda x: 1 / (1 + np.exp(-x)), scales=Scales.DICTATED, versions=INT8_THEN_INT16)
_unary("NEG", np.negative, lambda x: -x, Effect.MODULAR, options="Neg")
_unary("RELU", clamp("RELU"), scales=Scales.CLAMPED, versions={2: "int8 uint8", 3: "int16"})
_unary("RELU6", clamp("RELU6"), scales=Scales.CLAMPED, versions=INT8_THEN_INT16)
_unary("RELU_0_TO_1", clamp("RELU_0_TO_1"), scales=Scales.CLAMPED)
_unary("RELU_N1_TO_1", clamp("RELU_N1_TO_1"), scales=Scales.CLAMPED)
_unary("ROUND", np.round)
_unary("RSQRT", lambda x: 1 / np.sqrt(x), scales=Scales.FREE, versions=INT8_THEN_INT16)
_unary("SIGN", np.sign, versions={2: "int32"})
_unary("SIN", np.sin)
_unary("SQRT", np.sqrt, versions={2: "int8 int16"})
_unary("SQUARE", np.square, effect=Effect.MODULAR, options="Square")
_unary("TANH", np.tanh, scales=Scales.DICTATED, versions=INT8_THEN_INT16)
_unary(
    "ABS",
    np.abs,
    lambda x: dims.maximum(x, -x),
    scales=Scales.FREE,
    versions={2: "int8 uint8", 3: "int16", 4: plain_int16, 5: "int32"},
)


def _any_int16_scale(op: Op) -> dict[str, object]:
    """By default the int16 kernels take only scales that are powers of two."""
    return {"pot_scale_int16": False} if op.output.dtype == INT16 else {}


def _product_is_coarser(op: Op) -> bool:
    x, y, product = (value.quantization for value in (*op.inputs, op.output))
    return bool(x and y and product and x.scales[0] * y.scales[0] >= product.scales[0])


_ring = partial(_declare, arithmetic, effect=Effect.MODULAR, fuses_clamp=True, scales=Scales.FREE)
_ring(
    "ADD",
    activated(np.add),
    lambda x, y: x + y,
    options="Add",
    implied=_any_int16_scale,
    versions={2: "int8", 3: "int16", 4: "int64", 5: plain_int16, 6: "float16"},
)
_ring(
    "SUB",
    activated(np.subtract),
    lambda x, y: x - y,
    options="Sub",
    implied=_any_int16_scale,
    versions={2: "int8", 3: broadcasts_five_axes, 4: "int64", 5: "int16"},
)
_ring(
    "MUL",
    activated(np.multiply),
    lambda x, y: x * y,
    options="Mul",
    versions={
        2: "int8",
        3: _product_is_coarser,
        4: "int16",
        5: "int64",
        7: lambda op: plain_int16(op) or op.output.dtype == UINT32,
        8: "float16",
    },
)

_binary = partial(_declare, arithmetic)
_binary("ATAN2", np.arctan2)
_binary("DIV", activated(divide), divide_dims, options="Div", versions={2: broadcasts_five_axes})
_binary("FLOOR_DIV", np.floor_divide, lambda x, y: x // y, versions={2: "float32", 3: "int8 int16"})
_binary("FLOOR_MOD", np.mod, lambda x, y: x % y, versions={2: "int8 int16"})
_binary("LOGICAL_AND", np.logical_and)
_binary("LOGICAL_OR", np.logical_or)
_binary("POW", power)
_binary("PRELU", lambda x, slope: np.where(x >= 0, x, x * slope), scales=Scales.FREE)
_binary(
    "SQUARED_DIFFERENCE",
    lambda x, y: np.square(x - y),
    effect=Effect.MODULAR,
    versions={2: "int8"},
)

_extreme = partial(_binary, effect=Effect.ORDERS, scales=Scales.SHARED)
_extreme("MAXIMUM", np.maximum, dims.maximum, versions={2: "int8", 3: broadcasts_five_axes, 4: "int16"})
_extreme("MINIMUM", np.minimum, dims.minimum, versions={2: "int8", 3: broadcasts_five_axes, 4: "int16"})

_compare = partial(_declare, comparison, effect=Effect.ORDERS, results=(Role.OTHER,), versions={2: "int8"})
_compare("EQUAL", np.equal, equal_dims, versions={2: "int8", 5: "int16"})
_compare("NOT_EQUAL", np.not_equal, differ_dims, versions={2: "int8", 4: "int16"})
_compare("LESS", np.less, less_dims, versions=INT8_THEN_INT16)
_compare("LESS_EQUAL", np.less_equal, lambda x, y: not less_dims(y, x))
_compare("GREATER", np.greater, lambda x, y: less_dims(y, x))
_compare("GREATER_EQUAL", np.greater_equal, at_least_dims, versions=INT8_THEN_INT16)

ARITHMETIC = frozenset(kind for kind, row in OPERATORS.items() if row.infer is arithmetic)
COMPARISONS = frozenset(kind for kind, row in OPERATORS.items() if row.infer is comparison)


@operator(
    "SELECT_V2",
    Axes.ELEMENTWISE,
    Effect.MOVES,
    moves=lambda condition, x, y: np.where(condition.astype(bool), x, y),
    inputs=(Role.OTHER,),
    scales=Scales.SHARED,
    options="SelectV2",
)
def select(condition: Value, x: Value, y: Value) -> Result:
    invalid_unless(condition.dtype == BOOL, "the condition is {}, not bool", condition.dtype)
    return arithmetic(x, y)[0], broadcast_shapes(condition.shape, x.shape, y.shape)


@operator(
    "CAST",
    Axes.ELEMENTWISE,
    Effect.OPAQUE,
    evaluate=lambda x, dtype: x.astype(dtype),
    evaluate_dims=cast_dims,
    versions={
        2: from_or_to("uint32"),
        3: from_or_to("int8"),
        4: from_or_to("uint16"),
        5: from_or_to("float16", "float64"),
        6: "int4",
    },
)
@operator("BITCAST", Axes.ELEMENTWISE, Effect.OPAQUE, evaluate=lambda x, dtype: x.view(dtype))
def cast(x: Value, *, dtype: DType) -> Result:
    """BITCAST is between types of one width."""
    return dtype, x.shape


@operator(
    "QUANTIZE",
    Axes.SCALED,
    Effect.COMPUTES,
    versions={2: lambda op: op.output.dtype == INT16, 3: lambda op: has_many_scales(op.output), 4: from_or_to("int4")},
)
def quantize(x: Value, *, dtype: DType, quantization: object) -> Result:
    """Until integer kernels are chosen, the result is a plain integer tensor and only the attribute has the scales."""
    return dtype, x.shape


@operator(
    "DEQUANTIZE",
    Axes.SCALED,
    Effect.COMPUTES,
    versions={2: "int8", 3: "int16 float16", 5: lambda op: has_many_scales(op.inputs[0]), 6: "int4"},
)
def dequantize(x: Value, *, quantization: object = None) -> Result:
    """It is never folded, so that weights stay small. Without `quantization` it widens float16."""
    return FLOAT32, x.shape
