"""The least and greatest number that an integer tensor can hold, as far as the graph proves it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from encircle.ir import dims
from encircle.ir.dims import INT32_MAX, Dim
from encircle.ir.dtypes import FLOAT32, DType, highest, is_float, lowest
from encircle.ir.graph import Op, Value
from encircle.ir.operators import Effect, Role
from encircle.targets.roles import data_operands, effect_of, results_with

EXACT_IN_FLOAT32 = 2**23
"""Integers up to here, and the whole parts of their quotients, are exact in float32."""
EXACT_IN_FLOAT16 = 2**11
_HORIZON = 32
"""How many operators back a proof looks, which keeps the work linear."""


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, numbers: Iterable[float]) -> "Range":
        ordered = sorted(numbers)
        return cls(ordered[0], ordered[-1])

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def fits(self, dtype: DType) -> bool:
        if is_float(dtype):
            return dtype == FLOAT32 and self.magnitude <= EXACT_IN_FLOAT32
        return lowest(dtype) <= self.low and self.high <= highest(dtype)

    def times(self, other: "Range") -> "Range":
        return Range.around(a * b for a in self for b in other)


UNBOUNDED = Range(-math.inf, math.inf)


def range_of(value: Value) -> Range:
    return _Proof().of_value(value, _HORIZON)


def likely_range(value: Value) -> Range:
    """The range if whatever the graph says nothing about is as small as sizes and token ids usually are."""
    return _Proof(unknown=Range(-(2**15), 2**15)).of_value(value, _HORIZON)


def unwrapped_range(op: Op) -> Range:
    """The range that the result would have in a type so wide that nothing wraps around."""
    return _Proof().of_result(op, _HORIZON)


class _Proof:
    def __init__(self, unknown: Range = UNBOUNDED) -> None:
        self.unknown = unknown
        self.known: dict[Value, Range] = {}

    def of_value(self, value: Value, horizon: int) -> Range:
        if is_float(value.dtype):
            return UNBOUNDED
        if value not in self.known:
            found = UNBOUNDED
            if value.constant:
                found = _of_constant(value)
            elif value.producer and horizon:
                op = value.producer
                if value in results_with(op, Role.DATA):
                    found = self.of_result(op, horizon - 1)
                elif value in results_with(op, Role.INDICES):
                    found = _up_to(op.inputs[0].size)
            found = self.unknown if found == UNBOUNDED else found
            whole_type = Range(lowest(value.dtype), highest(value.dtype))
            self.known[value] = found if found.fits(value.dtype) else whole_type
        return self.known[value]

    def of_result(self, op: Op, horizon: int) -> Range:
        operands = [self.of_value(value, horizon) for value in data_operands(op)]
        if UNBOUNDED in operands or not operands:
            return UNBOUNDED
        x, y = operands[0], operands[:2][-1]
        match op.kind:
            case "MAXIMUM":
                return Range(max(x.low, y.low), max(x.high, y.high))
            case "MINIMUM":
                return Range(min(x.low, y.low), min(x.high, y.high))
            case "PAD":
                return Range.around([*x, 0])
            case _ if effect_of(op) in (Effect.MOVES, Effect.ORDERS):
                return Range.around(end for operand in operands for end in operand)
            case "CAST" | "MEAN":
                return x
            case "RANGE":
                return Range.around([*x, *y])
            case "ADD":
                return Range(x.low + y.low, x.high + y.high)
            case "SUB":
                return Range(x.low - y.high, x.high - y.low)
            case "NEG":
                return Range(-x.high, -x.low)
            case "MUL" | "SQUARE":
                return x.times(y)
            case "ABS":
                return Range(0, x.magnitude)
            case "SIGN":
                return Range(-1, 1)
            case "DIV" | "FLOOR_DIV" if y.low > 0:
                return Range(min(x.low, 0) // y.low, max(x.high, 0) // y.low)
            case "DIV" | "FLOOR_DIV":
                return Range(-x.magnitude, x.magnitude)
            case "FLOOR_MOD":
                return Range(min(y.low + 1, 0), max(y.high - 1, 0))
            case "SUM" | "CUMSUM":
                axes = op.attrs["axes"] if op.kind == "SUM" else [op.attrs["axis"]]
                return x.times(_up_to(dims.product(op.inputs[0].shape[axis] for axis in axes)))
            case "SCATTER_ND" | "UNSORTED_SEGMENT_SUM":
                return x.times(_up_to(data_operands(op)[0].size))
            case "BATCH_MATMUL":
                return x.times(y).times(_up_to(op.inputs[0].shape[-2 if op.attrs["adj_x"] else -1]))
            case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED":
                terms = op.inputs[1].size // op.output.shape[-1]
                reach = x.times(y).times(_up_to(terms)).magnitude + sum(bias.magnitude for bias in operands[2:])
                return Range(-reach, reach)
        return UNBOUNDED


def _up_to(count: Dim) -> Range:
    return Range(0, min(dims.bounds(count)[1], INT32_MAX))


def _of_constant(value: Value) -> Range:
    assert value.constant
    if value.size == 0:
        return Range(0, 0)
    if value.constant.symbolic:  # open sizes are computed in int32
        return Range.around(end for dim in value.array.flat for end in _of_dim(dim))
    if value.dtype.itemsize == 1 and not value.constant.small:  # too large to read for so little gain
        return UNBOUNDED
    array = value.array
    return Range(int(array.min()), int(array.max()))


def _of_dim(dim: Dim) -> Range:
    low, high = dims.bounds(dim)
    return Range(low, high) if isinstance(dim, int) else Range(max(low, -INT32_MAX), min(high, INT32_MAX))
