"""Avoids the faults of ONE's importer and quantizer, and of onert."""

from encircle.analysis.patterns import is_weight
from encircle.ir import FLOAT32, Builder, Graph, Op, Value, control_flow
from encircle.passes.masks.refill import make_masks_finite
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.decompositions.network import matmul_with_constant_second, unfold_matmul
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import copy_of


def branches_without_inputs(graph: Graph, target: Target) -> None:
    """Hand the condition to branches that take no input, since ONE does not import such an IF."""
    for op in graph.all_ops():
        if op.kind == "IF" and len(op.inputs) == 1:
            control_flow.add_input(op, op.inputs[0])


def huge_masks(graph: Graph, target: Target) -> None:
    """Take the huge numbers out of masks. ONE's quantizer refuses the lowest float, and -1e4 ruins its ranges."""
    make_masks_finite(graph)


def reread_outputs(graph: Graph, target: Target) -> None:
    """Copy each tensor that an output, an IF or a WHILE shares with another reader, since onert loses it."""
    for each in graph.walk():
        for op in reemitted(each):
            if op.graphs:
                _read_copies(each, op, target)
        _read_copies(each, each.sink, target)


def _read_copies(graph: Graph, reader: Op, target: Target) -> None:
    def own(value: Value) -> Value:
        if not value.producer or list(value.users) == [reader]:
            return value
        return copy_of(Builder(graph, value.producer.origin), value, target, ("RESHAPE", "CAST", "PAD", "TRANSPOSE"))

    reader.set_inputs([own(value) for value in reader.inputs])


def joined_constants(graph: Graph, target: Target) -> None:
    """Copy each quantized constant that a CONCATENATION reads, since ONE's quantizer would read it as floats."""
    for op in reemitted(graph):
        if op.kind == "CONCATENATION" and op.output.quantization:
            b = Builder(graph, op.origin)
            op.set_inputs([copy_of(b, x, target, ("RESHAPE",)) if x.constant else x for x in op.inputs])


def scalar_reshapes(graph: Graph, target: Target) -> None:
    """Turn a RESHAPE to a scalar into a SQUEEZE, since onert crashes on the empty shape."""
    for op in graph.all_ops():
        if op.kind == "RESHAPE" and op.output.rank == 0:
            op.kind, op.attrs = "SQUEEZE", {}


def constant_matrices(graph: Graph, target: Target) -> None:
    """Turn a product with a stack of constant matrices into one FULLY_CONNECTED each, as NPU back ends expect."""
    rewrite(graph, _unfolded)


def _unfolded(b: Builder, op: Op) -> Replacement:
    if op.kind != "BATCH_MATMUL" or op.output.dtype != FLOAT32:
        return None
    rewritten = unfold_matmul if is_weight(op.inputs[1]) else matmul_with_constant_second
    return rewritten(b, *op.inputs, **op.attrs)
