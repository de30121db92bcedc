"""Turns the options into what the quantization passes work with."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import NodeProto

from encircle.errors import Caution, OptionError, UnsupportedError, first_few
from encircle.fidelity.meanings import Meaning, meanings_of
from encircle.fidelity.metric import TaskMetric
from encircle.frontend.decoder.text_inputs import TextInputs, find_text_inputs
from encircle.ir import INT8, INT16, Array, Graph, Origin
from encircle.options import Options, Results
from encircle.quantization.calibration.joins import decoding_nodes
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.heuristics import DEFAULT_SQNR_TARGET, OWN_TEXT_LENGTH
from encircle.quantization.keep_float import nodes_named, nodes_never_rounded
from encircle.quantization.kernels.choose_kernels import use_integer_kernels
from encircle.quantization.kernels.integer_io import state_indices
from encircle.quantization.measuring.runner import SampleRunner
from encircle.quantization.measuring.samples import Samples, samples_for
from encircle.quantization.tuning.weight_acceptance import WeightCheck
from encircle.quantization.weights.fitting import fit_weights, unplanned_layers
from encircle.quantization.weights.modes import WeightPlan, round_weights
from encircle.quantization.weights.own_text import own_text
from encircle.runtimes.runner import RunError
from encircle.runtimes.samples import AsPixels
from encircle.targets.spec.target import Target

Finish = Callable[[Graph], None]
"""It makes a graph ready to run on LiteRT."""


class SharedWeights:
    """Holds what the signatures of one file share while their weights are rounded."""

    def __init__(self, text_reader: TextInputs | None = None) -> None:
        self.plan: WeightPlan = {}
        self.text_reader = text_reader
        """No signature of a decoder with a fixed cache gives the logits of a whole text, so this graph is measured."""
        self.has_own_text = False


def start_calibration(
    graph: Graph, options: Options, target: Target, nodes: Sequence[NodeProto], finish: Finish
) -> Calibration:
    assert options.mode
    if target.conventions and options.keep_float:
        raise OptionError(f"target '{target.name}' has no operators in float, so --keep-float does not apply")
    exact = set() if target.conventions else nodes_never_rounded(graph)
    keep_float = nodes_named(options.keep_float, graph, nodes) | exact
    if exact:
        listed = first_few(sorted(map(str, exact)))
        graph.note(f"computed in float, since rounding would spoil a spectrogram or a table: {listed}")
    if graph.interface.detections:
        keep_float |= decoding_nodes(graph)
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


def round_small_weights(
    graph: Graph, options: Options, nodes: Sequence[NodeProto], finish: Finish, shared: SharedWeights | None
) -> None:
    """Round the weights for a mode that computes in floats. They are fitted to the data, or to a decoder's own text."""
    assert options.mode
    if quantize := next((op for op in graph.all_ops() if op.kind == "QUANTIZE"), None):
        found = quantize.origin.op_type
        raise OptionError(f"the model is quantized already (it has {found}); convert it without --quantize")
    shared = shared or SharedWeights()
    measured = shared.text_reader.graph if shared.text_reader else graph
    keep_float = nodes_named(options.keep_float, measured, nodes)
    keep_float |= nodes_never_rounded(graph) | nodes_never_rounded(measured)
    if options.calibration is not None:
        _fit_to_data(graph, options, finish, keep_float, shared.plan)
    elif unplanned_layers(measured, options.mode, keep_float, shared.plan):
        decoder = shared.text_reader or find_text_inputs(graph, OWN_TEXT_LENGTH)
        if decoder and (note := _fit_to_own_text(decoder, options, finish, keep_float, shared)):
            graph.note(note)
    has_samples = options.calibration is not None or options.verify or shared.has_own_text
    if options.min_decibels is not None and not has_samples:
        raise OptionError("--min-decibels needs --verify here, as there are no samples to measure the SQNR on")
    shared.text_reader = None
    round_weights(graph, options.mode, keep_float, shared.plan)


def _fit_to_data(graph: Graph, options: Options, finish: Finish, keep_float: set[Origin], plan: WeightPlan) -> None:
    assert options.mode
    runner, metric = _sample_runner(graph, options, finish), _metric_in_file_layout(options)
    fit_weights(graph, runner, options.mode, keep_float, plan)
    subset = range(len(runner.samples)) if metric else runner.first_few
    check = WeightCheck(graph, runner, subset, meanings_of(graph), keep_float, options.min_decibels, metric)
    if note := check.accept_or_refuse(options.mode, plan):
        graph.note(note)


def _fit_to_own_text(
    decoder: TextInputs, options: Options, finish: Finish, keep_float: set[Origin], shared: SharedWeights
) -> str | None:
    """Fit the weights to a text that the decoder writes, check them on another, and return a note on the result."""
    assert options.mode
    try:
        runner = own_text(decoder, options.mode, keep_float, finish)
    except (RunError, UnsupportedError) as error:  # The inputs are guessed, so the model may still be fine.
        return Caution(
            f"the weights are rounded to nearest and not checked, as the model writes no text of its own: {error}"
        )
    if runner is None:
        return None
    graph, plan, shared.has_own_text = decoder.graph, shared.plan, True
    if runner.fitting_count:
        fit_weights(graph, runner, options.mode, keep_float, plan)
    if options.metric:  # The user's metric takes the place of the bar, and verification applies it.
        return None
    meanings = {graph.output_names[decoder.logits]: Meaning(are_logits=True)}
    check = WeightCheck(graph, runner, runner.held_out, meanings, keep_float, options.min_decibels, is_own_text=True)
    return check.accept_or_refuse(options.mode, plan)


def _sample_runner(graph: Graph, options: Options, finish: Finish) -> SampleRunner:
    """Read all samples at once, so that bad data is refused before the slow part."""
    assert options.calibration is not None
    image, states = graph.interface.image, state_indices(graph, options.states)
    data = AsPixels(options.calibration, image) if image else options.calibration
    return SampleRunner(Samples(samples_for(graph, data, states)), finish, states)
