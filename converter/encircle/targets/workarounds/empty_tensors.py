"""Refuses tensors without elements, on which onert and the microcontroller interpreter fail."""

from encircle.ir.graph import Graph
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    edge = [*zip(graph.output_names, graph.outputs, strict=True), *((value.name, value) for value in graph.inputs)]
    places = [(f"tensor '{name}'", value) for name, value in edge]
    for place, value in [*places, *((op.origin, value) for op in graph.all_ops() for value in op.inputs)]:
        if 0 in value.shape:
            raise target.refusal(place, "tensors without elements")
