"""QUANTIZE and DEQUANTIZE themselves: first brought next to each other, and in the end made what the target has.

Until then their integer side is a plain tensor, which any integer operator may read. A quantized tensor is read only
by integer kernels.
"""

from encircle.ir.graph import Op
from encircle.ir.quantize_in_float import limits, to_steps
from encircle.passes.rewriting import Replacement
from encircle.quantization.kernels.integer_builder import (
    Integers,
    annotated,
    dequantized_by_arithmetic,
    quantized_source,
)
from encircle.quantization.kernels.qparams import SELECTIONS, Grid
from encircle.targets.spec.target import Target

MOVES = SELECTIONS - {"GATHER", "PAD", "SELECT_V2"}
"""Selections that read nothing but data, and mean the same on plain integers as on what those stand for."""


def join(q: Integers, op: Op) -> Replacement:
    """Brings a DEQUANTIZE to where its integers come from."""
    stored, grid = op.inputs[0], Grid.of(op)
    if grid is None:
        return None
    rounding = stored.made_by("QUANTIZE")
    if rounding and Grid.of(rounding) == grid and (source := quantized_source(rounding.inputs[0])):
        dtype = source.dtype if source.dtype.itemsize == grid.dtype.itemsize else grid.dtype
        if not q.has("QUANTIZE", dtype, grid):
            return None
        result = q.stored(rounding.inputs[0], grid, dtype)
        if result.name is None:
            result.name, result.order = op.output.name, op.output.order
        return q.real(result, grid)
    if (move := stored.made_only_by(*MOVES)) and len(move.outputs) == 1:
        q.b.origin = move.origin
        return q.b.redo(move, *(q.b.redo(op, x)[0] for x in move.inputs))
    return None


def move_before_rounding(q: Integers, op: Op) -> Replacement:
    """A move of plain integers that a kernel has made becomes a move of what they stand for, and so a kernel too."""
    first, *others = [x.made_by("QUANTIZE") for x in op.inputs if not x.is_constant] or [None]
    if not first or not quantized_source(first.inputs[0]):
        return None
    if not all(other and other.attrs == first.attrs for other in others):
        return None
    inputs = [q.b.emit("DEQUANTIZE", x, quantization=first.attrs["quantization"]) for x in op.inputs]
    return [q.b.redo(first, result)[0] for result in q.b.redo(op, *inputs)]


def annotate_input(q: Integers, op: Op) -> None:
    """An input of the model that is only ever dequantized, and in one way, is a quantized tensor."""
    stored, grid = op.inputs[0], Grid.of(op)
    alike = all(user.kind == op.kind and user.attrs == op.attrs for user in stored.users)
    if grid and alike and q.has(op.kind, stored.dtype, grid):
        stored.quantization = op.attrs["quantization"]


def settle_dequantize(q: Integers, op: Op) -> Replacement:
    """Weights stay small, behind the target's kernel. All else that no integer kernel needs is arithmetic."""
    b, stored, grid = q.b, op.inputs[0], Grid.of(op)
    rounding = stored.made_by("QUANTIZE")
    if rounding and grid and Grid.of(rounding) == grid:
        low, high = (limit - grid.zero_point for limit in limits(grid.dtype))
        return b.mul(b.clip(b.emit("ROUND", b.div(rounding.inputs[0], grid.scale)), low, high), grid.scale)
    is_weights = stored.is_constant and stored.rank > 1 and stored.dtype.itemsize == 1
    if is_weights and q.target.takes_quantized(op.kind, stored.dtype) and (grid or _takes_channels(q.target)):
        return b.redo(op, annotated(stored, op.attrs["quantization"]))
    return dequantized_by_arithmetic(b, op)


def _takes_channels(target: Target) -> bool:
    return "per_axis" not in target.operators["DEQUANTIZE"].without


def settle_quantize(q: Integers, op: Op, *, is_output: bool) -> Replacement:
    """A kernel's result leaves the model as it is. Others are computed, as QUANTIZE rounds halves away from zero."""
    x, dtype, grid = op.inputs[0], op.attrs["dtype"], Grid.of(op)
    assert grid
    source = quantized_source(x)
    has_kernel = (
        source
        and q.has(op.kind, source.dtype, grid)
        and (dtype == source.dtype or q.target.takes_quantized(op.kind, dtype))
    )
    if is_output and has_kernel:
        return q.stored(x, grid, dtype)
    return q.b.cast(to_steps(q.b, x, grid.scale, grid.stored_as(dtype).zero_points[0], dtype), dtype)
