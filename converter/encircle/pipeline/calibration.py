"""The passes that quantize activations. Only a conversion that calibrates imports this."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from onnx import NodeProto

from encircle.errors import OptionError
from encircle.ir.dtypes import INT8, INT16
from encircle.ir.graph import Graph
from encircle.pipeline.options import Options
from encircle.quantization.calibrated.bench import Bench
from encircle.quantization.calibrated.job import Job
from encircle.quantization.calibrated.operators import choose_operators
from encircle.quantization.calibrated.pairs import insert_pairs
from encircle.quantization.calibrated.pieces import split_for_integers
from encircle.quantization.calibrated.ranges import measure_ranges
from encircle.quantization.calibrated.samples import Samples, samples_for
from encircle.quantization.calibrated.trials import note_noise, warn_of_joins
from encircle.quantization.kept import nodes_named
from encircle.quantization.native.sweep import use_integer_kernels
from encircle.targets.target import Target

JobPass = Callable[[Graph, Job], None]


def calibrating(options: Options) -> Iterator[JobPass]:
    """The graph is float until `insert_pairs`. A rewrite after `measure_ranges` must keep the plan in step."""
    yield partial(split_for_integers, unfold_batch_matmul=options.unfold_batch_matmul)
    yield measure_ranges
    yield choose_operators
    yield warn_of_joins
    yield insert_pairs
    yield note_noise
    yield use_kernels


def use_kernels(graph: Graph, job: Job) -> None:
    use_integer_kernels(graph, job.target, input_type=job.input_type, output_type=job.output_type, kept=job.kept)


def start_job(
    graph: Graph, options: Options, target: Target, nodes: Sequence[NodeProto], finish: Callable[[Graph], None]
) -> Job:
    """Reads all samples, so that bad data is refused before the slow part."""
    assert options.calibration is not None
    kept, states = nodes_named(options.keep_float, graph, nodes), _places_of_states(graph, options)
    return Job(
        target,
        INT16 if options.quantize == "int16x8" else INT8,
        Bench(Samples(samples_for(graph, options.calibration)), finish, states),
        options.per_tensor,
        *options.edge_types,
        kept,
    )


def _places_of_states(graph: Graph, options: Options) -> dict[int, int]:
    inputs, places = [x.name for x in graph.inputs], {}
    for entry, exit_ in (options.states or {}).items():
        if entry not in inputs:
            raise OptionError(f"--state: '{entry}' is none of the inputs {inputs}")
        if exit_ not in graph.output_names:
            raise OptionError(f"--state: '{exit_}' is none of the outputs {graph.output_names}")
        places[inputs.index(entry)] = graph.output_names.index(exit_)
    return places
