"""The stages from an ONNX model to a graph that a backend can write."""

from encircle.ir.graph import Graph
from encircle.lowering.driver import lower
from encircle.onnx_tools.model import Model
from encircle.passes.interface import move_channels_last, narrow_to_int32, separate_outputs
from encircle.passes.optimize import optimize
from encircle.passes.sigmoids import bound_masked_sigmoids
from encircle.passes.sizes import compute_sizes
from encircle.pipeline.run import Run
from encircle.quantization.native.sweep import use_integer_kernels
from encircle.targets.fit import fit
from encircle.targets.target import Target
from encircle.targets.traps import avoid_traps


def build_graph(run: Run, model: Model, target: Target) -> Graph:
    options = run.options
    with run.stage("lower"):
        graph = lower(model, options.unrolled)
        if options.channels_last:
            move_channels_last(graph, None if isinstance(options.channels_last, bool) else options.channels_last)
        if options.int32:
            narrow_to_int32(graph)
    with run.stage("optimize"):
        optimize(graph)
        use_integer_kernels(graph, target)
    with run.stage("fit"):
        bound_masked_sigmoids(graph)
        fit(graph, target, int32=options.int32, unfold_batch_matmul=options.unfold_batch_matmul)
        separate_outputs(graph)
        compute_sizes(graph)
        avoid_traps(graph, target)
    for note in graph.notes:
        run.note(note)
    return graph
