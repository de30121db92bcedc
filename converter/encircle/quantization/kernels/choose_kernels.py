"""The order of the steps, and the list of what stays in float."""

from collections.abc import Callable, Collection, Mapping

from encircle.analysis.cancellation import Rounding
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, INT8, INT16, UINT8, is_integer
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.passes import activation_fusion, weight_folding
from encircle.passes.common_subexpressions import merge_duplicates
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.quantization.kernels import float_rewrites, qdq_operators
from encircle.quantization.kernels.availability import Offer
from encircle.quantization.kernels.by_scale_rule import KERNELS, search
from encircle.quantization.kernels.float_notes import float_note
from encircle.quantization.kernels.float_rewrites import make_int16_symmetric
from encircle.quantization.kernels.integer_builder import Integers
from encircle.quantization.kernels.integer_io import Edges, note_unnamed_states, places_of_states
from encircle.quantization.kernels.qparams import destination, grid_of, reals
from encircle.quantization.kernels.weighted_layers import split_groups
from encircle.targets.spec.target import Target

_EDGES = ("QUANTIZE", "DEQUANTIZE")
_SEARCHES = ("ARG_MAX", "ARG_MIN")
_PRODUCTS = ("DIV", "NEG", "POW", "SQUARE")


def is_quantized(graph: Graph) -> bool:
    return any(op.kind in _EDGES for op in graph.all_ops())


def use_integer_kernels(
    graph: Graph,
    target: Target,
    *,
    input_type: str = "float32",
    output_type: str = "float32",
    states: Mapping[str, str] | None = None,
    per_tensor: bool = False,
    kept: Collection[Origin] | None = None,
) -> None:
    """Afterwards the integer side of every QUANTIZE and DEQUANTIZE is a quantized tensor that the target takes.

    If the whole graph is meant to be integer, `kept` are the nodes that the user wants in float.
    """
    is_calibrated, has_float_edges = kept is not None, input_type == output_type == "float32"
    if not (is_quantized(graph) or is_calibrated or states) and has_float_edges:
        return
    fed_back, edges = places_of_states(graph, states), Edges(graph, target, is_calibrated)
    if is_calibrated or not has_float_edges:
        note_unnamed_states(graph, fed_back)
    if target.host.takes_quantized("DEQUANTIZE", INT16):
        make_int16_symmetric(graph)
    edges.retype_inputs(input_type)
    model_inputs, offer = set(graph.inputs), Offer(target, INT8, UINT8, INT16)

    def sweep(step: Callable[[Integers, Op], Replacement], *kinds: str) -> None:
        def rule(b: Builder, op: Op) -> Replacement:
            chosen = op.kind in kinds and not any(value.quantization for value in (*op.inputs, *op.outputs))
            return step(Integers(b, target, per_tensor), op) if chosen else None

        rewrite(graph, rule)

    def choose(q: Integers, op: Op) -> Replacement:
        if op.kind == "DEQUANTIZE":
            if op.inputs[0] in model_inputs:
                qdq_operators.annotate_input(q, op)
            return qdq_operators.join(q, op)
        if op.kind in _SEARCHES:
            return search(q, op)
        if is_integer(op.output.dtype):
            return qdq_operators.move_before_rounding(q, op) if op.kind in qdq_operators.MOVES else None
        if op.output.dtype != FLOAT32:
            return None
        if op.kind not in KERNELS:
            return _as_product(q, op)
        if offer.takes(op):
            return KERNELS[op.kind](q, op)
        return split_groups(q, op) if op.kind == "CONV_2D" else None

    def settle_quantize(q: Integers, op: Op) -> Replacement:
        return qdq_operators.settle_quantize(q, op, is_output=list(op.output.users) == [graph.sink])

    rewrite(
        graph,
        Rules(float_rewrites.scaling_rules, weight_folding.after_layers(Rounding.NOTHING), activation_fusion.fuse),
    )
    sweep(choose, "DEQUANTIZE", *KERNELS, *_SEARCHES, *_PRODUCTS)
    edges.retype_outputs(output_type, fed_back)
    _note_floats(graph, kept)
    sweep(qdq_operators.settle_dequantize, "DEQUANTIZE")
    sweep(settle_quantize, "QUANTIZE")
    merge_duplicates(graph)


def _as_product(q: Integers, op: Op) -> Replacement:
    """Only between the source's roundings, and only if the product becomes a kernel at once."""
    product = float_rewrites.product_rules(q.b, op) if grid_of(op.inputs[0]) and destination(op) else None
    made = product.made_by("MUL") if isinstance(product, Value) else None
    return product if made and all(grid_of(x) or x.scalar for x in made.inputs) else None


def _note_floats(graph: Graph, kept: Collection[Origin] | None) -> None:
    """Lists the nodes that compute in float. Of a quantized source, only those that read what was dequantized."""
    dequantized: set[Value] = set()
    nodes: dict[Origin, None] = {}
    for op in graph.all_ops():
        is_float = bool(reals(op) and op.outputs) and op.kind != "SHAPE"
        if op.kind == "DEQUANTIZE" or not dequantized.isdisjoint(op.inputs) or (is_float and kept is not None):
            dequantized.update(result for result in op.outputs if result.dtype == FLOAT32)
            if op.kind not in (*_EDGES, "RESHAPE", "TRANSPOSE") and op.origin.op_type and is_float:
                nodes[op.origin] = None
    if listed := [(node.op_type, node.name or node.output) for node in nodes if node not in (kept or ())]:
        graph.notes[float_note(listed)] = None
    if kept is not None and any(op.graphs and reals(op) for op in graph.ops):
        graph.notes["loops and branches stay in float; --unroll removes the loops"] = None
