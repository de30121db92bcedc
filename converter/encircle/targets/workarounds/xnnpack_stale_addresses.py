"""A fault of XNNPACK's that loses the data of a RESHAPE, a CONCATENATION or a SPLIT after sizes have changed.

These copy between a whole and its parts, and a copy whose two addresses are equal is dropped. When a partition needs a
larger workspace, the earlier ones are set up again, with the last run's addresses for the tensors that they share with
LiteRT. Those meet by accident in three ways:

- A part lay just behind the whole, where its new offset points. A cache that grows by a step meets this every time.
- Both were empty, and so had the same address.
- The new workspace lies where one of them was. This needs memory that LiteRT frees in the middle of a run.

One end of the copy inside the partition prevents the first two, and both ends the third.
"""

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.graph import Graph, Op, Value
from encircle.targets.target import Target
from encircle.targets.workarounds._partitions import Partitions, is_sized_while_running, may_be_delegated

_COPYING = ("RESHAPE", "CONCATENATION", "SPLIT")


def apply(graph: Graph, target: Target) -> None:
    if all(value.is_static for op in graph.all_ops() for value in (*op.inputs, *op.outputs)):
        return
    frees_while_running, graphs = any(map(is_sized_while_running, graph.all_ops())), list(graph.walk())
    for each in graphs:
        _shelter(each, Partitions(each, target), frees_while_running, is_only_graph=len(graphs) == 1)


def _shelter(graph: Graph, partitions: Partitions, frees_while_running: bool, *, is_only_graph: bool) -> None:
    ops, graph.ops = graph.ops, []
    for op in ops:
        if is_only_graph and op.outputs and partitions.is_last(op):
            graph.ops.append(op)
            continue
        if op.kind == "FULLY_CONNECTED" and frees_while_running:
            op.attrs["keep_num_dims"] = True  # the same result, but without it XNNPACK adds a RESHAPE of its own
        b = Builder(graph, op.origin)
        ends = _ends_to_shelter(op, partitions, frees_while_running)
        for operand in (end for end in ends if end.producer is not op):
            op.replace_input(operand, partitions.copy(b, operand))
        graph.ops.append(op)
        for result in filter(ends.__contains__, op.outputs):
            users, copy = list(result.users), partitions.copy(b, result)
            for user in users:
                user.replace_input(result, copy)


def _ends_to_shelter(op: Op, partitions: Partitions, frees_while_running: bool) -> dict[Value, None]:
    """The operands and results of `op` that need a copy between them and the rest of the graph."""
    if op.kind not in _COPYING or not may_be_delegated(op):
        return {}
    [whole], parts = (op.outputs, op.inputs) if op.kind == "CONCATENATION" else (op.inputs, op.outputs)

    def shared(*ends: Value) -> dict[Value, None]:
        return dict.fromkeys(end for end in ends if not end.is_constant and not partitions.is_inside(end))

    def can_shelter(ends: dict[Value, None]) -> bool:
        return all(end.rank and (end.producer is op or partitions.can_join(end, op)) for end in ends)

    if frees_while_running and can_shelter(ends := shared(whole, *parts)):
        return ends
    if not shared(whole):
        return {}
    exposed = shared(*_parts_that_may_meet(op, whole, parts))
    return exposed if len(exposed) < 2 and can_shelter(exposed) else {whole: None}


def _parts_that_may_meet(op: Op, whole: Value, parts: list[Value]) -> list[Value]:
    if not dims.at_least(whole.size, 1):
        return parts
    # An offset moves with the sizes before it. The graph's inputs lie before all other tensors, so never behind one.
    moving = (place for place, part in enumerate(parts[:-1]) if not dims.is_static(part.shape[op.attrs["axis"] :]))
    return [part for part in parts[next(moving, len(parts)) + 1 :] if part.producer]
