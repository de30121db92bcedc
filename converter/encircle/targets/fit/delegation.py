"""Decides what a delegate leaves to the CPU, and how operators get there."""

from collections import Counter

import numpy as np

from encircle.analysis.intervals import Interval, Intervals
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT32, INT64
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import Effect
from encircle.ir.roles import data_operands, effect_of
from encircle.passes.rewriting import Replacement
from encircle.targets.fit.ranks import with_more_axes
from encircle.targets.spec.gpu_forms import is_declined_for_operands
from encircle.targets.spec.target import Lack, Target


def is_delegated(op: Op, target: Target) -> bool:
    """Return whether the GPU delegate takes `op`. An optional one may still meet forms that it gets wrong."""
    if not target.is_optional:
        return target.takes(op)
    objection = target.objection(op)
    if objection is not None and objection.lack is not Lack.FAULT:
        return False
    return bool(op.outputs) and not is_declined_for_operands(op)


def parts_of(graph: Graph, target: Target) -> dict[Op, int]:
    """The number of the part that each operator runs in. Odd ones are offered to the delegate.

    The two take turns, and each runs all of its operators whose operands are ready.
    """
    taken = {op: is_delegated(op, target) for op in graph.ops}
    first = int(next(iter(taken.values()), False))
    parts: dict[Op, int] = {}
    for op, is_taken in taken.items():
        ready = max((parts[x.producer] for x in op.inputs if x.producer), default=first)
        parts[op] = ready + (ready % 2 != is_taken)
    return parts


def count_delegated(graph: Graph, target: Target) -> int:
    """A GPU delegate takes only its largest part."""
    return max(Counter(part for part in parts_of(graph, target).values() if part % 2).values(), default=0)


# Makes a file fail on purpose, by an error that its consumer reports instead of computing on.

_BEYOND_FLOATS = 2**30 + 1
"""Keeps the division in integers, and marks it."""


def zero_or_failure(b: Builder, condition: Value, target: Target) -> Value:
    failed = b.cast(condition, INT32)
    if target.tensors.open_sizes:
        # onert reports neither a wrong index nor a division by zero, so one element is reshaped to four.
        (side,) = b.as_dims(b.add(b.reshape(failed, [1]), 1))
        square = b.reshape(b.constant([0], INT32), [side, side])  # one open size would be written as -1, which fits
        return b.gather(b.gather(square, failed, 0), failed, 0)
    division = target.host.operators.get("FLOOR_DIV")
    if division and INT32 in division.types:
        divisor = b.sub(1, failed)
        if target.fallback and target.tensors.rank < target.host.rank_limit("FLOOR_DIV"):  # a delegate checks nothing
            divisor = b.with_rank(divisor, target.tensors.rank + 1)
        return b.sub(b.reshape(b.binary("FLOOR_DIV", _BEYOND_FLOATS, divisor), failed.shape), _BEYOND_FLOATS)
    return b.cast(b.binary("FLOOR_DIV", 0, b.sub(1, b.cast(condition, FLOAT32))), INT32)


def is_meant_to_fail(op: Op) -> bool:
    return op.kind == "FLOOR_DIV" and op.inputs[0].scalar == _BEYOND_FLOATS


# What `fit` decides only for a delegate: which operators stay with its fallback, and how they get there.

_SMALL = Interval.symmetric(2**15)
"""This only keeps exact what --int32 would allow to wrap around, so no result depends on it for being right."""


def belongs_to_fallback(op: Op, target: Target) -> bool:
    """Whether a rewrite for the delegate would lose something: a failure, or the high bits of int64.

    With --int32, arithmetic goes to the delegate, unless even small inputs overflow it.
    """
    if not target.host.takes(op) or target.gets_wrong(op):
        return False
    wide = [x for x in (*data_operands(op), *op.outputs) if x.dtype == INT64]
    if effect_of(op) is Effect.ORDERS:  # a constant there is only a limit
        wide = [x for x in wide if not x.constant]
    graph = op.output.graph
    may_wrap = graph and graph.narrowing.is_allowed and effect_of(op) is not Effect.MOVES
    intervals = Intervals(unknown=_SMALL) if may_wrap else Intervals()
    return is_meant_to_fail(op) or not all(intervals.of(x).fits(INT32) for x in wide)


def declined(b: Builder, op: Op, target: Target) -> Replacement:
    """`op` with more axes than the delegate takes, so that it reaches the fallback."""
    rank = target.tensors.rank + 1
    return with_more_axes(b, op, rank) if rank <= target.host.rank_limit(op.kind) else None


def in_floats(b: Builder, op: Op) -> Replacement:
    """A quantized operator as a float one between its scales, which other rewrites may then change.

    A GPU delegate computes it in floats anyway.
    """

    def leave(result: Value, old: Value) -> Value:
        if old.quantization is None:
            return result
        stored = b.emit("QUANTIZE", result, dtype=old.dtype, quantization=old.quantization)
        stored.quantization = old.quantization
        return stored

    return list(map(leave, b.redo(op, *(_real(b, x) for x in op.inputs)), op.outputs))


def _real(b: Builder, x: Value) -> Value:
    record = x.quantization
    if record is None:
        return x
    if not x.constant:
        return b.emit("DEQUANTIZE", x, quantization=record)
    spread = [-1 if axis == record.axis else 1 for axis in range(x.rank)]
    scales, zeros = (np.reshape(numbers, spread) for numbers in (record.scales, record.zero_points))
    return b.constant((x.array - zeros) * scales, FLOAT32)


# Which loops to unroll for a delegate that runs none.

MOST_UNROLLED_OPERATORS = 10_000
"""A delegate prepares each operator when the app starts, so beyond this a loop on the CPU is the lesser evil."""


def worth_unrolling(graph: Graph, target: Target) -> frozenset[str]:
    """The ONNX operators whose loops all have a known trip count, and are short enough."""
    if not target.fallback or "WHILE" in target.operators:
        return frozenset()
    sizes: Counter[str] = Counter()
    for op in graph.all_ops():
        if op.kind == "WHILE":
            sizes[op.origin.op_type] += _unrolled_size(op)
    return frozenset(kind for kind, size in sizes.items() if size <= MOST_UNROLLED_OPERATORS)


def _unrolled_size(op: Op) -> int:
    if op.kind != "WHILE":
        return 1 + sum(_unrolled_size(inner) for graph in op.graphs for inner in graph.ops)
    test, body = op.graphs
    return (_trips(op.inputs[0], test) or MOST_UNROLLED_OPERATORS + 1) * sum(map(_unrolled_size, body.ops))


def _trips(start: Value, test: Graph) -> int | None:
    """`iterate` counts from `start` until it meets the constant in the first comparison of its test."""
    comparison = next((op for op in test.ops if op.kind == "LESS"), None)
    ends = [x.scalar for x in comparison.inputs if x.scalar is not None] if comparison else []
    return int(abs(ends[0] - start.scalar)) if ends and start.scalar is not None else None
