"""Finds the least and the greatest number that a tensor can hold, as far as the graph proves it for every input.

An integer's interval is exact, and lies within its type. A float's holds up to rounding and says nothing of NaN; an
infinite end means that nothing is proven on that side.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from encircle.analysis.norms import base_of, match_norm
from encircle.ir import BOOL, FLOAT32, INT32, Dim, DType, Op, Value, dims, is_float, is_integer
from encircle.ir.dims import INT32_MAX, Atom, Expr
from encircle.ir.dtypes import highest, lowest
from encircle.ir.operators import LAYERS, Effect, Role
from encircle.ir.operators.value_rules import CLAMPS
from encircle.ir.roles import data_operands, effect_of, results_with

EXACT_IN_FLOAT32 = 2**23
"""Integers up to here, and the whole parts of their quotients, are exact in float32."""
EXACT_IN_FLOAT16 = 2**11
_HORIZON = 32
"""A proof looks this many operators back, which keeps the work linear."""


class Interval(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, numbers: Iterable[float]) -> "Interval":
        ordered = sorted(numbers)
        return cls(ordered[0], ordered[-1])

    @classmethod
    def symmetric(cls, magnitude: float) -> "Interval":
        return cls(-magnitude, magnitude)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def fits(self, dtype: DType) -> bool:
        """Return whether every integer of this interval is exact in `dtype`."""
        if is_float(dtype):
            return dtype == FLOAT32 and self.magnitude <= EXACT_IN_FLOAT32
        return lowest(dtype) <= self.low and self.high <= highest(dtype)

    def plus(self, other: "Interval") -> "Interval":
        low, high = self.low + other.low, self.high + other.high
        return Interval(-math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high)

    def times(self, other: "Interval") -> "Interval":
        return Interval.around(a * b if a and b else 0 for a in self for b in other)

    def negated(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def absolute(self) -> "Interval":
        return Interval(max(self.low, -self.high, 0), self.magnitude)

    def clamped(self, low: float, high: float) -> "Interval":
        return Interval(min(max(self.low, low), high), min(max(self.high, low), high))


UNBOUNDED = Interval(-math.inf, math.inf)
_SWISH_MINIMUM = -0.2785
_FIXED = {
    **dict.fromkeys(("COS", "ERF", "SIGN", "SIN", "TANH"), Interval(-1, 1)),
    **dict.fromkeys(("LOGISTIC", "RANDOM_UNIFORM", "SOFTMAX"), Interval(0, 1)),
    "ATAN2": Interval.symmetric(math.pi),
    "LOG_SOFTMAX": Interval(-math.inf, 0),
}
_MINIMA = {"ELU": -1, "GELU": -0.171, "HARD_SWISH": -0.375}
"""These activations never exceed a positive operand, and never fall below this."""
_RISING: dict[str, Callable[[float], float]] = {
    "CEIL": np.ceil,
    "EXP": np.exp,
    "FLOOR": np.floor,
    "LOG": lambda x: np.log(max(x, 0)),
    "ROUND": np.round,
    "SQRT": lambda x: np.sqrt(max(x, 0)),
}

Span = tuple[Dim, Dim]
"""A span has a lower and an upper bound, which may depend on the dimensions of inputs but never on the data."""
_ANY_SPAN: Span = (-INT32_MAX, INT32_MAX)
_SPAN_HORIZON = 8
_KEEPS_VALUES = ("RESHAPE", "STRIDED_SLICE", "GATHER", "REDUCE_MAX")


def interval_of(value: Value) -> Interval:
    return Intervals().of(value)


def unwrapped_interval(op: Op) -> Interval:
    """Return the interval that an integer result would have in a type so wide that nothing wraps around."""
    return Intervals().of_result(op)


class Intervals:
    """Remembers what it has proven, so a pass that asks often should keep one. An exact rewrite outdates nothing.

    Large float constants count as unbounded unless it `reads_weights`, which can take longer than the conversion.
    """

    def __init__(self, unknown: Interval = UNBOUNDED, *, reads_weights: bool = False) -> None:
        self._unknown, self._reads_weights = unknown, reads_weights
        self._known: dict[Value, Interval] = {}

    def of(self, value: Value, horizon: int = _HORIZON) -> Interval:
        if value not in self._known:
            found = self._proven(value, horizon)
            if is_float(value.dtype):
                self._known[value] = _saturated(found, value.dtype)
            else:
                found = self._unknown if found == UNBOUNDED else found
                whole_type = Interval(lowest(value.dtype), highest(value.dtype))
                self._known[value] = found if found.fits(value.dtype) else whole_type
        return self._known[value]

    def assume(self, value: Value, interval: Interval) -> None:
        """Take `interval` for granted. This must come before any question about what is computed from `value`."""
        self._known[value] = interval

    def _proven(self, value: Value, horizon: int) -> Interval:
        op = value.producer
        if value.constant:
            return _of_constant(value) if self._may_read(value) else UNBOUNDED
        if op is None or not horizon or value.quantization:
            return UNBOUNDED
        if value in results_with(op, Role.DATA):
            return self.of_result(op, horizon - 1)
        return _up_to(op.inputs[0].size) if value in results_with(op, Role.INDICES) else UNBOUNDED

    def _may_read(self, constant: Value) -> bool:
        assert constant.constant
        if constant.constant.small:
            return True
        return self._reads_weights if is_float(constant.dtype) else constant.dtype.itemsize > 1

    def of_result(self, op: Op, horizon: int = _HORIZON) -> Interval:
        """Return the interval of the operator's data, before it wraps around in its type."""
        limits = Interval(*CLAMPS.get(op.activation or op.kind, UNBOUNDED))
        if limits.magnitude < math.inf:  # Looking further back would read weights for little gain.
            return limits
        if op.kind in _FIXED and is_float(op.output.dtype):
            return _FIXED[op.kind]
        return self._before_activation(op, horizon).clamped(*limits)

    def _before_activation(self, op: Op, horizon: int) -> Interval:
        if op.kind in LAYERS:
            return self._of_layer(op, horizon)
        if (norm := match_norm(op)) and norm.epsilon > 0:
            count = _count_along(norm.x, norm.reduction.attrs["axes"]).high if norm.reduction.kind == "MEAN" else 1
            return Interval.symmetric(math.sqrt(count))
        operands = [self.of(value, horizon) for value in data_operands(op)]
        if not operands or op.graphs:
            return UNBOUNDED
        if base_of(op.output, 2):
            return operands[0].absolute().times(operands[0].absolute())
        if op.kind == "MUL" and (gated := _swish_operand(op)):
            return Interval(_SWISH_MINIMUM, max(self.of(gated, horizon).high, 0))
        found = _of_any_type(op, operands)
        if found is None:
            found = _of_floats(op, operands) if is_float(op.output.dtype) else _of_integers(op, operands)
        return found

    def _of_layer(self, op: Op, horizon: int) -> Interval:
        """Return the interval of a layer's result. The weights are read only if the input is bounded."""
        x, weights, *bias = data_operands(op)
        largest = self.of(x, horizon).magnitude
        if largest == math.inf:
            return UNBOUNDED
        if weights.is_constant and is_float(weights.dtype) and weights.size and self._may_read(weights):
            channel_axis = 3 if op.kind == "DEPTHWISE_CONV_2D" else 0
            other_axes = tuple(axis for axis in range(weights.rank) if axis != channel_axis)
            gain = float(np.abs(weights.array).sum(other_axes, np.float64).max())
        else:
            gain = self.of(weights, horizon).magnitude * _up_to(weights.size // op.output.shape[-1]).high
        if not gain < math.inf:
            return UNBOUNDED
        return Interval.symmetric(largest * gain + sum(self.of(each, horizon).magnitude for each in bias))


class Spans:
    """Bounds lengths that depend on the data. Unlike the ends of an interval, its bounds may be dynamic dimensions.

    A length is counted if it depends on a symbol that was given to `assume`. A subgraph starts from its `outer`.
    """

    def __init__(self, outer: "Spans | None" = None) -> None:
        self._spans: dict[Dim, Span] = dict(outer._spans) if outer else {}

    def assume(self, symbol: Dim, span: Span) -> None:
        self._spans[symbol] = span

    def limit(self, dim: Dim, most: Dim) -> None:
        """Record that the model fails where `dim` is negative or above `most`, so that from here on it is neither."""
        if self.is_counted(dim):
            self._spans[dim] = 0, dims.minimum(self.span(dim)[1], most)

    def is_counted(self, attribute: object) -> bool:
        """Return whether a dimension, or any in tuples at any depth, is a counted length."""
        if isinstance(attribute, tuple):
            return any(map(self.is_counted, attribute))
        return isinstance(attribute, Expr) and any(dims.of(atom) in self._spans for atom in dims.symbols(attribute))

    def span(self, dim: Dim) -> Span:
        if not self.is_counted(dim):
            return dim, dim
        if dim not in self._spans:
            products = [
                functools.reduce(_times, [self.span(factor), *map(self._span_of_atom, monomial)])
                for monomial, factor in dims.terms(dim)
            ]
            return sum(low for low, _ in products), sum(high for _, high in products)
        return self._spans[dim]

    def _span_of_atom(self, atom: Atom) -> Span:
        if (whole := dims.of(atom)) in self._spans or not self.is_counted(whole):
            return self.span(whole)
        spans = [self.span(argument) for argument in atom.arguments]
        match atom.function, atom.arguments:
            case "min", _:
                return _least(spans)
            case "max", _:
                return _greatest(spans)
            case "broadcast", _:
                return _hull(spans)
            case "if_negative", _:
                return _hull(spans[1:])
            case "floordiv", (_, int(divisor)):
                return spans[0][0] // divisor, spans[0][1] // divisor
        return atom.low, atom.high

    def span_of_elements(self, x: Value) -> Span:
        """Return the span of the integers `x`, as far as the last few operators that lead to them prove it."""
        return _hull(self._spans_of_parts(x, _SPAN_HORIZON))

    def _spans_of_parts(self, x: Value, depth: int) -> list[Span]:
        """Return spans such that each element of `x` lies in one of them, and each of them holds an element."""
        if x.constant and x.constant.small and x.size != 0 and is_integer(x.dtype):
            return [self.span(element) for element in x.array.ravel().tolist()]
        op = x.producer
        if not (op and depth and is_integer(x.dtype) and x.dtype.itemsize >= INT32.itemsize):
            return [(0, 1) if x.dtype == BOOL else _ANY_SPAN]
        operands = [self._spans_of_parts(value, depth - 1) for value in op.inputs]
        hulls = [_hull(parts) for parts in operands]
        match op.kind:
            case "CONCATENATION" if all(value.is_static for value in op.inputs):
                return [span for parts in operands for span in parts]
            case "CAST":
                return operands[0]
            case "REDUCE_MIN" if x.size == 1:
                return [_least(operands[0])]
            case "MINIMUM" | "MAXIMUM":
                return [(_least if op.kind == "MINIMUM" else _greatest)(hulls)]
            case "SUM":
                return [_times(hulls[0], (0, self.span(op.inputs[0].size)[1]))]
            case "NON_MAX_SUPPRESSION_V4" if x is op.outputs[1]:
                return [(0, self.span(op.attrs["limit"])[1])]
        return [hulls[0] if op.kind in _KEEPS_VALUES else _ANY_SPAN]


def _first_two(operands: list[Interval]) -> tuple[Interval, Interval]:
    """Return the first two intervals, or the only one twice."""
    return operands[0], operands[1 if len(operands) > 1 else 0]


def _of_any_type(op: Op, operands: list[Interval]) -> Interval | None:
    x, y = _first_two(operands)
    match op.kind:
        case "MAXIMUM":
            return Interval(max(x.low, y.low), max(x.high, y.high))
        case "MINIMUM":
            return Interval(min(x.low, y.low), min(x.high, y.high))
        case "PAD":
            return Interval.around([*x, 0])
        case "RANGE":
            return Interval.around([*x, *y])
        case "CAST" if op.output.dtype == BOOL:
            return Interval(0, 1)
        case "CAST" if is_float(op.inputs[0].dtype) and is_integer(op.output.dtype):
            return Interval(math.floor(x.low), math.ceil(x.high)) if x.magnitude < math.inf else UNBOUNDED
        case "CAST" | "MEAN" | "RELU" | "AVERAGE_POOL_2D" | "RESIZE_BILINEAR":
            return x
        case "ADD":
            return x.plus(y)
        case "SUB":
            return x.plus(y.negated())
        case "NEG":
            return x.negated()
        case "MUL":
            return x.times(y)
        case "ABS":
            return x.absolute()
        case "SQUARED_DIFFERENCE":
            difference = x.plus(y.negated()).absolute()
            return difference.times(difference)
        case "SUM" | "CUMSUM":
            return x.times(_count_along(op.inputs[0], op.attrs["axes"] if op.kind == "SUM" else [op.attrs["axis"]]))
        case "SCATTER_ND" | "UNSORTED_SEGMENT_SUM":
            return x.times(_up_to(data_operands(op)[0].size))
        case "BATCH_MATMUL":
            return x.times(y).times(_count_along(op.inputs[0], [-2 if op.attrs["adj_x"] else -1]))
    if effect_of(op) in (Effect.MOVES, Effect.ORDERS):
        return Interval.around(end for operand in operands for end in operand)
    return None


def _of_integers(op: Op, operands: list[Interval]) -> Interval:
    x, y = _first_two(operands)
    match op.kind:
        case "SIGN":
            return Interval(-1, 1)
        case "DIV" | "FLOOR_DIV" if y.low > 0:
            return Interval(min(x.low, 0) // y.low, max(x.high, 0) // y.low)
        case "DIV" | "FLOOR_DIV":
            return Interval.symmetric(x.magnitude)
        case "FLOOR_MOD":
            return Interval(min(y.low + 1, 0), max(y.high - 1, 0))
    return UNBOUNDED


def _of_floats(op: Op, operands: list[Interval]) -> Interval:
    x, y = _first_two(operands)
    if op.kind in _MINIMA:
        return Interval(_MINIMA[op.kind], max(x.high, 0))
    if op.kind in _RISING:
        with np.errstate(all="ignore"):
            return Interval(*(float(_RISING[op.kind](float(end))) for end in x))
    match op.kind:
        case "DIV" if y.low > 0 or y.high < 0:
            return x.times(Interval(1 / y.high, 1 / y.low))
        case "RSQRT" if x.low > 0:
            return Interval(x.high**-0.5, x.low**-0.5)
        case "FLOOR_MOD" if all(map(_is_whole, op.inputs)) and y.fits(FLOAT32):
            return _of_integers(op, operands)
        case "FLOOR_MOD":
            return Interval.around([*y, 0])
        case "LEAKY_RELU" | "PRELU":
            slopes = y if op.kind == "PRELU" else Interval(op.attrs["alpha"], op.attrs["alpha"])
            return Interval.around([*x.clamped(0, math.inf), *x.clamped(-math.inf, 0).times(slopes)])
        case "POW" if x.low >= 0:
            return Interval(0, math.inf)
        case "DEQUANTIZE" if scaling := op.attrs.get("quantization") or op.inputs[0].quantization:
            if scaling.scales:
                return x.plus(Interval.around(scaling.zero_points).negated()).times(Interval.around(scaling.scales))
    return UNBOUNDED


def _is_whole(x: Value) -> bool:
    """Return whether the floats `x` stand for integers, as they do where a target lacks the integer kernel."""
    cast = x.made_by("CAST")
    return is_integer(cast.inputs[0].dtype) if cast else x.scalar is not None and float(x.scalar).is_integer()


def _swish_operand(op: Op) -> Value | None:
    """Return the `x` of `x * sigmoid(x)`."""
    for x, other in (op.inputs, op.inputs[::-1]):
        if (gate := other.made_by("LOGISTIC")) and gate.inputs == [x]:
            return x
    return None


def _saturated(found: Interval, dtype: DType) -> Interval:
    """Fit an interval to a float type. An end beyond its largest float overflows, or else stops at that float."""
    largest = float(np.finfo(dtype).max)
    low = -math.inf if found.low < -largest else min(found.low, largest)
    high = math.inf if found.high > largest else max(found.high, -largest)
    return Interval(float(low), float(high))


def _up_to(count: Dim) -> Interval:
    return Interval(0, min(dims.bounds(count)[1], INT32_MAX))


def _count_along(x: Value, axes: Iterable[int]) -> Interval:
    return _up_to(dims.product(x.shape[axis] for axis in axes))


def _of_constant(value: Value) -> Interval:
    assert value.constant
    if value.size == 0:
        return Interval(0, 0)
    if value.constant.symbolic:
        return Interval.around(end for dim in value.array.flat for end in _of_dim(dim))
    array = value.array
    if not is_float(value.dtype):
        return Interval(int(array.min()), int(array.max()))
    low, high = float(array.min()), float(array.max())
    return UNBOUNDED if math.isnan(low) else Interval(low, high)


def _of_dim(dim: Dim) -> Interval:
    """Dynamic dimensions are computed in int32."""
    low, high = dims.bounds(dim)
    return Interval(low, high) if isinstance(dim, int) else Interval(max(low, -INT32_MAX), min(high, INT32_MAX))


def _least(spans: Iterable[Span]) -> Span:
    lows, highs = zip(*spans, strict=True)
    return functools.reduce(dims.minimum, lows), functools.reduce(dims.minimum, highs)


def _greatest(spans: Iterable[Span]) -> Span:
    lows, highs = zip(*spans, strict=True)
    return functools.reduce(dims.maximum, lows), functools.reduce(dims.maximum, highs)


def _hull(spans: list[Span]) -> Span:
    return _least(spans)[0], _greatest(spans)[1]


def _times(one: Span, other: Span) -> Span:
    return _hull([(x * y, x * y) for x in one for y in other])
