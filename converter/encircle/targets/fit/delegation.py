"""Decides what a delegate leaves to the CPU, and how operators get there."""

from collections import Counter

import numpy as np

from encircle.analysis.intervals import Interval, Intervals
from encircle.ir import FLOAT32, INT32, INT64, Builder, Graph, Op, Value
from encircle.ir.operators import Effect
from encircle.ir.roles import data_operands, effect_of
from encircle.passes.rewriting import Replacement
from encircle.targets.fit.ranks import with_more_axes
from encircle.targets.spec.gpu_forms import is_declined_for_operands
from encircle.targets.spec.target import Lack, Target

_BEYOND_FLOATS = 2**30 + 1
"""float32 cannot hold this dividend, so no rewrite moves its division to floats, where zero is no error."""
_SMALL = Interval.symmetric(2**15)
"""Inputs are assumed to be this small only to keep exact what --int32 would allow to wrap around."""
MOST_UNROLLED_OPERATORS = 10_000
"""A delegate prepares each operator when the app starts, so beyond this a loop on the CPU is the lesser evil."""


def is_delegated(op: Op, target: Target) -> bool:
    """Return whether the GPU delegate takes `op`. An optional one may still meet forms that it gets wrong."""
    if not target.is_optional:
        return target.takes(op)
    objection = target.objection(op)
    if objection is not None and objection.lack is not Lack.FAULT:
        return False
    return bool(op.outputs) and not is_declined_for_operands(op)


def partitions_of(graph: Graph, target: Target) -> dict[Op, int]:
    """Return the number of the partition in which each operator runs. The odd ones are offered to the delegate.

    The CPU and the delegate take turns, and each runs all of its operators whose operands are ready.
    """
    taken = {op: is_delegated(op, target) for op in graph.ops}
    first = int(next(iter(taken.values()), False))
    partitions: dict[Op, int] = {}
    for op, is_taken in taken.items():
        ready = max((partitions[x.producer] for x in op.inputs if x.producer), default=first)
        partitions[op] = ready if ready % 2 == is_taken else ready + 1
    return partitions


def count_delegated(graph: Graph, target: Target) -> int:
    """Return how many operators run on a GPU delegate, which takes only its largest partition."""
    return max(
        Counter(partition for partition in partitions_of(graph, target).values() if partition % 2).values(), default=0
    )


def zero_or_failure(b: Builder, condition: Value, target: Target) -> Value:
    """Emit operators that give 0, or that make the consumer report an error if `condition` holds."""
    failed = b.cast(condition, INT32)
    if target.tensors.open_sizes:
        # onert reports neither a wrong index nor a division by zero, so one element is reshaped to four.
        (side,) = b.as_dims(b.add(b.reshape(failed, [1]), 1))
        square = b.reshape(b.constant([0], INT32), [side, side])  # One such dimension would be written as -1, and fit.
        return b.gather(b.gather(square, failed, 0), failed, 0)
    division = target.host.operators.get("FLOOR_DIV")
    if division and INT32 in division.types:
        divisor = b.sub(1, failed)
        if target.fallback and target.tensors.rank < target.host.rank_limit("FLOOR_DIV"):  # A delegate never fails.
            divisor = b.with_rank(divisor, target.tensors.rank + 1)
        quotient = b.tagged(b.binary("FLOOR_DIV", _BEYOND_FLOATS, divisor), "fails_on_purpose")
        return b.sub(b.reshape(quotient, failed.shape), _BEYOND_FLOATS)
    return b.cast(b.binary("FLOOR_DIV", 0, b.sub(1, b.cast(condition, FLOAT32))), INT32)


def belongs_to_fallback(op: Op, target: Target) -> bool:
    """Return whether a rewrite of `op` for the delegate would lose a failure, digits, or the high bits of int64.

    With --int32, arithmetic goes to the delegate, unless even small inputs overflow it.
    """
    if not target.host.takes(op) or target.gets_wrong(op):
        return False
    if "needs_float32" in op.tags:
        return True
    wide = [x for x in (*data_operands(op), *op.outputs) if x.dtype == INT64]
    if effect_of(op) is Effect.ORDERS:  # A constant there is only a limit.
        wide = [x for x in wide if not x.constant]
    graph = op.output.graph
    may_wrap = graph and graph.narrowing.is_allowed and effect_of(op) is not Effect.MOVES
    intervals = Intervals(unknown=_SMALL) if may_wrap else Intervals()
    return "fails_on_purpose" in op.tags or not all(intervals.of(x).fits(INT32) for x in wide)


def declined(b: Builder, op: Op, target: Target) -> Replacement:
    """Emit `op` with more axes than the delegate takes, so that it reaches the fallback."""
    rank = target.tensors.rank + 1
    return with_more_axes(b, op, rank) if rank <= target.host.rank_limit(op.kind) else None


def in_floats(b: Builder, op: Op) -> Replacement:
    """Emit a quantized operator as a float one between DEQUANTIZE and QUANTIZE, which other rewrites may change.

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
    quantization = x.quantization
    if quantization is None:
        return x
    if not x.constant:
        return b.emit("DEQUANTIZE", x, quantization=quantization)
    spread = [-1 if axis == quantization.axis else 1 for axis in range(x.rank)]
    scales, zeros = (np.reshape(numbers, spread) for numbers in (quantization.scales, quantization.zero_points))
    return b.constant((x.array - zeros) * scales, FLOAT32)


def worth_unrolling(graph: Graph, target: Target) -> frozenset[str]:
    """Return the ONNX operators to unroll for a delegate without WHILE: those whose loops are all known and short."""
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
    """Return the trip count of a loop that counts from `start` to the constant in the first LESS of its condition."""
    comparison = next((op for op in test.ops if op.kind == "LESS"), None)
    if comparison is None or start.scalar is None:
        return None
    limits = [x.scalar for x in comparison.inputs if x.scalar is not None]
    return int(abs(limits[0] - start.scalar)) if limits else None
