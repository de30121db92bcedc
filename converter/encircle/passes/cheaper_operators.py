"""Replaces operators by ones that compute the same with less work, or that the layout pass sees through."""

import numpy as np

from encircle.analysis.intervals import Intervals
from encircle.analysis.patterns import is_per_channel, is_weight, with_constant
from encircle.ir import FLOAT32, Builder, Op, Value
from encircle.ir.dtypes import holds
from encircle.ir.operators.elementwise import ARITHMETIC, COMPARISONS
from encircle.ir.operators.table import broadcast_shapes
from encircle.passes.rewriting import Replacement, Rules

rules = Rules()


@rules.on("BATCH_MATMUL")
def fully_connected(b: Builder, op: Op) -> Replacement:
    """Turn a product with weights into FULLY_CONNECTED.

    Query, key and value stay three layers, since one layer and a split run 4 to 8% slower in XNNPACK.
    """
    x, y = op.inputs
    adj_x, adj_y = op.attrs["adj_x"], op.attrs["adj_y"]
    if x.dtype != FLOAT32:
        return None
    if is_weight(y) and y.shape[:-2] == (1,) * (y.rank - 2):
        weights = b.reshape(y, y.shape[-2:])
        rows = b.move_axis(x, -1, -2) if adj_x else x
        product = b.emit("FULLY_CONNECTED", rows, weights if adj_y else b.transpose(weights, (1, 0)))
        return b.reshape(product, op.output.shape)
    if is_weight(x) and x.shape[:-2] == (1,) * (x.rank - 2):
        return b.move_axis(b.matmul(y, x, adj_x=not adj_y, adj_y=not adj_x), -1, -2)
    if adj_x:  # XNNPACK lacks it, and the layout pass may cancel the transpose.
        return b.matmul(b.move_axis(x, -1, -2), y, adj_y=adj_y)
    return None


@rules.on("GATHER")
def slice_evenly_spaced(b: Builder, op: Op) -> Replacement:
    (x, indices), axis = op.inputs, op.attrs["axis"]
    size = x.shape[axis]
    if not indices.is_constant or not isinstance(size, int) or indices.size == 0:
        return None
    numbers = indices.array.ravel()
    first, last = int(numbers[0]), int(numbers[-1])
    step = int(numbers[1]) - first if len(numbers) > 1 else 1
    if step <= 0 or first < 0 or last >= size or (np.diff(numbers) != step).any():
        return None
    return b.reshape(b.slice(x, axis, first, last + 1, step), op.output.shape)


@rules.on("SPLIT", "SPLIT_V")
def slice_one_part(b: Builder, op: Op) -> Replacement:
    used = [position for position, part in enumerate(op.outputs) if part.users]
    if len(used) != 1:
        return None
    axis = op.attrs["axis"]
    begin = sum(part.shape[axis] for part in op.outputs[: used[0]])
    return [b.slice(op.inputs[0], axis, begin, begin + op.outputs[used[0]].shape[axis])] * len(op.outputs)


@rules.on(*ARITHMETIC - {"ATAN2", "PRELU"}, *COMPARISONS, "SELECT_V2")
def broadcast_in_place(b: Builder, op: Op) -> Replacement:
    """Drop a BROADCAST_TO before an operator that broadcasts by itself."""
    inputs = [*map(_unbroadcast, op.inputs)]
    if inputs != op.inputs and broadcast_shapes(*(x.shape for x in inputs)) == op.output.shape:
        return b.redo(op, *inputs)
    return None


def _unbroadcast(x: Value) -> Value:
    broadcast = x.made_by("BROADCAST_TO")
    return broadcast.inputs[0] if broadcast else x


@rules.on("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM")
def shrink_constant(b: Builder, op: Op) -> Replacement:
    """Store a constant once along the axes that repeat it. Exporters expand masks and scales to the full shape."""
    found = with_constant(op)
    if not found or is_per_channel(found[1]) or found[1].size == 0:
        return None
    x, array = found[0], found[1].array
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return None if array.shape == found[1].shape else b.redo(op, x, b.constant(array, x.dtype))


@rules.on("CAST")
def skip_lossless_cast(b: Builder, op: Op) -> Replacement:
    inner = op.inputs[0].made_by("CAST")
    if inner and inner.output.dtype != FLOAT32 and holds(inner.output.dtype, inner.inputs[0].dtype):
        return b.cast(inner.inputs[0], op.output.dtype)
    return None


@rules.on("DIV")
def multiply_by_rsqrt(b: Builder, op: Op) -> Replacement:
    """Multiply by RSQRT where many elements share a root. XNNPACK's RSQRT of 0 is NaN, so 0 must be ruled out."""
    x, divisor = op.inputs
    root = divisor.made_only_by("SQRT")
    if root is None or not _is_positive(root.inputs[0]):
        return None
    if x.scalar == 1 and divisor.shape == op.output.shape:
        return b.emit("RSQRT", *root.inputs)
    if divisor.size != op.output.size:
        return b.emit("MUL", x, b.emit("RSQRT", *root.inputs), **op.attrs)
    return None


def _is_positive(x: Value) -> bool:
    return Intervals().of(x, horizon=6).low >= float(np.finfo(FLOAT32).tiny)
