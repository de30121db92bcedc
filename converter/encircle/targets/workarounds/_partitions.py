"""Which tensors surely stay inside one of XNNPACK's partitions, and so are in its workspace and not in LiteRT's memory.

LiteRT puts each operator into the first partition in which its operands are ready. So two operators that XNNPACK takes
share a partition if they wait for the same ones that it may leave.
"""

from functools import reduce
from math import prod
from operator import or_

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32
from encircle.ir.evaluation import stored_size
from encircle.ir.graph import Graph, Op, Value
from encircle.targets.copies import copy_of
from encircle.targets.target import Target

_MAX_RANK = 6
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_MOVES = ("RESHAPE", "CONCATENATION", "SPLIT", "TRANSPOSE", "PAD")
_TAKEN = {*_LAYERS, *_MOVES, "ADD", "SUB", "MUL", "LOGISTIC", "TANH", "MAX_POOL_2D"}


def is_sized_while_running(op: Op) -> bool:
    """Whether LiteRT learns the shape of the results only when it runs `op`."""
    return bool(op.computed or op.graphs) or op.kind in ("WHERE", "RANGE")


def may_be_delegated(op: Op) -> bool:
    """False also for operators that XNNPACK takes, but that are not listed here."""
    if op.kind not in _TAKEN or op.computed or any(x.rank > _MAX_RANK for x in (*op.inputs, *op.outputs)):
        return False
    if op.kind in _LAYERS and not all(weights.is_constant for weights in op.inputs[1:]):
        return False
    return op.output.dtype == FLOAT32 or bool(op.output.quantization and op.output.dtype.itemsize == 1)


def _is_delegated(op: Op) -> bool:
    """XNNPACK may judge a RESHAPE by the shapes that the file stores for open sizes."""
    if op.kind == "RESHAPE" and _stored_count(op.inputs[0]) != _stored_count(op.output):
        return False
    return may_be_delegated(op)


def _stored_count(value: Value) -> int:
    return prod(map(stored_size, value.shape))


class Partitions:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._target = target
        self._awaited: dict[Value, int] = {}  # a bit for each operator before it that XNNPACK may leave
        left = 0
        for op in graph.ops:
            awaited = self._awaited_by(op)
            if not _is_delegated(op):
                awaited, left = awaited | 1 << left, left + 1
            self._awaited.update(dict.fromkeys(op.outputs, awaited))
        self._all = (1 << left) - 1

    def is_last(self, op: Op) -> bool:
        """Whether no partition of this graph comes after that of `op`."""
        return self._awaited[op.output] == self._all

    def is_inside(self, value: Value) -> bool:
        if not (value.producer and _is_delegated(value.producer)):
            return False
        return all(_is_delegated(user) and self.can_join(value, user) for user in value.users)

    def can_join(self, value: Value, op: Op) -> bool:
        """Whether a copy of `value` would run in the partition of `op`."""
        return self._awaited.get(value, 0) == self._awaited_by(op)

    def copy(self, b: Builder, value: Value) -> Value:
        copy = copy_of(b, value, self._target)
        self._awaited[copy] = self._awaited.get(value, 0)
        return copy

    def _awaited_by(self, op: Op) -> int:
        return reduce(or_, (self._awaited.get(value, 0) for value in op.inputs), 0)
