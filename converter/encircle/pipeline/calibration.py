"""Turns the options into what the passes that calibrate work with. Only a conversion with samples imports this."""

from collections.abc import Callable, Mapping, Sequence

from onnx import NodeProto

from encircle.ir.dtypes import INT8, INT16
from encircle.ir.graph import Graph
from encircle.pipeline.options import Options
from encircle.quantization.calibrated.bench import Bench
from encircle.quantization.calibrated.job import Job
from encircle.quantization.calibrated.samples import Samples, samples_for
from encircle.quantization.kept import nodes_named
from encircle.quantization.native.states import places_of_states
from encircle.quantization.native.sweep import use_integer_kernels
from encircle.runtimes.samples import AsPixels
from encircle.targets.target import Target

_USUAL_DECIBELS = 20


def bench_for(graph: Graph, options: Options, finish: Callable[[Graph], None]) -> Bench:
    """Reads all samples, so that bad data is refused before the slow part."""
    assert options.calibration is not None
    picture, states = graph.edge.picture, places_of_states(graph, options.states)
    data = AsPixels(options.calibration, picture) if picture else options.calibration
    return Bench(Samples(samples_for(graph, data, states)), finish, states)


def start_job(
    graph: Graph, options: Options, target: Target, nodes: Sequence[NodeProto], finish: Callable[[Graph], None]
) -> Job:
    kept, dtype = nodes_named(options.keep_float, graph, nodes), INT16 if options.quantize == "int16x8" else INT8
    job = Job(target, dtype, bench_for(graph, options, finish), options.per_tensor, *options.edge_types, kept)
    if options.quantize == "mixed":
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
