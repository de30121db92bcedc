"""How LiteRT divides a graph between a delegate and the CPU."""

from collections import Counter

from encircle.ir.graph import Graph, Op
from encircle.targets.gpu_forms import is_declined_for_operands
from encircle.targets.target import Lack, Target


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
