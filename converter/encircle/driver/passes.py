"""Lists every pass of a conversion, by stage and in order, and runs them. docs/architecture.md describes the stages.

A stage is a generator, and each pass runs before the next is drawn. So a stage can look at the graph as it then is.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Concatenate, NamedTuple, ParamSpec

from onnx import NodeProto

from encircle.analysis.cancellation import Rounding
from encircle.backends.flatbuffer.encode import schema_of
from encircle.ir import FLOAT16, FLOAT64, INT8, UINT8, Graph
from encircle.options import Options
from encircle.passes import (
    activation_fusion,
    attention,
    cheaper_operators,
    model_io,
    pad_folding,
    reshape_sinking,
    simplify,
    weight_folding,
)
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.dynamic_dimensions import compute_sizes
from encircle.passes.layout.axis_orders import choose_layouts
from encircle.passes.norm_fusion import fuse_norms
from encircle.passes.rewriting import Rules, rewrite
from encircle.passes.stored_sizes import choose_stored_sizes
from encircle.passes.subgraphs import prune_subgraphs
from encircle.quantization.weights.passes import forget_halves, keep_weights_small
from encircle.targets.fit import conventions
from encircle.targets.fit.final_check import check_graph, check_inputs_and_outputs
from encircle.targets.fit.fit_graph import avoid_faults, fit, make_zeros_at_run_time
from encircle.targets.fit.narrowing import decide_narrowing, refuse_integer_products
from encircle.targets.fit.optional_delegate import avoid_delegate_faults, has_data_dependent_sizes, overflows_int32
from encircle.targets.fit.preferences import fit_with_preferences, note_what_stops
from encircle.targets.loading import load_target
from encircle.targets.saturation import restore_infinities
from encircle.targets.spec.target import Target
from encircle.targets.workarounds import schedule

if TYPE_CHECKING:
    from encircle.driver.quantization_passes import SharedWeights

Settings = ParamSpec("Settings")


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph], None]


class Context(NamedTuple):
    """Holds what the stages know besides the graph."""

    options: Options
    target: Target
    nodes: Sequence[NodeProto] = ()
    """The source's nodes, which --keep-float names."""
    shared_weights: "SharedWeights | None" = None


Stage = Callable[[Graph, Context], Iterable[Pass]]


def changing_the_interface(graph: Graph, context: Context) -> Iterator[Pass]:
    options, target = context.options, context.target
    if options.normalization:
        yield _pass(
            model_io.take_pixels,
            options.image_input,
            *options.normalization,
            as_floats=options.input_type == "float32",
            bgr=options.image_bgr,
            letterbox=options.letterbox,
            crop=options.crop,
        )
    if options.channels_last:
        yield _pass(model_io.move_channels_last, None if options.channels_last is True else options.channels_last)
    if options.pad_outputs:
        from encircle.passes.padded_outputs.pad_graph import pad_outputs

        yield _pass(pad_outputs, options.max_length)
    yield _pass(decide_narrowing, is_allowed=options.int32)
    if options.int32:
        yield _pass(model_io.narrow_to_int32)
    elif target.tensors.half_precision:
        yield _pass(refuse_integer_products, target)
    if options.float32:
        limits = target.host.tensors
        inputs, outputs = {FLOAT64} - set(limits.inputs), {FLOAT64} - set(limits.outputs)
        yield _pass(model_io.floats_as_float32, inputs=inputs, outputs=outputs)
    if options.calibrates:  # Only float32 is quantized.
        inputs, outputs = (set() if kind == "float32" else {FLOAT16, FLOAT64} for kind in options.io_types)
        yield _pass(model_io.floats_as_float32, inputs=inputs, outputs=outputs)
    yield from _workarounds(schedule.INPUTS_AND_OUTPUTS, target)
    yield _pass(forget_halves, target, options.mode)


def optimizing(graph: Graph, context: Context) -> Iterator[Pass]:
    """The graph is right without any of these passes."""
    options, target = context.options, context.target
    yield _pass(prune_subgraphs)
    if options.is_direct and not target.preferred and any("fourier_result" in op.tags for op in graph.all_ops()):
        from encircle.passes.fast_fourier import use_fast_fourier_transforms

        yield _pass(use_fast_fourier_transforms, target.for_graph(graph).takes)
    # Spelled-out activations are recognized first, before weights take their constants.
    yield _sweep("recognize", simplify.rules, cheaper_operators.rules, activation_fusion.recognize)
    yield _pass(merge_duplicates)
    yield _sweep("attention", attention.guard_rules)
    if not options.calibrates:
        yield from _workarounds(schedule.MASKS, target)
    yield from _workarounds(schedule.BEFORE_FOLDING, target)
    if kinds := _fused_norms(options, target):
        yield _pass(fuse_norms, kinds)
    yield _sweep("repeated_heads", attention.head_rules, simplify.rules)
    yield _pass(choose_layouts)
    rounding = _rounding(options)
    after_layers, before_layers = weight_folding.after_layers(rounding), weight_folding.before_layers(rounding)
    yield _sweep("fold_after_layers", simplify.rules, reshape_sinking.rules, pad_folding.rules, after_layers)
    yield _sweep("fold_before_layers", simplify.rules, before_layers, activation_fusion.fuse)
    yield _pass(merge_duplicates)
    if options.calibration is not None and not target.conventions:  # With conventions, `fit` itself comes first.
        from encircle.targets.fit.early_check import refuse_before_calibration

        yield _pass(refuse_before_calibration, target, lambda copy: run_passes(copy, _fitting_operators(context)))


def _rounding(options: Options) -> Rounding:
    if options.calibrates:
        return Rounding.ALL_TENSORS
    return Rounding.WEIGHTS if options.rounds_weights else Rounding.NOTHING


def _fused_norms(options: Options, target: Target) -> list[str]:
    """Fused norms seldom have integer kernels, and TensorFlow lacks them. Tuning fuses a quantized RMS_NORM."""
    listed = [kind for kind in ("INSTANCE_NORM", "RMS_NORM") if kind in target.operators]
    if options.quantize:
        listed = [kind for kind in listed if kind == "INSTANCE_NORM" and target.operators[kind].quantized]
    if not options.is_direct:
        return []
    return [kind for kind in listed if kind in schema_of(target).members("BuiltinOperator")]


def quantizing(graph: Graph, context: Context) -> Iterator[Pass]:
    options, target, nodes = context.options, context.target, context.nodes
    if any(x.dtype in (INT8, UINT8) for x in graph.inputs):
        from encircle.quantization.kernels.pixel_input import read_pixels_as_quantized

        pixel_type = INT8 if options.input_type == "int8" else UINT8
        yield _pass(read_pixels_as_quantized, target, pixel_type, calibrates=options.calibrates)
    if options.calibrates:
        yield from _calibrating(graph, context)
        return
    if options.rounds_weights:
        from encircle.driver.quantization_passes import round_small_weights

        yield _pass(round_small_weights, options, nodes, finish_for_litert, context.shared_weights)
    has_integer_interface = bool(options.states) or options.io_types != ("float32", "float32")
    if has_integer_interface or any(op.kind in ("QUANTIZE", "DEQUANTIZE") for op in graph.all_ops()):
        from encircle.quantization.kernels.choose_kernels import use_integer_kernels

        yield _pass(
            use_integer_kernels,
            target,
            input_type=options.io_types[0],
            output_type=options.io_types[1],
            states=options.states,
            per_tensor=options.per_tensor,
        )


def _calibrating(graph: Graph, context: Context) -> Iterator[Pass]:
    """These passes share one `Calibration`. The graph is float until `insert_qdq`."""
    from encircle.driver.quantization_passes import start_calibration, use_kernels
    from encircle.quantization.calibration import (
        fake_quantization,
        joins,
        operator_selection,
        preparation,
        ranges,
        sqnr,
    )
    from encircle.quantization.tuning.acceptance import accept_or_refuse
    from encircle.quantization.tuning.mixed_precision import widen_activations
    from encircle.quantization.tuning.schedule import improve_accuracy

    options, target, nodes = context.options, context.target, context.nodes
    calib = start_calibration(graph, options, target, nodes, finish_for_litert)
    yield _pass(sqnr.read_meanings, calib)
    yield _pass(preparation.shrink_masks, calib)
    if target.conventions:  # No rewrite may add a float operator after calibration.
        yield from _fitting_operators(context)
        yield _pass(conventions.refuse_unpreferred, target, skips_quantized=True)
    yield _pass(preparation.decompose_for_integers, calib, unfold_batch_matmul=options.unfold_batch_matmul)
    yield _pass(ranges.observe, calib)
    yield _pass(joins.separate_uneven_channels, calib)
    yield _pass(ranges.choose_ranges, calib)
    yield _pass(joins.widen_uneven_outputs, calib)
    yield _pass(operator_selection.choose_operators, calib)
    yield _pass(sqnr.measure_sqnr, calib)
    yield _pass(improve_accuracy, calib, unfold_batch_matmul=options.unfold_batch_matmul)
    if calib.sqnr_target is not None:
        yield _pass(widen_activations, calib)
    yield _pass(accept_or_refuse, calib)
    yield _pass(joins.note_wide_joins, calib)
    yield _pass(fake_quantization.insert_qdq, calib)
    yield _pass(use_kernels, calib, states=options.states)


def fitting(graph: Graph, context: Context) -> Iterator[Pass]:
    options, target = context.options, context.target
    if graph.interface.detections:  # Only now, since nothing of the suppression is to be quantized.
        from encircle.passes.suppression import add_suppression

        exact_rank = target.tensors.rank + 1 if target.fallback and target.tensors.half_precision else 2
        yield _pass(add_suppression, graph.interface.detections, exact_rank=exact_rank)
    if not options.calibrates:
        yield from _workarounds(schedule.UNQUANTIZED, target)
    yield from _workarounds(schedule.BEFORE_SATURATION, target)
    yield _pass(restore_infinities, target, at_outputs=target.runtime in ("micro", "onert"))
    yield from _fitting_operators(context)
    if target.delegate:
        yield _pass(avoid_delegate_faults, target.as_delegated())
    if target.host.runtime == "micro":
        from encircle.targets.fit.faulty_kernels import avoid_faulty_kernels

        yield _pass(avoid_faulty_kernels, target, keeps_rows=options.max_arena is not None)
    yield _pass(keep_weights_small, target, asked=options.rounds_weights)


def _fitting_operators(context: Context) -> Iterator[Pass]:
    options, target = context.options, context.target
    yield from _workarounds(schedule.BEFORE_FIT, target)
    yield _pass(check_inputs_and_outputs, target)  # `check` tries its cures here, before a fit that they would change.
    fitter = fit_with_preferences if target.preferred else fit
    yield _pass(fitter, target, unfold_batch_matmul=options.unfold_batch_matmul)


def finishing(graph: Graph, context: Context) -> Iterator[Pass]:
    """These passes add what an optimizing pass would remove again, so none may follow them."""
    target = context.target
    yield from _workarounds(schedule.AFTER_FIT, target)
    yield _pass(model_io.separate_outputs)
    yield from _workarounds(schedule.BEFORE_SIZES, target)
    if target.delegate:  # What these add may have dynamic dimensions, so they come before sizes are computed.
        yield _pass(avoid_delegate_faults, target.as_delegated())
        yield from _workarounds(schedule.GPU_OPERANDS, target)
    yield _pass(choose_stored_sizes)
    yield from _workarounds(schedule.RULERS, target)
    yield _pass(compute_sizes)
    yield _pass(prune_subgraphs)
    yield _pass(make_zeros_at_run_time, target)
    if target.fallback:
        yield _pass(avoid_faults, target)
    yield from _workarounds(schedule.GPU_SCALARS, target)
    if not target.delegate:
        yield from _workarounds(schedule.GPU_OPERANDS, target)
    yield from _workarounds(schedule.COPIES, target)
    if target.is_lean:
        from encircle.targets.fit.arena import fit_arena, pad_in_patches, spare_padded_copies

        yield _pass(spare_padded_copies, target)
        limit = context.options.arena_limit
        yield _pass(pad_in_patches, target) if limit is None else _pass(fit_arena, target, limit)


def checking(graph: Graph, context: Context) -> Iterator[Pass]:
    """These passes change nothing."""
    yield from _workarounds(schedule.REFUSALS, context.target)
    yield _pass(check_graph, context.target)
    yield from _workarounds(schedule.NOTES, context.target)
    if context.target.conventions:
        yield _pass(conventions.refuse_floats, context.target, is_calibrated=context.options.calibrates)
        yield _pass(conventions.refuse_unpreferred, context.target)
    elif context.target.preferred and not context.options.calibrates:
        yield _pass(note_what_stops, context.target)


STAGES: dict[str, Stage] = {
    "lower": changing_the_interface,
    "optimize": optimizing,
    "quantize": quantizing,
    "fit": fitting,
    "finish": finishing,
    "check": checking,
}


def stages_for(graph: Graph, context: Context) -> Iterator[tuple[str, Iterable[Pass]]]:
    """Yield the name and the passes of each stage, for the target as it applies to this graph."""
    target = context.target
    if context.options.int32 and not (target.delegate and overflows_int32(graph)):
        target = target.without_int64()
    for name, stage in STAGES.items():
        if stage is fitting and target.delegate and has_data_dependent_sizes(graph):
            target = replace(target, delegate=None)
        yield name, stage(graph, context._replace(target=target))


def run_passes(graph: Graph, passes: Iterable[Pass]) -> None:
    for each in passes:
        run_pass(each, graph)


def run_pass(each: Pass, graph: Graph) -> None:
    """The tests wrap this function, to run the IR's checker after every pass."""
    each.run(graph)


def finish_for_litert(graph: Graph) -> None:
    """Make a copy of the graph ready to run. Calibration measures on LiteRT's CPU kernels, whatever the target."""
    context = Context(Options(), replace(load_target("litert"), delegate=None))
    for stage in (quantizing, fitting, finishing):
        run_passes(graph, stage(graph, context))


def _pass(
    function: Callable[Concatenate[Graph, Settings], None], *arguments: Settings.args, **keywords: Settings.kwargs
) -> Pass:
    return Pass(function.__name__, lambda graph: function(graph, *arguments, **keywords))


def _sweep(name: str, *rules: Rules) -> Pass:
    return _pass(rewrite, Rules(*rules))._replace(name=name)


def _workarounds(slot: schedule.Slot, target: Target) -> Iterator[Pass]:
    return (_pass(workaround.apply, consumer) for workaround, consumer in slot.listed_by(target))
