"""Turns the options into what the quantization passes work with."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import NodeProto

from encircle.errors import OptionError, first_few
from encircle.fidelity.metric import TaskMetric
from encircle.ir import INT8, INT16, Array, Graph
from encircle.options import Options, Results
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.heuristics import DEFAULT_SQNR_TARGET
from encircle.quantization.keep_float import nodes_named, nodes_never_rounded
from encircle.quantization.kernels.choose_kernels import use_integer_kernels
from encircle.quantization.kernels.integer_io import state_indices
from encircle.quantization.measuring.runner import SampleRunner
from encircle.quantization.measuring.samples import Samples, samples_for
from encircle.quantization.weights.gptq import round_to_int4_with_gptq
from encircle.quantization.weights.modes import round_weights
from encircle.runtimes.samples import AsPixels
from encircle.targets.spec.target import Target

Finish = Callable[[Graph], None]
"""It makes a graph ready to run on LiteRT."""


def start_calibration(
    graph: Graph, options: Options, target: Target, nodes: Sequence[NodeProto], finish: Finish
) -> Calibration:
    assert options.mode
    exact = nodes_never_rounded(graph)
    keep_float = nodes_named(options.keep_float, graph, nodes) | exact
    if exact:
        listed = first_few(sorted(map(str, exact)))
        graph.note(f"computed in float, since rounding would spoil a spectrogram or a table: {listed}")
    dtype, runner = INT16 if options.mode.activation_bits == 16 else INT8, _sample_runner(graph, options, finish)
    calib = Calibration(target, dtype, runner, options.per_tensor, *options.io_types, keep_float)
    calib.min_decibels, calib.metric = options.min_decibels, _metric_in_file_layout(options)
    if options.mode.widens:
        calib.sqnr_target = DEFAULT_SQNR_TARGET if options.min_decibels is None else options.min_decibels
        runner.hold_out()
    return calib


def _metric_in_file_layout(options: Options) -> TaskMetric | None:
    """Return the user's metric for the outputs as the graph has them. The user gets them in the source's layout."""
    if not (metric := TaskMetric.of(options.metric, options.min_metric)):
        return None

    def restored(name: str, array: Array) -> Array:
        moved = options.channels_last
        is_moved = array.ndim in (4, 5) if moved is True else name in (moved or ())
        return np.moveaxis(array, -1, 1) if is_moved else array

    def in_source_layout(samples: Results) -> Results:
        return [{name: restored(name, array) for name, array in sample.items()} for sample in samples]

    return metric._replace(function=lambda got, want: metric.function(in_source_layout(got), in_source_layout(want)))


def use_kernels(graph: Graph, calib: Calibration, *, states: Mapping[str, str] | None) -> None:
    use_integer_kernels(
        graph,
        calib.target,
        input_type=calib.input_type,
        output_type=calib.output_type,
        int16_outputs=calib.int16_outputs,
        states=states,
        per_tensor=calib.per_tensor,
        keep_float=calib.keep_float | {op.origin for op in calib.plan.widened},
    )


def round_small_weights(graph: Graph, options: Options, nodes: Sequence[NodeProto], finish: Finish) -> None:
    """Round the weights for a mode that computes in floats, with GPTQ where there is calibration data."""
    assert options.mode
    if quantize := next((op for op in graph.all_ops() if op.kind == "QUANTIZE"), None):
        found = quantize.origin.op_type
        raise OptionError(f"the model is quantized already (it has {found}); convert it without --quantize")
    keep_float = nodes_named(options.keep_float, graph, nodes) | nodes_never_rounded(graph)
    if options.calibration is not None:
        round_to_int4_with_gptq(graph, _sample_runner(graph, options, finish), keep_float)
    round_weights(graph, options.mode, keep_float)


def _sample_runner(graph: Graph, options: Options, finish: Finish) -> SampleRunner:
    """Read all samples at once, so that bad data is refused before the slow part."""
    assert options.calibration is not None
    image, states = graph.interface.image, state_indices(graph, options.states)
    data = AsPixels(options.calibration, image) if image else options.calibration
    return SampleRunner(Samples(samples_for(graph, data, states)), finish, states)
