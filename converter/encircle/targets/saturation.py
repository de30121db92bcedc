"""Restores the infinities that kernels saturate to the largest float, where the model would notice.

Without XNNPACK, LiteRT clamps the results of arithmetic, layers and pools to the finite range. So do onert and the
kernels for microcontrollers. The cure costs several operators, so it is applied only on the way to an observer.
"""

import enum
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from encircle.analysis.intervals import Intervals
from encircle.analysis.norms import match_norm
from encircle.ir import FLOAT32, Builder, Graph, Op, Value
from encircle.ir.roles import is_quantized
from encircle.passes.rewriting import Replacement, Rule, rewrite
from encircle.targets.spec.target import Target

_LARGEST = float(np.finfo(np.float32).max)
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_TESTS_IN_ONNX = ("IsInf", "IsNaN", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_CONVOLUTIONS = ("CONV_2D", "CONV_3D", "CONV_3D_TRANSPOSE", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_LAYERS = ("BATCH_MATMUL", "FULLY_CONNECTED", *_CONVOLUTIONS)
_SATURATING = ("ADD", "SUB", "MUL", "DIV", "AVERAGE_POOL_2D", "MAX_POOL_2D", *_LAYERS)
_NAN_FROM_ONE_OPERAND = ("SIN", "COS", "FLOOR_MOD", "SUM", "MEAN", "CUMSUM", "REDUCE_PROD", "SOFTMAX", "LOG_SOFTMAX")


class Reach(enum.Enum):
    """Says which infinities an observer gets back. An exact one comes from a constant, or from a pole such as x / 0."""

    NEAR = enum.auto()
    """It gets the exact ones that arise after the last layer."""
    EXACT = enum.auto()
    """It gets all exact ones."""
    ANY = enum.auto()
    """It also gets overflows and infinite inputs, but only from the last layer on, as more would cost too much."""


class _Observed(NamedTuple):
    value: Value
    reach: Reach
    for_nan: bool = False


def restore_infinities(graph: Graph, target: Target, *, at_outputs: bool) -> None:
    """Restore the infinities that reach a comparison with infinity, a test for NaN or, if asked, an output."""
    observed = [each for op in graph.all_ops() for each in _tested_by(op)]
    observed += [_Observed(value, Reach.NEAR) for value in graph.outputs if at_outputs]
    if not observed:
        return
    # The running maximum of a microcontroller starts at the lowest finite float.
    kinds = _SATURATING + (("REDUCE_MAX", "REDUCE_MIN") if target.runtime == "micro" else ())
    tracer = _Tracer(graph)
    cures: dict[Op, Rule] = {}
    for op, reach in tracer.carriers(observed):
        if op.kind == "ADD" and reach is not Reach.ANY:
            cures.setdefault(op, functools.partial(_with_infinite_terms, terms=tracer.infinite_terms(op)))
        elif op.kind in kinds:
            cures[op] = _with_overflows
    if cures:
        rewrite(graph, lambda b, op: cures[op](b, op) if op in cures else None)


def _tested_by(op: Op) -> Iterator[_Observed]:
    if op.kind not in _COMPARISONS or op.inputs[0].dtype != FLOAT32:
        return
    reach = Reach.ANY if op.origin.op_type in _TESTS_IN_ONNX else Reach.NEAR  # A lowering's own guard needs less.
    x, y = op.inputs
    if x is y:
        yield _Observed(x, reach, for_nan=True)
    for tested, limit in ((x, y), (y, x)):
        if limit.is_constant and (np.abs(limit.array) >= _LARGEST).any():
            yield _Observed(tested, reach)


class _Tracer:
    """Follows infinities forward from where they arise, and backward from their observers."""

    def __init__(self, graph: Graph) -> None:
        self.intervals = Intervals()
        self.owners = {inner: op for op in graph.all_ops() for inner in op.graphs}
        self.exact: set[Value] = set()
        self._mark_exact(graph)

    def carriers(self, observed: list[_Observed]) -> Iterator[tuple[Op, Reach]]:
        """Yield the operators whose result may be an infinity that an observer must see."""
        pending, seen = list(observed), set()
        while pending:
            each = pending.pop()
            if each in seen or each.value.dtype != FLOAT32:
                continue
            seen.add(each)
            if not (each.for_nan or self._may_be_infinite(each.value, each.reach)):
                continue
            op = each.value.producer
            if op is None or op.graphs:
                pending += [each._replace(value=source) for source in self._across_control_flow(each.value)]
            elif not is_quantized(op):
                pending += self._operands(op, each)
                if not each.for_nan:
                    yield op, each.reach

    def infinite_terms(self, op: Op) -> list[tuple[int, float]]:
        """Return the position of each operand that may hold an exact infinity, with that infinity."""
        exact = [(position, x) for position, x in enumerate(op.inputs) if x in self.exact]
        return [(position, end) for position, x in exact for end in self.intervals.of(x) if math.isinf(end)]

    def _operands(self, op: Op, observed: _Observed) -> Iterator[_Observed]:
        reach = observed.reach
        if op.kind in (*_LAYERS, "SOFTMAX"):
            if reach is Reach.NEAR:
                return
            reach = Reach.EXACT
        for x in op.inputs:
            yield _Observed(x, reach, observed.for_nan)
            if observed.for_nan and self._makes_nan_of(x, op, reach):
                yield _Observed(x, reach)

    def _makes_nan_of(self, x: Value, op: Op, reach: Reach) -> bool:
        """Return whether `op` may turn an infinity in `x` into NaN."""
        other = op.inputs[-1] if x is op.inputs[0] else op.inputs[0]
        if op.kind == "MUL":
            low, high = self.intervals.of(other)
            return not other.array.all() if other.is_constant else low <= 0 <= high and other is not x
        if op.kind in ("ADD", "SUB", "DIV", "SQUARED_DIFFERENCE"):
            return self._may_be_infinite(other, reach)
        return op.kind in _NAN_FROM_ONE_OPERAND + _LAYERS

    def _across_control_flow(self, value: Value) -> list[Value]:
        """Return what may become `value` across an IF or WHILE: any operand, and any result of its subgraphs."""
        owner = value.producer or (self.owners.get(value.graph) if value.graph else None)
        if owner is None:
            return []
        is_carried = value.producer or owner.kind == "WHILE"
        return [*owner.inputs, *(result for inner in owner.graphs if is_carried for result in inner.outputs)]

    def _may_be_infinite(self, value: Value, reach: Reach) -> bool:
        return value in self.exact or (reach is Reach.ANY and self.intervals.of(value).magnitude == math.inf)

    def _mark_exact(self, graph: Graph) -> None:
        for op in graph.ops:
            if op.kind not in (*_LAYERS, "GATHER"):  # Weights and tables are too large to read for this.
                self.exact.update(filter(_is_infinite_constant, op.inputs))
            is_reached = not self.exact.isdisjoint(op.inputs) or self._has_pole(op)
            for inner in op.graphs:
                self._mark_exact(inner)
                is_reached |= not self.exact.isdisjoint(inner.outputs)
                if is_reached:  # A loop hands its results to its next iteration.
                    self.exact.update(inner.inputs)
                    self._mark_exact(inner)
            if is_reached:
                floats = [value for value in op.outputs if value.dtype == FLOAT32]
                self.exact.update(value for value in floats if self.intervals.of(value).magnitude == math.inf)

    def _has_pole(self, op: Op) -> bool:
        if op.kind not in ("DIV", "LOG", "RSQRT", "POW") or match_norm(op):  # A norm of zeros is NaN at worst.
            return False
        if op.kind == "POW" and self.intervals.of(op.inputs[1]).low >= 0:
            return False
        operand = op.inputs[1] if op.kind == "DIV" else op.inputs[0]
        if operand.is_constant:
            return not operand.array.all()
        low, high = self.intervals.of(operand)
        return low <= 0 <= high


def _is_infinite_constant(value: Value) -> bool:
    return value.is_constant and value.dtype == FLOAT32 and bool(np.isinf(value.array).any())


def _with_infinite_terms(b: Builder, op: Op, terms: list[tuple[int, float]]) -> Replacement:
    """Make a sum infinite where a term is, unless it is NaN. The term, often a small mask, bears half the work."""
    total = b.redo(op, *op.inputs)[0]
    for position, infinity in terms:
        limit = b.select(b.equal(op.inputs[position], infinity), b.like(0, total), infinity)
        total = b.select(b.less(total, limit) if infinity < 0 else b.less(limit, total), infinity, total)
    return total


def _with_overflows(b: Builder, op: Op) -> Replacement:
    """Replace a saturated result with infinity.

    The operator runs again on a quarter of its operands, which tells an overflow from a true largest float. A layer is
    too costly for that, so its largest float is taken for an overflow.
    """
    result = b.redo(op, *op.inputs)[0]
    if op.kind in _LAYERS:
        gauge, limit = result, float(np.nextafter(np.float32(_LARGEST), 0))
    elif op.kind in ("ADD", "SUB"):  # An infinite term saturates here, but still outweighs the other.
        gauge, limit = b.redo(op, *(b.mul(x, 0.25) for x in op.inputs))[0], _LARGEST / 4
    else:
        x, *others = op.inputs
        quarter = b.select(b.equal(b.emit("ABS", x), math.inf), x, b.mul(x, 0.25))
        gauge, limit = b.redo(op, quarter, *others)[0], _LARGEST / 4
    return b.select(b.less(limit, gauge), math.inf, b.select(b.less(gauge, -limit), -math.inf, result))
