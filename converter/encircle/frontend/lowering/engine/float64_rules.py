"""Decides which float64 operators stay within float32's rounding.

Each tensor is exact in float32, or rounded. A float64 input is rounded, and so is a constant such as 0.1. What is cast
from float32 or from small integers is exact. Nodes that read only constants are folded in float64, and never get here.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from encircle.analysis.intervals import EXACT_IN_FLOAT32, interval_of
from encircle.ir import FLOAT32, Array, Value, dims, is_float

_LARGEST_DIMENSION = 2**20
"""Arithmetic on a dynamic dimension is judged for sizes up to this."""
_ORDERS_OF_DATA = 40
"""Products are judged for data from 2**-40 to 2**40."""
_ORDERS_OF_FLOAT32 = 126

_MOVING = frozenset({
    "Abs", "CenterCropPad", "Clip", "Compress", "Concat", "ConcatFromSequence", "ConstantOfShape", "DepthToSpace",
    "Dropout", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Max", "Min", "Neg", "OneHot",
    "Optional", "OptionalGetElement", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "ReverseSequence", "Scatter",
    "ScatterElements", "ScatterND", "SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert", "Slice",
    "SpaceToDepth", "Split", "SplitToSequence", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
"""These only select elements, so it does not matter whether the rounding comes before or after them."""
_IGNORING = frozenset({
    "EyeLike", "IsNaN", "OptionalHasElement", "RandomNormalLike", "RandomUniformLike", "SequenceLength", "Shape",
    "Size",
})  # fmt: skip
"""No rounding changes the results of these."""
_DECIDING = frozenset({
    "ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Hardmax", "IsInf", "Less", "LessOrEqual", "Mod",
    "NonZero", "Round", "Sign", "TopK", "Unique",
})  # fmt: skip
"""These are exact on exact operands, but a rounded operand can change their results altogether."""
_FLATTENING = frozenset({"Asinh", "Atan", "Erf", "Softsign", "Tanh"})
"""The relative error of these functions is at most that of their operand."""
_MODERATE = frozenset({"Acos", "Acosh", "Asin", "Atanh", "Cos", "Log", "Sin", "Tan"})
_STEEP = frozenset({"Cosh", "Exp", "Sigmoid", "Sinh", "Softmax", "Softplus"})
"""Moderate and steep functions need exact operands, and the steep ones may also leave float32's range."""


class Precision(NamedTuple):
    """Says how well the float32 tensor that is computed stands for the float64 tensor of the source."""

    is_exact: bool = False
    """If the two tensors are not equal, they differ only by float32's rounding."""
    unit: float = 0
    """Every element is a multiple of this power of two, unless it is 0."""
    magnitude: float = math.inf
    orders: float = _ORDERS_OF_DATA
    """Every element other than 0 lies between 2**-orders and 2**orders."""
    keeps_whole_part: bool = False
    """The rounding never carries an element across a whole number."""


ROUNDED = Precision()
EXACT = Precision(is_exact=True)


def precision_of_constant(array: Array) -> Precision:
    with np.errstate(all="ignore"):
        is_exact = np.array_equal(array.astype(FLOAT32), array, equal_nan=True)
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    fractions, exponents = np.frexp(sizes)
    # A constant beyond float32's range is refused when it is read.
    orders = min(int(np.abs(exponents).max(initial=0)), _ORDERS_OF_FLOAT32)
    if not is_exact or not np.isfinite(array).all():
        return Precision(is_exact, orders=orders)
    digits = np.ldexp(fractions, 24).astype(np.int64)
    units = np.ldexp((digits & -digits).astype(np.float64), exponents - 24)
    return Precision(True, float(units.min()) if units.size else 1, float(sizes.max(initial=0)), orders)


def precision_of_cast(x: Value) -> Precision:
    """Return the precision of `x`, which has another type, after a cast to float64."""
    if is_float(x.dtype):
        return EXACT
    magnitude = interval_of(x).magnitude
    return _of_multiples(1, min(magnitude, _LARGEST_DIMENSION) if x.constant else magnitude) or ROUNDED


def precision_of_result(
    op_type: str, operands: Sequence[Precision], inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> Precision | None:
    """Return None if the result could differ beyond float32's rounding. `operands` describe the float64 inputs."""
    joined = _joined(operands)
    if op_type in _IGNORING:
        return EXACT
    if op_type in _MOVING and attributes.get("reduction", "none") == "none":
        return joined
    if joined.orders > _ORDERS_OF_FLOAT32 and not joined.is_exact:  # An operand may have overflowed or vanished.
        return None
    if op_type in _FLATTENING:
        return Precision(orders=joined.orders)
    match op_type:
        case "Mul":
            return _of_product(*operands)
        case "Div":
            return _of_quotient(*operands)
        case "Reciprocal":
            return Precision(orders=joined.orders)
        case "Sqrt":
            return Precision(orders=joined.orders / 2, keeps_whole_part=_is_short(joined))
        case "Pow" if inputs[1].scalar is not None and abs(inputs[1].scalar) <= 4:
            return Precision(orders=joined.orders * abs(inputs[1].scalar))
        case "Floor" | "Ceil" if joined.is_exact or joined.keeps_whole_part:
            return _of_multiples(1, joined.magnitude + 1) or EXACT
    return _of_exact_operands(op_type, operands, inputs) if joined.is_exact else None


def _of_exact_operands(op_type: str, operands: Sequence[Precision], inputs: Sequence[Any]) -> Precision | None:
    joined = _joined(operands)
    if op_type in _DECIDING:
        return EXACT
    if op_type in _MODERATE:
        return ROUNDED
    if op_type in _STEEP or op_type == "Pow":
        return Precision(orders=math.inf)
    match op_type:
        case "Add" | "Sub" | "Sum":
            rounded_once = Precision(orders=joined.orders + 1) if len(operands) <= 2 else None
            return _of_multiples(joined.unit, sum(each.magnitude for each in operands)) or rounded_once
        case "Range":
            return _of_multiples(joined.unit, 2 * joined.magnitude)
        case "CumSum" | "ReduceSum" | "ReduceMean":
            total = _of_multiples(joined.unit, joined.magnitude * _largest(inputs[0].size))
            return ROUNDED if total and op_type == "ReduceMean" else total
        case "MatMul":
            terms = _of_product(*operands)
            return _of_multiples(terms.unit, terms.magnitude * _largest(inputs[0].shape[-1]))
    return None


def _joined(operands: Sequence[Precision]) -> Precision:
    return Precision(
        all(each.is_exact for each in operands),
        min(each.unit for each in operands),
        max(each.magnitude for each in operands),
        max(each.orders for each in operands),
        all(each.keeps_whole_part or each.is_exact for each in operands),
    )


def _of_multiples(unit: float, magnitude: float) -> Precision | None:
    """Return an exact precision if float32 has the digits for all multiples of `unit` up to `magnitude`."""
    if not unit or not magnitude / unit <= 2 * EXACT_IN_FLOAT32:
        return None
    orders = max(abs(math.log2(unit)), abs(math.log2(magnitude or 1)))
    return Precision(True, unit, magnitude, orders) if orders <= _ORDERS_OF_FLOAT32 else None


def _of_product(x: Precision, y: Precision) -> Precision:
    orders = x.orders + y.orders
    only_scales = (x.is_exact and _is_power_of_two(y)) or (y.is_exact and _is_power_of_two(x))
    general = Precision(only_scales and orders <= _ORDERS_OF_FLOAT32, orders=orders)
    return _of_multiples(x.unit * y.unit, x.magnitude * y.magnitude) or general


def _of_quotient(x: Precision, y: Precision) -> Precision:
    if _is_power_of_two(y):
        return _of_product(x, y._replace(unit=1 / y.unit, magnitude=1 / y.unit))
    if _is_short(_joined([x, y])):
        return Precision(magnitude=x.magnitude / y.unit, orders=x.orders + y.orders, keeps_whole_part=True)
    return Precision(orders=x.orders + y.orders)


def _is_power_of_two(x: Precision) -> bool:
    return 0 < x.unit == x.magnitude


def _is_short(x: Precision) -> bool:
    """Return whether the elements have so few digits that no quotient or root of them rounds to a whole number."""
    return x.unit > 0 and x.magnitude / min(x.unit, 1) <= EXACT_IN_FLOAT32


def _largest(size: dims.Dim) -> float:
    return size if isinstance(size, int) else min(dims.bounds(size)[1], _LARGEST_DIMENSION)
