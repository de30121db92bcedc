"""Drops the operators that only give a size which nothing needs any more, such as the count of a NonZero."""

from collections.abc import Iterator

from encircle.ir import dims
from encircle.ir.dims import Atom, Expr
from encircle.ir.graph import Graph, Op


def drop_unused_sizes(graph: Graph) -> None:
    if all(op.outputs for op in graph.ops):
        return
    needed = set(_symbols_of(graph.sink))
    for op in reversed(graph.ops):
        if not op.outputs and not op.erased and needed.isdisjoint(_symbols_in(op.attrs["names"])):
            op.erase()
        if not op.erased:
            needed.update(_symbols_of(op))
    graph.prune()


def _symbols_of(op: Op) -> Iterator[Atom]:
    yield from _symbols_in(tuple(op.attrs.values()))
    for x in (*op.inputs, *op.outputs):
        yield from _symbols_in(tuple(x.array.flat) if x.constant and x.constant.symbolic else x.shape)
    for inner in (inner for graph in op.graphs for inner in (*graph.ops, graph.sink)):
        yield from _symbols_of(inner)


def _symbols_in(setting: object) -> Iterator[Atom]:
    if isinstance(setting, Expr):
        yield from dims.symbols(setting)
    elif isinstance(setting, tuple):
        for item in setting:
            yield from _symbols_in(item)
