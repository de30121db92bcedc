"""A fault of LiteRT's memory planner that overwrites a tensor while it is still needed.

Some kernels write their result over an operand, and a RESHAPE is a view of its input. Before a kernel may overwrite a
view, the planner counts the readers of the view and of the first tensor in that memory, but not of those in between.
"""

from collections.abc import Callable

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.rewriting import reemitted
from encircle.targets.copies import copy_of
from encircle.targets.target import Target

_VIEWS = ("RESHAPE", "BITCAST")
_OVERWRITTEN_OPERANDS = {"ADD": 2, "SUB": 2, "MUL": 2, "DIV": 2, "SOFTMAX": 1, "DYNAMIC_UPDATE_SLICE": 1}


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        for op in reemitted(each):
            for view in _overwritten(op, among=_hides_readers):
                op.replace_input(view, copy_of(Builder(each, op.origin), view, target))


def _overwritten(op: Op, among: Callable[[Value], bool] = bool) -> list[Value]:
    """The operands that `op` may write its result over."""
    operands = op.inputs[: _OVERWRITTEN_OPERANDS.get(op.kind, 0)]
    return [x for x in operands if x.producer and among(x) and operands.count(x) == 1 and _may_hold(x, op.output)]


def _may_hold(x: Value, y: Value) -> bool:
    """A single element is never overwritten, unless it takes more than four bytes."""
    if x.size == 1 and x.dtype.itemsize <= 4:
        return False
    return x.size == y.size or not (x.is_static and y.is_static)


def _hides_readers(value: Value) -> bool:
    """Whether `value` views a tensor that has other readers and lies in the memory of an earlier one."""
    while view := value.made_only_by(*_VIEWS):
        value = view.inputs[0]
        if sum(user.kind != "SHAPE" for user in value.users) > 1:
            op = value.producer
            return bool(op and (op.inputs[0].producer if op.kind in _VIEWS else _overwritten(op)))
    return False
