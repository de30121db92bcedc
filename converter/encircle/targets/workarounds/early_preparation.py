"""LiteRT prepares the subgraphs of IF and WHILE before it runs them, and assumes too much of their shapes.

A subgraph that starts with a RESHAPE to a shape that it is given is prepared only when it runs, and its results are
copied out with their shapes. Nothing reads that RESHAPE, so no pass may prune the graph after this one.
"""

from encircle.ir import control
from encircle.ir.builder import Builder
from encircle.ir.dtypes import INT32
from encircle.ir.graph import Graph, Op, Value
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for op in list(graph.all_ops()):
        if op.kind == "IF" and any(_fits_only_some_sizes(arm) or _cannot_write_in_place(arm) for arm in op.graphs):
            _prepare_late(op, op.graphs)
        elif op.kind == "WHILE" and _changes_shapes(op.graphs[1]):
            _prepare_late(op, op.graphs[1:])


def _fits_only_some_sizes(arm: Graph) -> bool:
    """LiteRT prepares both branches for the present sizes, and fails if the one not taken does not fit them."""
    return not all(value.is_static for value in arm.inputs)


def _cannot_write_in_place(arm: Graph) -> bool:
    """LiteRT lets a branch write straight into the IF's outputs.

    That loses a result that leaves twice, and one that depends on no input, which it computes in the first run only.
    """
    varying = set(arm.inputs)
    for op in arm.ops:
        if op.kind != "SHAPE" and not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
    computed = [value for value in arm.outputs if value.producer]
    return len(set(computed)) < len(computed) or not varying.issuperset(computed)


def _changes_shapes(body: Graph) -> bool:
    """LiteRT tries one step to see whether shapes change, and misses a first axis that grows from 0 to 1."""
    return any(before.shape != after.shape for before, after in zip(body.inputs, body.outputs, strict=True))


def _prepare_late(op: Op, graphs: tuple[Graph, ...]) -> None:
    control.add_input(op, Builder(graphs[0]).sizes([1]))
    for graph in graphs:
        one = graph.inputs[-1]
        reshape = Op("RESHAPE", [one, one], {"shape": (1,)}, op.origin)
        reshape.outputs, reshape.computed = [Value(INT32, (1,), graph, reshape)], ("shape",)
        graph.ops.insert(0, reshape)
