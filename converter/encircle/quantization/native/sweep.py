"""The order of the steps, and the list of what stays in float."""

from collections.abc import Callable

from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, is_integer
from encircle.ir.graph import Graph, Op, Origin, Value
from encircle.passes import activations, weights
from encircle.passes.duplicates import merge_duplicates
from encircle.passes.rewriting import Replacement, Rules, rewrite
from encircle.quantization.native import boundaries, scaling
from encircle.quantization.native.integers import Integers
from encircle.quantization.native.kernels import KERNELS
from encircle.quantization.notes import float_note
from encircle.targets.target import Target

_EDGES = ("QUANTIZE", "DEQUANTIZE")


def is_quantized(graph: Graph) -> bool:
    return any(op.kind in _EDGES for op in graph.all_ops())


def use_integer_kernels(graph: Graph, target: Target) -> None:
    """Afterwards the integer side of every QUANTIZE and DEQUANTIZE is a quantized tensor that the target takes."""
    if not is_quantized(graph):
        return
    model_inputs = set(graph.inputs)

    def sweep(step: Callable[[Integers, Op], Replacement], *kinds: str) -> None:
        def rule(b: Builder, op: Op) -> Replacement:
            chosen = op.kind in kinds and not any(value.quantization for value in (*op.inputs, *op.outputs))
            return step(Integers(b, target), op) if chosen else None

        rewrite(graph, rule)

    def choose(q: Integers, op: Op) -> Replacement:
        if op.kind == "DEQUANTIZE":
            if op.inputs[0] in model_inputs:
                boundaries.annotate_input(q, op)
            return boundaries.join(q, op)
        if is_integer(op.output.dtype):
            return boundaries.move_before_rounding(q, op) if op.kind in boundaries.MOVES else None
        # What the target takes only in pieces stays float, except that a convolution is split into its groups here.
        has_form = target.takes(op) or op.kind == "CONV_2D"
        return KERNELS[op.kind](q, op) if op.output.dtype == FLOAT32 and has_form else None

    def settle_quantize(q: Integers, op: Op) -> Replacement:
        return boundaries.settle_quantize(q, op, is_output=list(op.output.users) == [graph.sink])

    rewrite(graph, Rules(scaling.rules, weights.after, activations.fuse))
    sweep(choose, "DEQUANTIZE", *KERNELS)
    _note_floats(graph)
    sweep(boundaries.settle_dequantize, "DEQUANTIZE")
    sweep(settle_quantize, "QUANTIZE")
    merge_duplicates(graph)


def _note_floats(graph: Graph) -> None:
    """Lists the nodes that compute on what was dequantized."""
    dequantized: set[Value] = set()
    nodes: dict[Origin, None] = {}
    for op in graph.all_ops():
        if op.kind == "DEQUANTIZE" or not dequantized.isdisjoint(op.inputs):
            dequantized.update(result for result in op.outputs if result.dtype == FLOAT32)
            if op.kind not in (*_EDGES, "RESHAPE", "TRANSPOSE") and op.origin.op_type and op.outputs:
                nodes[op.origin] = None
    if nodes:
        graph.notes[float_note([(node.op_type, node.name or node.output) for node in nodes])] = None
