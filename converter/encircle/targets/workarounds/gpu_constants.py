"""GPU delegates take a constant only in some places. Elsewhere they misread it, or give up the whole model.

Both take one in a CONCATENATION, so joining its two halves makes it a computed tensor. A large table of rows is read by
EMBEDDING_LOOKUP instead, which copies nothing.
"""

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.constants import Constant
from encircle.ir.dims import Shape
from encircle.ir.dtypes import FLOAT32, INT32
from encircle.ir.graph import Graph, Op, Value
from encircle.ir.operators import OPERATORS, Axes
from encircle.passes.rewriting import reemitted
from encircle.targets.forms import is_stored
from encircle.targets.ranges import range_of
from encircle.targets.target import Target


def apply(graph: Graph, target: Target) -> None:
    for each in graph.walk():
        computed: dict[Value, Value] = {}
        for op in reemitted(each):
            if not op.outputs or not target.takes(op):
                continue
            b = Builder(each, op.origin)
            if _reads_rows(op) and "EMBEDDING_LOOKUP" in target.operators:
                op.kind, op.attrs = "EMBEDDING_LOOKUP", {}
                op.set_inputs(op.inputs[::-1])
            for x in [x for place, x in enumerate(op.inputs) if is_stored(x) and _is_misread(op, place)]:
                computed[x] = computed.get(x) or _computed(b, x)
                op.replace_input(x, _reshaped(b, computed[x], _shape_for(op, x)))
        each.prune()


def _reads_rows(op: Op) -> bool:
    table = op.inputs[0]
    is_large = table.constant and not table.constant.small
    return bool(
        op.kind == "GATHER" and is_large and table.dtype == FLOAT32 and table.rank == 2 and not op.attrs["axis"]
    )


def _is_misread(op: Op, place: int) -> bool:
    x = op.inputs[place]
    if op.kind in ("CONCATENATION", "DEQUANTIZE"):
        return False
    if op.kind == "BATCH_MATMUL" or OPERATORS[op.kind].axes is not Axes.ELEMENTWISE:
        return place == 0 or op.kind == "BATCH_MATMUL"
    if place == 0 and (op.kind == "SELECT_V2" or all(map(is_stored, op.inputs))):
        return True
    if op.kind == "SELECT_V2":
        return False
    if x.dtype == FLOAT32 or x.quantization:
        widens = op.inputs[1 - place].shape[-1:] != op.output.shape[-1:]  # it would be merged into a narrower layer
        return x.size != 1 and (widens or (x.rank == 4 and x.shape[0] != 1))
    if x.size == 1:  # it would pass through float32
        return x.dtype != INT32 or not range_of(x).fits(FLOAT32)
    return place == 0  # the operands would change places


def _computed(b: Builder, x: Value) -> Value:
    """The builder would fold these operators, so they get their constants only once they stand."""
    widening = x.made_by("DEQUANTIZE")
    array = widening.inputs[0].array.astype(FLOAT32) if widening else x.array
    if array.size == 1:
        pair = _computed(b, _like(x, Constant.of(array.reshape(1, 1, 1, 1).repeat(2, 3))))
        first = b.emit("SLICE", pair, begin=(0, 0, 0, 0), size=(1, 1, 1, 1))
        first.quantization = x.quantization
        return first
    axis = next(axis for axis, size in enumerate(array.shape) if size > 1)
    halves = [_like(x, Constant.of(half)) for half in np.array_split(array, 2, axis)]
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


def _like(x: Value, constant: Constant) -> Value:
    value = Value.holding(constant)
    value.quantization = x.quantization
    return value
