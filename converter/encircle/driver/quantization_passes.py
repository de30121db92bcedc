"""Turns the options into what the quantization passes work with."""

from collections.abc import Callable, Mapping, Sequence

from onnx import NodeProto

from encircle.errors import OptionError
from encircle.ir.dtypes import INT8, INT16
from encircle.ir.graph import Graph
from encircle.options import Options
from encircle.quantization.calibration.job import Job
from encircle.quantization.calibration.kept_in_float import nodes_named
from encircle.quantization.calibration.measuring import Bench
from encircle.quantization.calibration.samples import Samples, samples_for
from encircle.quantization.kernels.choose_kernels import use_integer_kernels
from encircle.quantization.kernels.integer_io import places_of_states
from encircle.quantization.weights import rounding
from encircle.runtimes.samples import AsPixels
from encircle.targets.spec.target import Target

_USUAL_DECIBELS = 20


def bench_for(graph: Graph, options: Options, finish: Callable[[Graph], None]) -> Bench:
    """Reads all samples, so that bad data is refused before the slow part."""
    assert options.calibration is not None
    image, states = graph.edge.image, places_of_states(graph, options.states)
    data = AsPixels(options.calibration, image) if image else options.calibration
    return Bench(Samples(samples_for(graph, data, states)), finish, states)


def start_job(
    graph: Graph, options: Options, target: Target, nodes: Sequence[NodeProto], finish: Callable[[Graph], None]
) -> Job:
    assert options.mode
    kept, dtype = nodes_named(options.keep_float, graph, nodes), INT16 if options.mode.activation_bits == 16 else INT8
    job = Job(target, dtype, bench_for(graph, options, finish), options.per_tensor, *options.edge_types, kept)
    if options.mode.widens_to_int16:
        job.min_decibels = _USUAL_DECIBELS if options.min_decibels is None else options.min_decibels
        job.bench.set_aside()
    return job


def use_kernels(graph: Graph, job: Job, *, states: Mapping[str, str] | None) -> None:
    use_integer_kernels(
        graph,
        job.target,
        input_type=job.input_type,
        output_type=job.output_type,
        states=states,
        per_tensor=job.per_tensor,
        kept=job.kept,
    )


def round_small_weights(
    graph: Graph, options: Options, nodes: Sequence[NodeProto], finish: Callable[[Graph], None]
) -> None:
    """`finish` takes a graph to where LiteRT can run it."""
    assert options.mode
    if rounded := next((op for op in graph.all_ops() if op.kind == "QUANTIZE"), None):
        found = rounded.origin.op_type
        raise OptionError(f"the model is quantized already (it has {found}); convert it without --quantize")
    kept = nodes_named(options.keep_float, graph, nodes)
    kept |= {op.origin for op in graph.ops if "position_table" in op.tags}
    if options.calibration is not None:
        from encircle.quantization.weights.gptq_blocks import round_blocks_for_inputs

        round_blocks_for_inputs(graph, bench_for(graph, options, finish), kept)
    rounding.round_weights(graph, options.mode, kept)
