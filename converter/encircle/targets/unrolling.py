"""Which loops to unroll for a delegate that runs none."""

from collections import Counter

from encircle.ir.graph import Graph, Op, Value
from encircle.targets.target import Target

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
