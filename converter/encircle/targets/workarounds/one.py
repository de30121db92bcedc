"""Avoids the faults of ONE's importer and quantizer, and of onert."""

from encircle.analysis.norms import match_norm
from encircle.analysis.patterns import is_weight
from encircle.analysis.reach import looking_through
from encircle.ir import BOOL, FLOAT32, INT32, INT64, Builder, Graph, Op, Origin, Value, control_flow, is_float
from encircle.ir.roles import is_quantized
from encircle.passes.masks.refill import make_masks_finite
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.decompositions.network import matmul_with_constant_second, unfold_matmul
from encircle.targets.spec.target import Target
from encircle.targets.workarounds.copies import copy_of, unfolded_copy


def branches_without_inputs(graph: Graph, target: Target) -> None:
    """Hand the condition to branches that take no input, since ONE does not import such an IF."""
    for op in graph.all_ops():
        if op.kind == "IF" and len(op.inputs) == 1:
            control_flow.add_input(op, op.inputs[0])


def constant_outputs(graph: Graph, target: Target) -> None:
    """Copy each constant output with an operator that O1 does not fold, since ONE's quantizer refuses a constant."""

    def computed(b: Builder, value: Value) -> Value:
        if not value.is_constant or value.quantization:
            return value
        dtype = FLOAT32 if is_float(value.dtype) else INT64 if value.dtype == INT64 else INT32
        stored = b.with_rank(b.cast(value, dtype), max(value.rank, 1))
        if stored.rank > target.rank_limit("CONCATENATION"):
            return value
        return b.cast(b.reshape(unfolded_copy(b, stored), value.shape), value.dtype)

    named = zip(graph.output_names, graph.outputs, strict=True)
    graph.sink.set_inputs([computed(Builder(graph, Origin("", "", name)), value) for name, value in named])


def huge_masks(graph: Graph, target: Target) -> None:
    """Take the huge numbers out of masks. ONE's quantizer refuses the lowest float, and -1e4 ruins its ranges."""
    make_masks_finite(graph)


def huge_clamps(graph: Graph, target: Target) -> None:
    """Keep a LogSumExp's shift finite without the largest float, which ONE's quantizer refuses.

    A shift whose half equals its quarter is infinite or all but zero, even on kernels that saturate. It becomes zero.
    """

    def rule(b: Builder, op: Op) -> Replacement:
        raised = op.inputs[0].made_by("MAXIMUM") if "finite_peak" in op.tags else None
        if raised is None:
            return None
        peak = raised.inputs[0]
        return b.select(b.equal(b.mul(peak, 0.5), b.mul(peak, 0.25)), 0, peak)

    rewrite(graph, rule)


def flat_rows(graph: Graph, target: Target) -> None:
    """Give a layer norm's rows of equal values the variance 1, where the model itself makes such rows.

    Their deviations are zero, so the result stays. Else the inverse root of epsilon sets the range of the RSQRT, and
    ONE's quantizer rounds that of every other row to zero.
    """
    rewrite(graph, _with_unit_variance)


def _with_unit_variance(b: Builder, op: Op) -> Replacement:
    norm = None if is_quantized(op) else match_norm(op)
    if not (norm and norm.epsilon > 0 and norm.uncentred and norm.x.is_static and _makes_flat_rows(norm.uncentred)):
        return None
    variance = norm.reduction.output
    return b.mul(norm.x, b.emit("RSQRT", b.add(b.select(b.equal(variance, 0), 1, variance), norm.epsilon)))


def _makes_flat_rows(x: Value) -> bool:
    """Return whether `x` is masked or padded, or takes rows from a constant of which one has equal values."""
    op = looking_through(x, "RESHAPE", "TRANSPOSE").producer
    if op and op.kind == "MUL":
        factors = [looking_through(factor, "RESHAPE") for factor in op.inputs if factor.size != op.output.size]
        return any(factor.made_by("CAST") or not (factor.producer or factor.constant) for factor in factors)
    if op and op.kind in ("CONCATENATION", "GATHER"):
        tables = [table.array for table in op.inputs if table.is_constant and table.dtype == FLOAT32]
        return any((table == table[..., :1]).all(-1).any() for table in tables)
    return bool(op and op.kind in ("PAD", "PADV2", "SELECT_V2"))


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


def copied_constants(graph: Graph, target: Target) -> None:
    """Copy each constant that is an output, or that a quantized CONCATENATION reads. ONE's quantizer stops at both."""

    def read_copies(reader: Op) -> None:
        b = Builder(graph, reader.origin)
        reader.set_inputs([_reshaped(b, x) if x.constant else x for x in reader.inputs])

    for op in reemitted(graph):
        if op.kind == "CONCATENATION" and op.output.quantization:
            read_copies(op)
    read_copies(graph.sink)


def _reshaped(b: Builder, constant: Value) -> Value:
    """Emit a RESHAPE that changes nothing, which the builder would fold."""
    op = Op("RESHAPE", [constant], {"shape": constant.shape}, b.origin)
    op.outputs = [Value(constant.dtype, constant.shape, b.graph, op)]
    op.output.quantization = constant.quantization
    b.graph.ops.append(op)
    return op.output


def scalar_gathers(graph: Graph, target: Target) -> None:
    """Turn a RESHAPE to a scalar into a GATHER, since onert crashes on the empty shape and O1 on a SQUEEZE."""
    for each in graph.walk():
        for op in reemitted(each):
            if op.kind == "RESHAPE" and op.output.rank == 0 and op.output.dtype in (FLOAT32, INT32, BOOL):
                b = Builder(each, op.origin)
                row = b.reshape(op.inputs[0], [1])
                if row.dtype == BOOL:  # ONE's interpreter gathers no truth values.
                    op.set_inputs([b.gather(b.cast(row, INT32), 0, 0)])
                    op.kind, op.attrs = "CAST", {"dtype": BOOL}
                else:
                    op.set_inputs([row, b.constant(0, INT32)])
                    op.kind, op.attrs = "GATHER", {"axis": 0}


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
