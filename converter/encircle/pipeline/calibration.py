"""The passes that quantize activations. Only a conversion that calibrates imports this."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from onnx import NodeProto

from encircle.ir.dtypes import INT8, INT16
from encircle.ir.graph import Graph
from encircle.pipeline.options import Options
from encircle.quantization.accuracy.improve import improve_accuracy
from encircle.quantization.accuracy.mixed import widen_activations
from encircle.quantization.calibrated.bench import Bench
from encircle.quantization.calibrated.job import Job
from encircle.quantization.calibrated.operators import choose_operators
from encircle.quantization.calibrated.pairs import insert_pairs
from encircle.quantization.calibrated.pieces import split_for_integers
from encircle.quantization.calibrated.ranges import measure_ranges
from encircle.quantization.calibrated.samples import Samples, samples_for
from encircle.quantization.calibrated.trials import measure_noise, note_noise, warn_of_joins
from encircle.quantization.kept import nodes_named
from encircle.quantization.native.states import places_of_states
from encircle.quantization.native.sweep import use_integer_kernels
from encircle.targets.target import Target

JobPass = Callable[[Graph, Job], None]
_USUAL_DECIBELS = 20


def calibrating(options: Options) -> Iterator[JobPass]:
    """The graph is float until `insert_pairs`. A rewrite after `measure_ranges` must keep the plan in step."""
    yield partial(split_for_integers, unfold_batch_matmul=options.unfold_batch_matmul)
    yield measure_ranges
    yield choose_operators
    yield measure_noise
    yield partial(improve_accuracy, unfold_batch_matmul=options.unfold_batch_matmul)
    if options.quantize == "mixed":
        yield widen_activations
    yield warn_of_joins
    yield note_noise
    yield insert_pairs
    yield partial(use_kernels, states=options.states)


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


def start_job(
    graph: Graph, options: Options, target: Target, nodes: Sequence[NodeProto], finish: Callable[[Graph], None]
) -> Job:
    """Reads all samples, so that bad data is refused before the slow part."""
    assert options.calibration is not None
    kept, states = nodes_named(options.keep_float, graph, nodes), places_of_states(graph, options.states)
    job = Job(
        target,
        INT16 if options.quantize == "int16x8" else INT8,
        Bench(Samples(samples_for(graph, options.calibration, states)), finish, states),
        options.per_tensor,
        *options.edge_types,
        kept,
    )
    if options.quantize == "mixed":
        job.min_decibels = _USUAL_DECIBELS if options.min_decibels is None else options.min_decibels
        job.bench.set_aside()
    return job
