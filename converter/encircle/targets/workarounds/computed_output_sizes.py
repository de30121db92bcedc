"""Refuses outputs and loop state whose size is computed while running.

onert must know these sizes before it runs, from the shapes of the inputs and from constants alone.
"""

from encircle.ir.graph import Graph, Value
from encircle.targets.check import open_inputs_hint
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    sized_late = _sized_late(graph)
    named = zip(graph.output_names, graph.outputs, strict=True)
    needed = [(f"output '{name}' of {y.producer and y.producer.origin}", "outputs", y) for name, y in named]
    for op in graph.all_ops():
        if op.kind == "WHILE":
            needed += [(str(op.origin), "loop state", value) for value in op.graphs[1].outputs]
    for place, role, value in needed:
        if value in sized_late and not value.is_static:
            raise target.refusal(place, f"{role} whose size is computed while running{open_inputs_hint(graph)}")


def _sized_late(graph: Graph) -> set[Value]:
    late: set[Value] = set()
    for op in graph.all_ops():
        for inner in op.graphs:
            entering = zip(reversed(op.inputs), reversed(inner.inputs), strict=False)  # IF has its condition first
            late.update(inside for outside, inside in entering if outside in late)
        if op.computed or op.graphs or op.kind == "RANGE" or not late.isdisjoint(op.inputs):
            late.update(op.outputs)
    return late
