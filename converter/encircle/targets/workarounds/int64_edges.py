"""The CPU beside an Ethos-U has no kernel that reads or writes int64, in which ONNX has its tokens and classes."""

from encircle.ir.dtypes import INT64
from encircle.ir.graph import Graph
from encircle.passes.interface import narrow_to_int32
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    if any(x.dtype == INT64 for x in (*graph.inputs, *graph.outputs)):
        narrow_to_int32(graph)
        graph.notes[f"target '{target.name}' has no int64, so such inputs and outputs are int32"] = None
