"""Waste at the borders of IF and WHILE: results that nothing reads, and inputs that nothing needs."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from encircle.ir.graph import Graph, Op, Value

T = TypeVar("T")


def prune_subgraphs(graph: Graph) -> None:
    for op in reversed(graph.ops):
        if op.graphs and op.is_unused:
            op.erase()
        if op.graphs:
            narrow = _narrow_if if op.kind == "IF" else _narrow_while
            narrow(op)  # what is not read from it frees its subgraphs,
            for inner in op.graphs:
                prune_subgraphs(inner)
            narrow(op)  # and what they then do not read frees its inputs
    graph.prune()


def _narrow_if(op: Op) -> None:
    _keep_results(op, op.graphs, [place for place, value in enumerate(op.outputs) if value.users])
    read = {place for arm in op.graphs for place, value in enumerate(arm.inputs) if value.users}
    _keep_inputs(op, sorted(read), skip=1)


def _narrow_while(op: Op) -> None:
    """State is live if the condition or a later operator reads it, or if live state is computed from it."""
    test, body = op.graphs
    places = {value: place for place, value in enumerate(body.inputs)}
    live = {place for place, pair in enumerate(zip(op.outputs, test.inputs, strict=True)) if any(v.users for v in pair)}
    pending = [body.outputs[place] for place in live] + [body.inputs[place] for place in live]
    pending += [value for inner in body.ops if not inner.outputs and not inner.erased for value in inner.inputs]
    seen: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if value in places:
                pending.append(body.outputs[places[value]])
            elif value.producer:
                pending += value.producer.inputs
    kept = [place for value, place in places.items() if value in seen]
    _keep_results(op, [body], kept)
    _keep_inputs(op, kept, skip=0)


def _keep_results(op: Op, graphs: Iterable[Graph], places: Collection[int]) -> None:
    op.outputs = _at(op.outputs, places)
    op.attrs = op.attrs | {"results": _at(op.attrs["results"], places)}
    for graph in graphs:
        graph.sink.set_inputs(_at(graph.outputs, places))
        graph.prune()


def _keep_inputs(op: Op, places: Collection[int], skip: int) -> None:
    op.set_inputs([*op.inputs[:skip], *_at(op.inputs[skip:], places)])
    for graph in op.graphs:
        graph.inputs = _at(graph.inputs, places)


def _at(items: Sequence[T], places: Iterable[int]) -> list[T]:
    return [items[place] for place in places]
