"""Runs the sweeps that turn a QDQ graph into integer kernels, and lists the nodes that stay in float."""

from collections.abc import Callable, Collection, Mapping

from encircle.analysis.cancellation import Rounding
from encircle.analysis.reach import downstream
from encircle.errors import Caution
from encircle.ir import FLOAT32, INT8, INT16, UINT8, Builder, Graph, Op, Origin, Value, is_integer
from encircle.ir.operators import OPERATORS
from encircle.passes import activation_fusion, weight_folding
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.quantization.kernels import float_rewrites, qdq_operators
from encircle.quantization.kernels.availability import IntegerSupport
from encircle.quantization.kernels.by_scale_rule import KERNELS, integer_arg_search
from encircle.quantization.kernels.every_operator import quantized_operator
from encircle.quantization.kernels.integer_builder import IntegerBuilder
from encircle.quantization.kernels.integer_io import IntegerInterface, note_unnamed_states, state_indices
from encircle.quantization.kernels.weighted_layers import split_groups
from encircle.quantization.qparams import (
    REARRANGEMENTS,
    QParams,
    downstream_qparams,
    float_inputs,
    meets_floats,
    upstream_qparams,
)
from encircle.targets.fit.search import Search
from encircle.targets.spec.forms import is_grouped
from encircle.targets.spec.target import Lack, Target

_QDQ = ("QUANTIZE", "DEQUANTIZE")
_ARG_SEARCHES = ("ARG_MAX", "ARG_MIN")
_PRODUCTS = ("DIV", "NEG", "POW", "SQUARE")


def use_integer_kernels(
    graph: Graph,
    target: Target,
    *,
    input_type: str = "float32",
    output_type: str = "float32",
    int16_outputs: Collection[int] = (),
    states: Mapping[str, str] | None = None,
    per_tensor: bool = False,
    keep_float: Collection[Origin] | None = None,
) -> None:
    """Fuse QDQ patterns into integer kernels, and leave only the QUANTIZE and DEQUANTIZE that the target takes.

    `keep_float` is None for a quantized source. After calibration it holds the nodes that the user wants in float.
    """
    is_calibrated, has_float_interface = keep_float is not None, input_type == output_type == "float32"
    if has_float_interface and not (is_calibrated or states or any(op.kind in _QDQ for op in graph.all_ops())):
        return
    fed_back, interface = state_indices(graph, states), IntegerInterface(graph, target, is_calibrated)
    if is_calibrated or not has_float_interface:
        note_unnamed_states(graph, fed_back)
    if target.host.takes_quantized("DEQUANTIZE", INT16):
        float_rewrites.make_int16_symmetric(graph)
    interface.retype_inputs(input_type)
    model_inputs, support = set(graph.inputs), IntegerSupport(target, INT8, UINT8, INT16)

    def sweep(replace: Callable[[IntegerBuilder, Op], Replacement], *kinds: str) -> None:
        def rule(b: Builder, op: Op) -> Replacement:
            if op.kind not in kinds or any(value.quantization for value in (*op.inputs, *op.outputs)):
                return None
            return replace(IntegerBuilder(b, target, per_tensor), op)

        rewrite(graph, rule)

    def choose(q: IntegerBuilder, op: Op) -> Replacement:
        if op.kind == "DEQUANTIZE":
            if op.inputs[0] in model_inputs:
                qdq_operators.annotate_input(q, op)
            return qdq_operators.hoist_dequantize(q, op)
        if target.conventions and meets_floats(op):
            if support.takes(op) and (results := quantized_operator(q, op)):
                return results
            return split_groups(q, op) if op.kind == "CONV_2D" and is_grouped(op) else None
        if op.kind in _ARG_SEARCHES:
            return integer_arg_search(q, op)
        if is_integer(op.output.dtype):
            return qdq_operators.sink_quantize(q, op) if op.kind in qdq_operators.MOVES else None
        if op.output.dtype != FLOAT32 or "widened" in op.tags:
            return None
        if op.kind not in KERNELS:
            return _as_product(q, op)
        if support.takes(op):
            return KERNELS[op.kind](q, op)
        return split_groups(q, op) if op.kind == "CONV_2D" else _at_another_rank(q, op, support)

    def lower_quantize(q: IntegerBuilder, op: Op) -> Replacement:
        return qdq_operators.lower_quantize(q, op, is_output=list(op.output.users) == [graph.sink])

    folding = weight_folding.after_layers(Rounding.NOTHING)
    rewrite(graph, Rules(float_rewrites.scaling_rules, folding, activation_fusion.fuse))
    kinds = OPERATORS.keys() - _QDQ if target.conventions else (*KERNELS, *_ARG_SEARCHES, *_PRODUCTS)
    sweep(choose, "DEQUANTIZE", *kinds)
    interface.retype_outputs(output_type, fed_back, int16_outputs)
    _note_float_nodes(graph, keep_float)
    sweep(qdq_operators.lower_dequantize, "DEQUANTIZE")
    sweep(lower_quantize, "QUANTIZE")
    merge_duplicates(graph)


def keep_fake_quantization(graph: Graph) -> None:
    """Mark a QDQ graph so that it gets no integer kernels, and LiteRT only rounds its tensors."""
    for op in graph.ops:
        op.add_tags("widened")
        if op.kind == "DEQUANTIZE" and _is_only_rounded(op):
            op.inputs[0].quantization = op.attrs["quantization"]


def _is_only_rounded(dequantize: Op) -> bool:
    """Return whether this operator alone reads a QUANTIZE, with parameters that LiteRT's kernels take."""
    qparams = QParams.of(dequantize)
    if not qparams or qparams != QParams.of(dequantize.inputs[0].made_only_by("QUANTIZE")):
        return False
    return dequantize.inputs[0].dtype == qparams.dtype and (qparams.dtype == INT8 or not qparams.zero_point)


def _as_product(q: IntegerBuilder, op: Op) -> Replacement:
    """Rewrite an operator between quantized tensors as a MUL, if that can become an integer kernel."""
    if not upstream_qparams(op.inputs[0]) or not downstream_qparams(op.outputs):
        return None
    product = float_rewrites.product_rules(q.b, op)
    multiply = product.made_by("MUL") if isinstance(product, Value) else None
    return product if multiply and all(upstream_qparams(x) or x.scalar for x in multiply.inputs) else None


def _at_another_rank(q: IntegerBuilder, op: Op, support: IntegerSupport) -> Replacement:
    """Reshape an operator between quantized tensors, if its integer kernel lacks only its number of axes."""
    if not upstream_qparams(op.inputs[0]) or not downstream_qparams(op.outputs) or not op.output.is_static:
        return None
    for view in support.views:
        objection = view.objection(op)
        if objection and objection.lack is Lack.RANK:
            return Search(q.b, view, exact=True).solve(op, objection)
    return None


def _note_float_nodes(graph: Graph, keep_float: Collection[Origin] | None) -> None:
    """List the nodes that compute in float. For a quantized source, list only those that read dequantized data."""
    ops = [op for op in graph.all_ops() if float_inputs(op) and op.outputs and op.origin.op_type]
    if keep_float is None:
        seeds = [op.output for op in graph.all_ops() if op.kind == "DEQUANTIZE"]
        dequantized = downstream(seeds, only=lambda x: x.dtype == FLOAT32, subgraphs=False)
        ops = [op for op in ops if not dequantized.isdisjoint(op.inputs)]
    names: dict[str, list[str]] = {}
    for node in dict.fromkeys(op.origin for op in ops if op.kind not in (*_QDQ, *REARRANGEMENTS, "SHAPE")):
        if node not in (keep_float or ()):
            names.setdefault(node.op_type, []).append(node.name or node.output)
    if names:
        listed = "; ".join(_counted(op_type, found) for op_type, found in names.items())
        graph.note(Caution(f"computed in float, for want of an integer kernel or of scales: {listed}", "fallback"))
    if keep_float is not None and any(op.graphs and float_inputs(op) for op in graph.ops):
        graph.note(Caution("loops and branches stay in float; --unroll removes the loops", "fallback"))


def _counted(op_type: str, names: list[str]) -> str:
    return f"{op_type} '{names[0]}'" if len(names) == 1 else f"{op_type} x{len(names)} (such as '{names[0]}')"
