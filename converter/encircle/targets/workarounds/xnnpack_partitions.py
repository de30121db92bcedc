"""Avoids the fault by which XNNPACK loses data at the border of a partition after sizes have changed."""

from collections.abc import Callable, Iterable
from functools import reduce
from math import prod
from operator import or_

from encircle.ir import FLOAT32, Builder, Graph, Op, Value, dims
from encircle.ir.dims import stored_size
from encircle.passes.rewriting import reemitted
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import copy_of
from encircle.targets.workarounds.litert import is_sized_while_running

_MAX_RANK = 6
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_MOVES = ("RESHAPE", "CONCATENATION", "SPLIT", "TRANSPOSE", "PAD")
_TAKEN = {*_LAYERS, *_MOVES, "ADD", "SUB", "MUL", "LOGISTIC", "TANH", "MAX_POOL_2D"}
_COPYING = ("RESHAPE", "CONCATENATION", "SPLIT")


def may_be_delegated(op: Op) -> bool:
    """Return whether `op` is one of the operators that XNNPACK is known to take. It takes some others too."""
    if op.kind not in _TAKEN or op.computed or any(x.rank > _MAX_RANK for x in (*op.inputs, *op.outputs)):
        return False
    if any(x.is_unranked for x in (*op.inputs, *op.outputs)):
        return False
    if op.kind in _LAYERS and not all(weights.is_constant for weights in op.inputs[1:]):
        return False
    return op.output.dtype == FLOAT32 or bool(op.output.quantization and op.output.dtype.itemsize == 1)


def _is_delegated(op: Op) -> bool:
    """Return whether XNNPACK surely takes `op`. It may judge a dynamic RESHAPE by the shapes that the file stores."""
    if op.kind == "RESHAPE" and _stored_count(op.inputs[0]) != _stored_count(op.output):
        return False
    return may_be_delegated(op)


def _stored_count(value: Value) -> int:
    return prod(map(stored_size, value.shape))


class Partitions:
    """Tells which tensors surely stay inside one of XNNPACK's partitions, in its workspace and not in LiteRT's memory.

    LiteRT puts each operator into the first partition in which its operands are ready. So two operators that XNNPACK
    takes share a partition if they wait for the same ones that it may leave.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self._target = target
        self._awaited: dict[Value, int] = {}
        """Each tensor has a bit for each operator before it that XNNPACK may leave."""
        left = 0
        for op in graph.ops:
            awaited = self._awaited_by(op)
            if not _is_delegated(op):
                awaited, left = awaited | 1 << left, left + 1
            self._awaited.update(dict.fromkeys(op.outputs, awaited))
        self._all = (1 << left) - 1

    def is_last(self, op: Op) -> bool:
        """Return whether no partition of this graph comes after that of `op`."""
        return self._awaited[op.output] == self._all

    def is_inside(self, value: Value) -> bool:
        if not (value.producer and _is_delegated(value.producer)):
            return False
        return all(_is_delegated(user) and self.can_join(value, user) for user in value.users)

    def shared(self, tensors: Iterable[Value]) -> dict[Value, None]:
        """Return those of `tensors` that may lie in LiteRT's memory."""
        return dict.fromkeys(tensor for tensor in tensors if not tensor.is_constant and not self.is_inside(tensor))

    def can_shelter(self, op: Op, tensors: Iterable[Value]) -> bool:
        """Return whether copies of these operands and results would all run in the partition of `op`."""
        return all(tensor.rank and (tensor.producer is op or self.can_join(tensor, op)) for tensor in tensors)

    def can_join(self, value: Value, op: Op) -> bool:
        """Return whether a copy of `value` would run in the partition of `op`."""
        return self._awaited.get(value, 0) == self._awaited_by(op)

    def copy(self, b: Builder, value: Value) -> Value:
        copy = copy_of(b, value, self._target)
        self._awaited[copy] = self._awaited.get(value, 0)
        return copy

    def _awaited_by(self, op: Op) -> int:
        return reduce(or_, (self._awaited.get(value, 0) for value in op.inputs), 0)


def xnnpack_stale_addresses(graph: Graph, target: Target) -> None:
    """Copy tensors at the border of a partition, where XNNPACK loses a RESHAPE, CONCATENATION or SPLIT after a resize.

    These copy between a whole and its parts, and a copy whose two addresses are equal is dropped. When a partition
    needs a larger workspace, the earlier ones are set up again, with the last run's addresses for the tensors that they
    share with LiteRT. Those meet by accident in three ways:

    - A part lay just behind the whole, where its new offset points. A cache that grows by a step meets this every time.
    - Both were empty, and so had the same address.
    - The new workspace lies where one of them was. This needs memory that LiteRT frees in the middle of a run, or the
      buffer of an input or output, which an app frees between runs.

    The first two cannot happen if the source or the destination is inside the partition, nor the third if both are.
    """
    if all(value.is_static for op in graph.all_ops() for value in (*op.inputs, *op.outputs)):
        return
    frees_while_running, graphs = any(map(is_sized_while_running, graph.all_ops())), list(graph.walk())
    buffers = {*graph.inputs, *graph.outputs}

    def may_be_freed(op: Op) -> bool:
        return frees_while_running or not buffers.isdisjoint((*op.inputs, *op.outputs))

    for each in graphs:
        while _withhold_joins(each, target, may_be_freed, is_only_graph=len(graphs) == 1):
            pass
        _shelter(each, Partitions(each, target), may_be_freed, is_only_graph=len(graphs) == 1)


def _withhold_joins(graph: Graph, target: Target, may_be_freed: Callable[[Op], bool], *, is_only_graph: bool) -> bool:
    """Keep XNNPACK from each CONCATENATION whose parts no copy can bring into its partition. Say if there was any.

    XNNPACK declines one with a part whose shape the file does not state. That moves the borders of the partitions.
    """
    partitions, changed = Partitions(graph, target), False
    for op in reemitted(graph):
        if op.kind != "CONCATENATION" or not (may_be_delegated(op) and may_be_freed(op)):
            continue
        if (is_only_graph and partitions.is_last(op)) or partitions.can_shelter(op, partitions.shared(op.inputs)):
            continue
        computed = [part for part in reversed(op.inputs) if not part.constant]  # The copy of a constant is folded.
        b, smallest = Builder(graph, op.origin), min(computed, key=_stored_count, default=None)
        if smallest and (copy := copy_of(b, smallest, target, ("CAST", "PAD"))) is not smallest:
            op.replace_input(smallest, b.tagged(copy, "unranked"))
            changed = True
    return changed


def _shelter(graph: Graph, partitions: Partitions, may_be_freed: Callable[[Op], bool], *, is_only_graph: bool) -> None:
    for op in graph.sweep():
        if is_only_graph and op.outputs and partitions.is_last(op):
            continue
        if op.kind == "FULLY_CONNECTED" and may_be_freed(op):
            # The result is the same, but XNNPACK then adds no RESHAPE of its own. Copies of a graph share `attrs`.
            op.attrs = op.attrs | {"keep_num_dims": True}
        b = Builder(graph, op.origin)
        tensors = _tensors_to_shelter(op, partitions, may_be_freed(op))
        with graph.inserting(before=op):
            for operand in (tensor for tensor in tensors if tensor.producer is not op):
                op.replace_input(operand, partitions.copy(b, operand))
        for result in filter(tensors.__contains__, op.outputs):
            users, copy = list(result.users), partitions.copy(b, result)
            for user in users:
                user.replace_input(result, copy)


def _tensors_to_shelter(op: Op, partitions: Partitions, may_be_freed: bool) -> dict[Value, None]:
    """Return the operands and results of `op` that need a copy between them and the rest of the graph."""
    if op.kind not in _COPYING or not may_be_delegated(op):
        return {}
    [whole], parts = (op.outputs, op.inputs) if op.kind == "CONCATENATION" else (op.inputs, op.outputs)
    if may_be_freed and partitions.can_shelter(op, tensors := partitions.shared([whole, *parts])):
        return tensors
    if not partitions.shared([whole]):
        return {}
    exposed = partitions.shared(_parts_that_may_meet(op, whole, parts))
    return exposed if len(exposed) < 2 and partitions.can_shelter(op, exposed) else {whole: None}


def _parts_that_may_meet(op: Op, whole: Value, parts: list[Value]) -> list[Value]:
    if not dims.at_least(whole.size, 1):
        return parts
    # An offset moves with the sizes before it. The graph's inputs lie before all other tensors, so never behind one.
    moving = (
        position for position, part in enumerate(parts[:-1]) if not dims.is_static(part.shape[op.attrs["axis"] :])
    )
    return [part for part in parts[next(moving, len(parts)) + 1 :] if part.producer]
