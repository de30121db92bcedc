"""Avoids the places in which the GPU delegates misread a constant."""

import numpy as np

from encircle.analysis.intervals import interval_of
from encircle.ir.builder import Builder
from encircle.ir.constants import Constant
from encircle.ir.dims import Shape
from encircle.ir.dtypes import FLOAT32, INT32, Array
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS, Axes, Scales, kinds_with
from encircle.passes.rewriting import Replacement, reemitted, rewrite
from encircle.targets.spec.gpu_forms import is_stored
from encircle.targets.spec.target import Target

_LARGE_TABLE = 4096
"""Elements."""
_COMMUTATIVE = ("ADD", "EQUAL", "LOGICAL_AND", "LOGICAL_OR", "MAXIMUM", "MINIMUM", "MUL", "NOT_EQUAL")


def gpu_constants(graph: Graph, target: Target) -> None:
    """GPU delegates take a constant only in some places. Elsewhere they misread it, or give up the whole model.

    Both take one in a CONCATENATION, so joining its two halves makes it a computed tensor. That copies it in each run,
    which a large table is spared.
    """
    if not target.is_optional:
        rewrite(graph, lambda b, op: _in_another_form(b, op, target) if op.outputs and target.takes(op) else None)
    is_misread = _is_misread_by_accelerator if target.is_optional else _is_misread
    for each in graph.walk():
        computed: dict[Value, Value] = {}
        for op in reemitted(each):
            misread = [x for place, x in enumerate(op.inputs) if is_stored(x) and is_misread(op, place)]
            for x in misread if misread and target.takes(op) else ():
                b = Builder(each, op.origin)
                computed[x] = computed.get(x) or _computed(b, x)
                op.replace_input(x, _reshaped(b, computed[x], _shape_for(op, x)))
        each.prune()


def _in_another_form(b: Builder, op: Op, target: Target) -> Replacement:
    x = op.inputs[0] if op.inputs else None
    if x and op.kind == "DEQUANTIZE" and x.constant and x.quantization and x.rank < 4:
        [real] = b.redo(op, _like(x, x.array.reshape((1,) * (4 - x.rank) + x.constant.shape)))
        return b.reshape(real, x.shape)
    if x and op.kind == "GATHER" and is_stored(x) and _is_real(x) and isinstance(x.size, int) and x.size > _LARGE_TABLE:
        return _looked_up(b, op, target)
    return None


def _is_real(x: Value) -> bool:
    """The older delegate declines operators on plain integers, and so does not fail on their constants."""
    return x.dtype == FLOAT32 or x.quantization is not None


def _looked_up(b: Builder, op: Op, target: Target) -> Replacement:
    """The accelerator has EMBEDDING_LOOKUP for rows of float32. Both decline a GATHER whose indices are no vector."""
    table, places = op.inputs
    has_plain_rows = table.constant and table.dtype == FLOAT32 and table.rank == 2 and op.attrs["axis"] == 0
    if has_plain_rows and "EMBEDDING_LOOKUP" in target.operators:
        return b.emit("EMBEDDING_LOOKUP", places, table)
    if (table.constant and table.dtype == FLOAT32) or places.rank != 1:
        return None
    [rows] = b.redo(op, table, b.with_rank(places, 2))
    rows.quantization = op.output.quantization
    return _reshaped(b, rows, op.output.shape)


def _is_misread(op: Op, place: int) -> bool:
    x = op.inputs[place]
    if not op.outputs or op.kind in ("CONCATENATION", "DEQUANTIZE"):
        return False
    if op.kind == "GATHER" and not _is_real(x):
        return place == 0 and is_stored(op.inputs[1])
    if OPERATORS[op.kind].axes is not Axes.ELEMENTWISE:
        return place == 0 or op.kind == "BATCH_MATMUL"
    if op.kind == "SELECT_V2" or all(map(is_stored, op.inputs)):
        return place == 0
    if _is_real(x):
        widens = op.inputs[1 - place].shape[-1:] != op.output.shape[-1:]  # it would be merged into a narrower layer
        return x.size != 1 and (widens or (x.rank == 4 and x.shape[0] != 1))
    if x.size == 1:  # it would pass through float32
        return x.dtype != INT32 or not interval_of(x).fits(FLOAT32)
    return place == 0  # the operands would change places


def _is_misread_by_accelerator(op: Op, place: int) -> bool:
    """The accelerator reads tables, matrices and conditions rightly, and floats unless they widen their operand."""
    if op.kind in ("BATCH_MATMUL", "SELECT_V2") or (op.kind == "GATHER" and not is_stored(op.inputs[1])):
        return False
    x = op.inputs[place]
    if not _is_misread(op, place) or (op.kind in _COMMUTATIVE and x.size != 1 and _is_only_swapped(op, x)):
        return False
    if OPERATORS[op.kind].axes is not Axes.ELEMENTWISE or not _is_real(x) or all(map(is_stored, op.inputs)):
        return True
    other = op.inputs[1 - place]
    widens_batch = x.rank == 4 and x.shape[0] != 1 and (other.rank < 4 or other.shape[0] != x.shape[0])
    return widens_batch or (other.shape[-1:] != op.output.shape[-1:] and _follows_layer(other))


def _is_only_swapped(op: Op, x: Value) -> bool:
    """The accelerator reads the integers or truth values `x` as the second operand, wherever they stand."""
    return not _is_real(x) and not all(map(is_stored, op.inputs))


def _follows_layer(x: Value) -> bool:
    while step := x.made_by("ADD", "DIV", "MUL", "RESHAPE", "SUB"):
        x = next((operand for operand in step.inputs if not is_stored(operand)), step.inputs[0])
    return x.made_by(*kinds_with(Scales.WEIGHTED)) is not None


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
    """A computed operand needs as many axes as the others."""
    missing = op.output.rank - x.rank if OPERATORS[op.kind].axes is Axes.ELEMENTWISE else 0
    return (1,) * missing + x.shape


def _reshaped(b: Builder, x: Value, shape: Shape) -> Value:
    result = b.reshape(x, shape)
    result.quantization = x.quantization
    return result


def _like(x: Value, array: Array) -> Value:
    value = Value.holding(Constant.of(array))
    value.quantization = x.quantization
    return value
