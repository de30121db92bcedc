"""Tells what LiteRT knows before a run, when it prepares the operators of a graph in turn.

Some kernels compute their result right then, if their operands are constants, shapes or such results. Most kernels size
their results then too. At the first one that cannot, LiteRT stops, and prepares the rest during the run.
"""

from encircle.ir import Graph, Op, Value

_COMPUTED_EARLY = ("CONCATENATION", "GATHER", "MUL", "RANGE", "REDUCE_PROD", "RESHAPE", "STRIDED_SLICE", "TILE")
_SIZED_BY_ALL_OPERANDS = ("MULTINOMIAL", "RANGE", "WHERE")
_SIZED_BY_SEGMENTS = ("UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_SUM")


class Preparation:
    """Holds the tensors that LiteRT computes before a run, and the operators that it sizes only during one."""

    def __init__(self, graph: Graph) -> None:
        self.computed: set[Value] = set()
        self.late: list[Op] = []
        for op in graph.ops:
            if self._is_late(op):
                self.late.append(op)
            elif op.kind == "SHAPE" or (op.kind in _COMPUTED_EARLY and self._knows(op.inputs)):
                self.computed.update(op.outputs)

    def _knows(self, values: list[Value]) -> bool:
        """Return whether LiteRT has these values early. An empty constant has no buffer, and so does not count."""
        return all((value.is_constant and value.size != 0) or value in self.computed for value in values)

    def _is_late(self, op: Op) -> bool:
        if op.graphs:
            return _varies_in_shape(op) or any(Preparation(inner).late for inner in op.graphs)
        if op.kind in _SIZED_BY_ALL_OPERANDS:
            return not self._knows(op.inputs)
        if op.kind in _SIZED_BY_SEGMENTS:
            return not self._knows(op.inputs[1:])
        if op.kind == "TRANSPOSE_CONV":
            return bool(op.computed)
        if op.kind in ("SLICE", "TOPK_V2") and not (op.inputs[0].is_static or op.inputs[0].is_unranked):
            return True
        return not self._knows(op.inputs[len(op.inputs) - len(op.computed) :])


def _varies_in_shape(op: Op) -> bool:
    """Return whether the branches of an IF differ in their shapes, or a step of a WHILE changes one."""
    first, second = op.graphs
    before = first.outputs if op.kind == "IF" else second.inputs
    return any(one.shape != other.shape for one, other in zip(before, second.outputs, strict=True))
