"""Removes the results of IF and WHILE that nothing reads, and the inputs that nothing needs."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from encircle.analysis.reach import upstream
from encircle.ir import Graph, Op

T = TypeVar("T")


def prune_subgraphs(graph: Graph) -> None:
    for op in reversed(graph.ops):
        if op.graphs and op.is_unused:
            op.erase()
        if op.graphs:
            narrow = _narrow_if if op.kind == "IF" else _narrow_while
            narrow(op)  # Results that nothing reads free operators in the subgraphs.
            for inner in op.graphs:
                prune_subgraphs(inner)
            narrow(op)  # What the subgraphs then no longer read frees inputs.
    graph.prune()


def _narrow_if(op: Op) -> None:
    _keep_results(op, op.graphs, [position for position, value in enumerate(op.outputs) if value.users])
    read = {position for arm in op.graphs for position, value in enumerate(arm.inputs) if value.users}
    _keep_inputs(op, sorted(read), skip=1)


def _narrow_while(op: Op) -> None:
    """Keep the state that the condition or a later operator reads, and the state from which that is computed."""
    test, body = op.graphs
    live = [position for position, result in enumerate(op.outputs) if result.users or test.inputs[position].users]
    named = [value for inner in body.ops if not inner.outputs and not inner.erased for value in inner.inputs]
    needed = upstream([*(body.inputs[position] for position in live), *named], subgraphs=False)
    while True:
        kept = [position for position, value in enumerate(body.inputs) if value in needed]
        missing = [body.outputs[position] for position in kept if body.outputs[position] not in needed]
        if not missing:
            break
        needed = upstream([*needed, *missing], subgraphs=False)
    _keep_results(op, [body], kept)
    _keep_inputs(op, kept, skip=0)


def _keep_results(op: Op, graphs: Iterable[Graph], positions: Collection[int]) -> None:
    op.outputs = _at(op.outputs, positions)
    op.attrs = op.attrs | {"results": _at(op.attrs["results"], positions)}
    for graph in graphs:
        graph.sink.set_inputs(_at(graph.outputs, positions))
        graph.prune()


def _keep_inputs(op: Op, positions: Collection[int], skip: int) -> None:
    op.set_inputs([*op.inputs[:skip], *_at(op.inputs[skip:], positions)])
    for graph in op.graphs:
        graph.inputs = _at(graph.inputs, positions)


def _at(items: Sequence[T], positions: Iterable[int]) -> list[T]:
    return [items[position] for position in positions]
