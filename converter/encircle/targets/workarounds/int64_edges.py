"""tflite-micro has no kernel that reads or writes int64, in which ONNX has its tokens and classes."""

from encircle.analysis.int32_fit import Int32Fit
from encircle.ir.dtypes import INT64
from encircle.ir.graph import Graph
from encircle.passes.interface import narrow_to_int32
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    """Make int64 inputs and outputs int32 if all of them fit by nature, and refuse the model otherwise."""
    edges = {f"input '{value.name}'": value for value in graph.inputs}
    edges |= {f"output '{name}'": value for name, value in zip(graph.output_names, graph.outputs, strict=True)}
    wide = {place: value for place, value in edges.items() if value.dtype == INT64}
    if not wide or INT64 in target.host.tensors.inputs:  # A target that extends `micro` may add int64.
        return
    analysis = Int32Fit(graph)
    for place, value in wide.items():
        if value.users and not analysis.fits(value):
            node = value.producer or next(iter(value.users))
            named = f"{place}, at {node.origin}" if node.origin.op_type else place
            raise target.refusal(named, "int64, and the values may not fit int32; --int32 makes it int32")
    narrow_to_int32(graph)
    graph.notes[f"target '{target.name}' has no int64, so such inputs and outputs are int32"] = None
