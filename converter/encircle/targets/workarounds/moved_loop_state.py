"""LiteRT writes a loop's next state over the last one, a tensor at a time.

A step that hands one input on in the place of another could then read it after it was overwritten, so it is copied.
"""

from encircle.ir.builder import Builder
from encircle.ir.graph import Graph
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for op in [op for op in graph.all_ops() if op.kind == "WHILE"]:
        body = op.graphs[1]
        b = Builder(body, op.origin)
        body.sink.set_inputs(
            [
                b.emit("RESHAPE", after, shape=after.shape) if after is not before and after in body.inputs else after
                for before, after in zip(body.inputs, body.outputs, strict=True)
            ]
        )
