"""Rewrites QUANTIZE and DEQUANTIZE themselves: brings them together, and at the end lowers those that are left.

Until then their integer side is a plain tensor, which any integer operator may read. Only integer kernels read a
quantized tensor.
"""

from encircle.ir import Op
from encircle.ir.quantize_in_float import limits, to_quantized
from encircle.passes.rewriting import Replacement
from encircle.quantization.kernels.integer_builder import IntegerBuilder, dequantize_in_float, quantized_source
from encircle.quantization.qparams import SELECTIONS, QParams, quantized_constant

MOVES = SELECTIONS - {"GATHER", "PAD", "SELECT_V2"}
"""These selections read only data, and mean the same on plain integers as on the real numbers that those stand for."""


def hoist_dequantize(q: IntegerBuilder, op: Op) -> Replacement:
    """Merge a DEQUANTIZE with the QUANTIZE of a kernel's result, or move it toward that QUANTIZE."""
    integers, qparams = op.inputs[0], QParams.of(op)
    if qparams is None:
        return None
    quantize = integers.made_by("QUANTIZE")
    if quantize and QParams.of(quantize) == qparams and (source := quantized_source(quantize.inputs[0])):
        dtype = source.dtype if source.dtype.itemsize == qparams.dtype.itemsize else qparams.dtype
        dtype = q.target.stored_type(dtype)
        if not q.has_kernel("QUANTIZE", dtype, qparams):
            return None
        result = q.quantize(quantize.inputs[0], qparams, dtype)
        if result.name is None:
            result.name, result.order = op.output.name, op.output.order
        return q.dequantize(result, qparams)
    if (move := integers.made_only_by(*MOVES)) and len(move.outputs) == 1:
        q.b.origin = move.origin
        return q.b.redo(move, *(q.b.redo(op, x)[0] for x in move.inputs))
    return None


def sink_quantize(q: IntegerBuilder, op: Op) -> Replacement:
    """Swap a move of plain integers with the QUANTIZE of a kernel's result, so that the move becomes a kernel too."""
    producers = [x.made_by("QUANTIZE") for x in op.inputs if not x.is_constant]
    first = producers[0] if producers else None
    if not first or not quantized_source(first.inputs[0]):
        return None
    if not all(producer and producer.attrs == first.attrs for producer in producers):
        return None
    inputs = [q.b.emit("DEQUANTIZE", x, quantization=first.attrs["quantization"]) for x in op.inputs]
    return [q.b.redo(first, result)[0] for result in q.b.redo(op, *inputs)]


def annotate_input(q: IntegerBuilder, op: Op) -> None:
    """Make the model input that `op` dequantizes a quantized tensor, if all its readers dequantize it alike."""
    x, qparams = op.inputs[0], QParams.of(op)
    is_read_alike = all(user.kind == op.kind and user.attrs == op.attrs for user in x.users)
    if qparams and is_read_alike and q.has_kernel(op.kind, x.dtype, qparams):
        x.quantization = op.attrs["quantization"]


def lower_dequantize(q: IntegerBuilder, op: Op) -> Replacement:
    """Turn a DEQUANTIZE that no kernel has absorbed into float arithmetic. One of weights stays, to keep them small."""
    b, integers, qparams = q.b, op.inputs[0], QParams.of(op)
    quantize = integers.made_by("QUANTIZE")
    if quantize and qparams and QParams.of(quantize) == qparams:
        if q.target.conventions:  # It has no float arithmetic, so the two stay operators.
            return q.dequantize(q.quantize(quantize.inputs[0], qparams, qparams.dtype), qparams)
        low, high = (limit - qparams.zero_point for limit in limits(qparams.dtype))
        return b.mul(b.clip(b.emit("ROUND", b.div(quantize.inputs[0], qparams.scale)), low, high), qparams.scale)
    is_weights = integers.is_constant and integers.rank > 1 and integers.dtype.itemsize == 1
    has_kernel = is_weights and q.target.takes_quantized(op.kind, integers.dtype)
    if has_kernel and (qparams or "per_axis" not in q.target.operators[op.kind].without):
        return b.redo(op, quantized_constant(integers.constant, op.attrs["quantization"]))
    return dequantize_in_float(b, op)


def lower_quantize(q: IntegerBuilder, op: Op, *, is_output: bool) -> Replacement:
    """Turn a QUANTIZE into float arithmetic, since the kernel rounds halves away from zero and ONNX to even.

    An output of the model that an integer kernel computes stays quantized instead.
    """
    x, dtype, qparams = op.inputs[0], op.attrs["dtype"], QParams.of(op)
    assert qparams
    source = quantized_source(x) if is_output else None
    has_kernel = source and q.has_kernel(op.kind, source.dtype, qparams)
    if source and has_kernel and (dtype == source.dtype or q.target.takes_quantized(op.kind, dtype)):
        return q.quantize(x, qparams, dtype)
    return q.b.cast(to_quantized(q.b, x, qparams.scale, qparams.stored_as(dtype).zero_points[0], dtype), dtype)
