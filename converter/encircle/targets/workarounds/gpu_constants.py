"""Avoids the operands in which the GPU delegates misread a constant."""

from collections.abc import Callable

import numpy as np

from encircle.analysis.intervals import interval_of
from encircle.ir import FLOAT16, FLOAT32, INT32, Array, Builder, Constant, Graph, Op, Shape, Value
from encircle.ir.operators import ELEMENTWISE, LAYERS
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.spec.gpu_forms import is_stored
from encircle.targets.spec.target import Target

_LARGE_TABLE = 4096
"""A table with more elements is not copied in each run."""
_COMMUTATIVE = ("ADD", "EQUAL", "LOGICAL_AND", "LOGICAL_OR", "MAXIMUM", "MINIMUM", "MUL", "NOT_EQUAL")


def gpu_constants(graph: Graph, target: Target) -> None:
    """Turn each constant that a GPU delegate would misread, or fail on, into a computed tensor.

    Both delegates take constants in a CONCATENATION, so the two halves are joined. That copies the constant in each
    run, so a large table is read in another way.
    """
    if not target.is_optional:
        rewrite(graph, lambda b, op: _in_another_form(b, op, target))
    _compute_constants(graph, target, _is_misread_by_accelerator if target.is_optional else _is_misread)


def gpu_shared_constants(graph: Graph, target: Target) -> None:
    """Turn each constant that LiteRT-LM's GPU backend would misread into a computed tensor.

    That backend is the accelerator alone, so a table stays with its GATHER. It has DEQUANTIZE only for float16
    constants, so the rows of such a table get a CAST.
    """
    rewrite(graph, _widened_by_cast)
    _compute_constants(graph, target, _is_misread_by_accelerator)


def web_constant_indices(graph: Graph, target: Target) -> None:
    """Compute the constant indices of each GATHER, with which LiteRT.js fails to load a file on WebGPU."""
    _compute_constants(graph, target, lambda op, position: op.kind == "GATHER" and position == 1)


def _widened_by_cast(b: Builder, op: Op) -> Replacement:
    if op.kind == "DEQUANTIZE" and op.inputs[0].dtype == FLOAT16 and not op.inputs[0].is_constant:
        return b.emit("CAST", op.inputs[0], dtype=FLOAT32)
    return None


def _compute_constants(graph: Graph, target: Target, is_misread: Callable[[Op, int], bool]) -> None:
    for each in graph.walk():
        computed: dict[Value, Value] = {}
        for op in reemitted(each):
            misread = [x for position, x in enumerate(op.inputs) if is_stored(x) and is_misread(op, position)]
            if not (misread and target.takes(op)):
                continue
            for x in misread:
                b = Builder(each, op.origin)
                computed[x] = computed.get(x) or _computed(b, x)
                op.replace_input(x, b.reshape(computed[x], _shape_for(op, x)))
        each.prune()


def _in_another_form(b: Builder, op: Op, target: Target) -> Replacement:
    if op.kind not in ("DEQUANTIZE", "GATHER") or not target.takes(op):
        return None
    x = op.inputs[0]
    if op.kind == "DEQUANTIZE" and x.constant and x.quantization and x.rank < 4:
        [real] = b.redo(op, _like(x, x.array.reshape((1,) * (4 - x.rank) + x.constant.shape)))
        return b.reshape(real, x.shape)
    if op.kind == "GATHER" and is_stored(x) and _is_real(x) and isinstance(x.size, int) and x.size > _LARGE_TABLE:
        return _looked_up(b, op, target)
    return None


def _is_real(x: Value) -> bool:
    """Return whether `x` is float or quantized. The older delegate declines operators on plain integers."""
    return x.dtype == FLOAT32 or x.quantization is not None


def _looked_up(b: Builder, op: Op, target: Target) -> Replacement:
    """Emit a GATHER from a large table as EMBEDDING_LOOKUP, or else with indices of two axes, which both decline."""
    table, indices = op.inputs
    has_plain_rows = table.constant and table.dtype == FLOAT32 and table.rank == 2 and op.attrs["axis"] == 0
    if has_plain_rows and "EMBEDDING_LOOKUP" in target.operators:
        return b.emit("EMBEDDING_LOOKUP", indices, table)
    if (table.constant and table.dtype == FLOAT32) or indices.rank != 1:
        return None
    [rows] = b.redo(op, table, b.with_rank(indices, 2))
    return b.reshape(rows, op.output.shape)


def _is_misread(op: Op, position: int) -> bool:
    """Return whether either delegate misreads a constant as this operand of `op`."""
    x = op.inputs[position]
    if not op.outputs or op.kind in ("CONCATENATION", "DEQUANTIZE"):
        return False
    if op.kind == "GATHER" and not _is_real(x):
        return position == 0 and is_stored(op.inputs[1])
    if op.kind not in ELEMENTWISE:
        return position == 0 or op.kind == "BATCH_MATMUL"
    if op.kind == "SELECT_V2" or all(map(is_stored, op.inputs)):
        return position == 0
    if _is_real(x):
        widens = op.inputs[1 - position].shape[-1:] != op.output.shape[-1:]  # It would be merged into a narrower layer.
        return x.size != 1 and (widens or (x.rank == 4 and x.shape[0] != 1))
    if x.size == 1:  # It would pass through float32.
        return x.dtype != INT32 or not interval_of(x).fits(FLOAT32)
    return position == 0  # The operands would be swapped.


def _is_misread_by_accelerator(op: Op, position: int) -> bool:
    """Return whether the accelerator misreads a constant as this operand of `op`.

    It reads tables, matrices and conditions rightly, and floats unless they widen the other operand.
    """
    if op.kind in ("BATCH_MATMUL", "SELECT_V2") or (op.kind == "GATHER" and not is_stored(op.inputs[1])):
        return False
    x = op.inputs[position]
    if not _is_misread(op, position) or (op.kind in _COMMUTATIVE and x.size != 1 and _is_only_swapped(op, x)):
        return False
    if op.kind not in ELEMENTWISE or not _is_real(x) or all(map(is_stored, op.inputs)):
        return True
    other = op.inputs[1 - position]
    widens_batch = x.rank == 4 and x.shape[0] != 1 and (other.rank < 4 or other.shape[0] != x.shape[0])
    return widens_batch or (other.shape[-1:] != op.output.shape[-1:] and _follows_layer(other))


def _is_only_swapped(op: Op, x: Value) -> bool:
    """Return whether the accelerator merely reads the integers or booleans `x` as the second operand."""
    return not _is_real(x) and not all(map(is_stored, op.inputs))


def _follows_layer(x: Value) -> bool:
    while step := x.made_by("ADD", "DIV", "MUL", "RESHAPE", "SUB"):
        x = next((operand for operand in step.inputs if not is_stored(operand)), step.inputs[0])
    return x.made_by(*LAYERS) is not None


def _computed(b: Builder, x: Value) -> Value:
    widening = x.made_by("DEQUANTIZE")
    array = widening.inputs[0].array.astype(FLOAT32) if widening else x.array
    if array.size == 1:
        pair = _computed(b, _like(x, array.reshape(1, 1, 1, 1).repeat(2, 3)))
        first = b.emit("SLICE", pair, begin=(0, 0, 0, 0), size=(1, 1, 1, 1))
        first.quantization = x.quantization
        return first
    axis = next(axis for axis, size in enumerate(array.shape) if size > 1)
    halves = [_like(x, half) for half in np.array_split(array, 2, axis)]
    # The builder would fold it, so the operator gets its constants only once it stands.
    joined = b.emit("CONCATENATION", *(Value(half.dtype, half.shape) for half in halves), axis=axis)
    b.graph.ops[-1].set_inputs(halves)
    joined.quantization = x.quantization
    return joined


def _shape_for(op: Op, x: Value) -> Shape:
    """Return the shape that `x` needs as a computed operand, which must have as many axes as the others."""
    missing = op.output.rank - x.rank if op.kind in ELEMENTWISE else 0
    return (1,) * missing + x.shape


def _like(x: Value, array: Array) -> Value:
    value = Value.holding(Constant.of(array))
    value.quantization = x.quantization
    return value
