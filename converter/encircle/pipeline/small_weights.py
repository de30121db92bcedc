"""The pass for the modes of --quantize that round only weights."""

from collections.abc import Callable, Sequence

from onnx import NodeProto

from encircle.errors import OptionError
from encircle.ir.graph import Graph
from encircle.pipeline.options import Options
from encircle.quantization.kept import nodes_named
from encircle.quantization.small import rounding


def round_weights(graph: Graph, options: Options, nodes: Sequence[NodeProto], finish: Callable[[Graph], None]) -> None:
    """`finish` takes a graph to where LiteRT can run it."""
    assert options.quantize
    if rounded := next((op for op in graph.all_ops() if op.kind == "QUANTIZE"), None):
        found = rounded.origin.op_type
        raise OptionError(f"the model is quantized already (it has {found}); convert it without --quantize")
    kept = nodes_named(options.keep_float, graph, nodes)
    kept |= {op.origin for op in graph.ops if op.kind == "GATHER" and not op.origin.op_type}  # our tables of positions
    if options.calibration is not None:
        from encircle.pipeline.calibration import bench_for
        from encircle.quantization.small.feedback import round_blocks_for_inputs

        round_blocks_for_inputs(graph, bench_for(graph, options, finish), kept)
    rounding.round_weights(graph, options.quantize, kept)
