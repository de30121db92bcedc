"""Every pass of a conversion, by stage and in order. docs/architecture.md says what each stage is for."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from onnx import NodeProto

from encircle.analysis.cancellation import Rounding
from encircle.backends.flatbuffer.encode import schema_of
from encircle.frontend.onnx.model import Model
from encircle.frontend.onnx.walk import all_nodes
from encircle.ir.dtypes import BOOL, FLOAT16, FLOAT64, INT8, UINT8
from encircle.ir.graph import Graph
from encircle.options import Options
from encircle.passes import (
    activation_fusion,
    attention,
    cheaper_operators,
    pad_folding,
    reshape_sinking,
    simplify,
    weight_folding,
)
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.dynamic_dimensions import compute_sizes
from encircle.passes.layout.axis_orders import choose_layouts
from encircle.passes.model_io import floats_as_float32, move_channels_last, narrow_to_int32, separate_outputs
from encircle.passes.rewriting import Rules, rewrite
from encircle.passes.stored_sizes import choose_stored_sizes
from encircle.passes.subgraphs import prune_subgraphs
from encircle.quantization.weights.modes import forget_halves, keep_weights_small
from encircle.targets.fit.final_check import check_graph
from encircle.targets.fit.fit_graph import avoid_faults, fit, make_zeros_at_run_time
from encircle.targets.fit.narrowing import decide_narrowing, refuse_integer_products
from encircle.targets.fit.optional_delegate import avoid_delegate_faults
from encircle.targets.spec.target import Target, load_target
from encircle.targets.workarounds import workaround


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph], None]


def at_the_edge(options: Options, target: Target) -> Iterator[Pass]:
    if normalization := options.normalization:
        from encircle.passes.model_io import take_pixels

        mean, std = normalization
        switches = {
            "bgr": options.image_bgr,
            "letterbox": options.letterbox,
            "as_floats": options.input_type == "float32",
        }
        yield _pass(take_pixels, name=options.image_input, mean=mean, std=std, **switches)
    if options.channels_last:
        yield _pass(move_channels_last, names=None if options.channels_last is True else options.channels_last)
    if options.pad_outputs:
        from encircle.passes.padded_outputs.pad_graph import pad_outputs

        yield _pass(pad_outputs)
    yield _pass(decide_narrowing, is_allowed=options.int32)
    if options.int32:
        yield _pass(narrow_to_int32)
    elif target.tensors.half_precision:
        yield _pass(refuse_integer_products, target=target)
    if options.float32:
        limits = target.host.tensors
        inputs, outputs = ({FLOAT64} - set(taken) for taken in (limits.inputs, limits.outputs))
        yield _pass(floats_as_float32, inputs=inputs, outputs=outputs)
    if options.calibrates:  # Only float32 is quantized.
        inputs, outputs = (set() if kind == "float32" else {FLOAT16, FLOAT64} for kind in options.edge_types)
        yield _pass(floats_as_float32, inputs=inputs, outputs=outputs)
    yield from _listed(target, "int64_edges")
    yield _pass(forget_halves, target=target, mode=options.quantize)


def optimizing(options: Options, target: Target) -> Iterator[Pass]:
    """The graph is right without any of these."""
    yield _pass(prune_subgraphs)
    # Spelled-out activations are recognized first, before weights take their constants.
    yield _sweep("recognize", simplify.rules, cheaper_operators.rules, activation_fusion.recognize)
    yield _pass(merge_duplicates)
    yield _sweep("attention", attention.guard_rules)
    if not options.calibrates:
        yield from _listed(target, "huge_masks")
    yield from _listed(target.as_delegated(), "float16_variances", "float16_sums")
    if kinds := _fused_norms(options, target):
        from encircle.passes.norm_fusion import fuse_norms

        yield _pass(fuse_norms, kinds=kinds)
    yield _sweep("repeated_heads", attention.head_rules, simplify.rules)
    yield _pass(choose_layouts)
    rounding = _rounding(options)
    yield _sweep(
        "fold_after_layers",
        simplify.rules,
        reshape_sinking.rules,
        pad_folding.rules,
        weight_folding.after_layers(rounding),
    )
    yield _sweep("fold_before_layers", simplify.rules, weight_folding.before_layers(rounding), activation_fusion.fuse)
    yield _pass(merge_duplicates)


def _rounding(options: Options) -> Rounding:
    if options.calibrates:
        return Rounding.ALL_TENSORS
    return Rounding.WEIGHTS if options.rounds_weights else Rounding.NOTHING


def _fused_norms(options: Options, target: Target) -> list[str]:
    """They have no integer kernels, TensorFlow lacks them, and so may the schema that a target is written in."""
    listed = [kind for kind in ("INSTANCE_NORM", "RMS_NORM") if kind in target.operators]
    if options.quantize or options.calibrates or options.route != "direct":
        return []
    return [kind for kind in listed if kind in schema_of(target).members("BuiltinOperator")]


def quantizing(options: Options, target: Target, model: Model | None = None) -> Iterator[Pass]:
    """--keep-float names nodes of the `model`."""
    picture_type = INT8 if options.input_type == "int8" else UINT8
    yield _late(
        "quantization.kernels.pixel_input.read_pixels_as_steps",
        when=lambda graph: any(x.dtype in (INT8, UINT8) for x in graph.inputs),
        target=target,
        picture_type=picture_type,
        calibrates=options.calibrates,
    )
    nodes = all_nodes(model.proto.graph) if model and options.quantize else ()
    if options.rounds_weights:
        from encircle.driver.quantizing import round_small_weights

        yield _pass(round_small_weights, options=options, nodes=nodes, finish=_finish_for_litert)
    if options.calibrates:
        yield from _calibrating(options, target, nodes)
    else:
        input_type, output_type = options.edge_types
        is_asked = bool(options.states) or not input_type == output_type == "float32"
        yield _late(
            "quantization.kernels.choose_kernels.use_integer_kernels",
            when=lambda graph: is_asked or any(op.kind in ("QUANTIZE", "DEQUANTIZE") for op in graph.all_ops()),
            target=target,
            input_type=input_type,
            output_type=output_type,
            states=options.states,
            per_tensor=options.per_tensor,
        )


def _calibrating(options: Options, target: Target, nodes: Sequence[NodeProto]) -> Iterator[Pass]:
    """These share one job. The graph is float until `insert_pairs`, and a rewrite must keep the job in step."""
    from encircle.driver.quantizing import start_job, use_kernels
    from encircle.quantization.calibration import (
        fake_quantization,
        observations,
        operator_selection,
        plan_evaluation,
        preparation,
        ranges,
    )
    from encircle.quantization.tuning import mixed_precision, schedule

    job_for = cache(partial(start_job, options=options, target=target, nodes=nodes, finish=_finish_for_litert))

    def with_job(function: Callable[..., None], **settings: object) -> Pass:
        return Pass(function.__name__, lambda graph: function(graph, job_for(graph), **settings))

    yield with_job(preparation.shrink_masks)
    yield with_job(preparation.split_for_integers, unfold_batch_matmul=options.unfold_batch_matmul)
    yield with_job(observations.observe)
    yield with_job(ranges.choose_ranges)
    yield with_job(operator_selection.choose_operators)
    yield with_job(plan_evaluation.measure_noise)
    yield with_job(schedule.improve_accuracy, unfold_batch_matmul=options.unfold_batch_matmul)
    if options.quantize == "mixed":
        yield with_job(mixed_precision.widen_activations)
    yield with_job(plan_evaluation.warn_of_joins)
    yield with_job(plan_evaluation.note_noise)
    yield with_job(fake_quantization.insert_pairs)
    yield with_job(use_kernels, states=options.states)


def _finish_for_litert(graph: Graph) -> None:
    """Calibration runs on LiteRT, whatever the target."""
    litert = replace(load_target("litert", ".tflite"), delegate=None)
    for each in (each for stage in (quantizing, fitting, finishing) for each in stage(Options(), litert)):
        each.run(graph)


def fitting(options: Options, target: Target) -> Iterator[Pass]:
    """The workarounds here may use any operator, since `fit` comes after them."""
    if not options.calibrates:
        yield from _listed(target, "float_models")
    gpu = target.as_delegated()
    yield from _listed(gpu, "gpu_infinite_scores")
    always_saturates = target.runtime in ("micro", "onert")
    yield _late(
        "targets.saturation.restore_infinities",
        when=lambda graph: always_saturates or any(x.dtype == BOOL for op in graph.all_ops() for x in op.outputs),
        target=target,
        at_outputs=always_saturates,
    )
    yield from _listed(target, "xnnpack_masked_sigmoids", "xnnpack_empty_batches")
    yield from _listed(gpu, "float16_logarithms", "float16_factors", "float16_underflow")
    yield from _listed(gpu, "float16_squares", "float16_epsilons", "gpu_low_maxima", "gpu_strided_pointwise")
    yield from _listed(target, "constant_matrices", "slow_kernels", "xnnpack_strided_slices")
    yield _pass(fit, target=target, unfold_batch_matmul=options.unfold_batch_matmul)
    if target.preferred:
        from encircle.targets.fit.preferences import follow_preferences

        yield _pass(follow_preferences, target=target, unfold_batch_matmul=options.unfold_batch_matmul)
    if gpu.is_optional:
        yield _pass(avoid_delegate_faults, delegate=gpu)
    yield _pass(keep_weights_small, target=target, asked=options.rounds_weights)


def finishing(options: Options, target: Target) -> Iterator[Pass]:
    """These add what an optimizing pass would remove again, so none may follow them."""
    yield from _listed(target, "xnnpack_unchecked_transposes")
    yield _pass(separate_outputs)
    yield from _listed(target, "moved_loop_state", "empty_selections")
    gpu = target.as_delegated()
    operands = ("gpu_merged_operators", "gpu_constants", "gpu_same_operands", "gpu_spare_channels")
    if gpu.is_optional:  # What these add may have dynamic dimensions, and must suit the CPU's workarounds too.
        yield _pass(avoid_delegate_faults, delegate=gpu)
        yield from _listed(gpu, "gpu_channel_scales", *operands)
    yield _pass(choose_stored_sizes)
    yield _pass(compute_sizes)
    yield _pass(prune_subgraphs)
    yield _pass(make_zeros_at_run_time, target=target)
    if target.fallback:
        yield _pass(avoid_faults, target=target)
    if not gpu.is_optional:
        yield from _listed(gpu, "gpu_channel_scales", "gpu_scalars", *operands)
    else:
        yield from _listed(gpu, "gpu_scalars")
    yield from _listed(target, "early_preparation", "branches_without_inputs")
    yield from _listed(target, "xnnpack_stale_addresses", "xnnpack_shared_transposes", "xnnpack_products_of_zero")
    yield from _listed(target, "shared_memory", "empty_outputs", "reread_outputs", "scalar_reshapes")
    yield from _listed(gpu, "gpu_leaving_tensors")


def checking(options: Options, target: Target) -> Iterator[Pass]:
    """These change nothing."""
    yield from _listed(target, "empty_tensors", "computed_output_sizes")
    yield _pass(check_graph, target=target)
    if target.preferred:
        from encircle.targets.fit.preferences import note_what_stops

        yield _pass(note_what_stops, target=target)


STAGES: dict[str, Callable[[Options, Target], Iterator[Pass]]] = {
    "lower": at_the_edge,
    "optimize": optimizing,
    "quantize": quantizing,
    "fit": fitting,
    "finish": finishing,
    "check": checking,
}


def _pass(function: Callable[..., None], **settings: object) -> Pass:
    return Pass(function.__name__, partial(function, **settings))


def _late(path: str, *, when: Callable[[Graph], bool], **settings: object) -> Pass:
    """A pass that few graphs need. It is imported and run only `when` the graph is one of them."""
    module, _, name = path.rpartition(".")

    def run(graph: Graph) -> None:
        if when(graph):
            getattr(importlib.import_module(f"encircle.{module}"), name)(graph, **settings)

    return Pass(name, run)


def _sweep(name: str, *rules: Rules) -> Pass:
    return Pass(name, partial(rewrite, rule=Rules(*rules)))


def _listed(target: Target, *names: str) -> Iterator[Pass]:
    """Those of the workarounds that the target lists."""
    return (Pass(name, partial(workaround(name), target=target)) for name in names if name in target.workarounds)
