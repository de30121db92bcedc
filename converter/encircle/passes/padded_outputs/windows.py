"""Runs convolutions, pools and resizes along padded axes, so that the unused rows act as the image's border does."""

import math

from encircle.ir import Builder, Op, Shape, Value, dims
from encircle.ir.dtypes import lowest
from encircle.ir.operators.network import same_padding, spans_of
from encircle.passes.padded_outputs.padded_tensors import PaddedTensors
from encircle.passes.rewriting import Replacement


def sliding(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    """Run a convolution or a pool. Without padding, no window in use reaches an unused row."""
    x, *weights = op.inputs
    if _has_padded_channels(tensors, op):
        return None
    if op.attrs["padding"] == "VALID" or not _padded_image_axes(tensors, x):
        return b.redo(op, tensors[x], *(tensors[each] for each in weights))
    border = lowest(x.dtype) if op.kind == "MAX_POOL_2D" else 0
    y = _with_border(b, tensors, op, tensors[x], border)
    if op.kind != "AVERAGE_POOL_2D":
        return y
    # An average ignores the border, so it is divided by the share of its window that is in use.
    share = _with_border(b, tensors, op, b.full((1, *tensors.bound(x.shape)[1:-1], 1), 1, x.dtype), 0)
    return b.div(y, b.maximum(share, 1 / math.prod(op.attrs["window"])))


def _with_border(b: Builder, tensors: PaddedTensors, op: Op, padded: Value, border: float) -> Value:
    """Run `op` on `padded`, with `border` around the rows that its own input has in use."""
    x, weights = op.inputs[0], [tensors[each] for each in op.inputs[1:]]
    padded = tensors.filled(x, border, _padded_image_axes(tensors, x), padded)
    margins = _margins_before(op, x.shape)
    if margins == _margins_before(op, padded.shape):
        return b.redo(op, padded, *weights)[0]
    # With a stride, SAME's first margin depends on the length, so the rows are shifted at run time.
    for axis, (margin, reach) in enumerate(zip(margins, spans_of(op), strict=True), 1):
        positions = b.add(b.arange(padded.shape[axis] + reach - 1), tensors.lengths.tensor(reach - margin))
        amounts = [(reach, reach) if each == axis else (0, 0) for each in range(x.rank)]
        padded = b.gather(b.pad(padded, amounts, border), positions, axis)
    return b.redo(op, padded, *weights, padding="VALID")[0]


def transposed(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    """Run a transposed convolution, to which a row of zeros adds nothing."""
    x, *weights = op.inputs
    shape = tensors.bound(op.output.shape)
    is_shifted = op.attrs["padding"] == "SAME" and _margins_before(op, shape) != _margins_before(op, op.output.shape)
    if is_shifted or _has_padded_channels(tensors, op):
        return None
    zeroed = tensors.filled(x, 0, _padded_image_axes(tensors, x))
    return b.redo(op, zeroed, *(tensors[each] for each in weights), shape=shape)


def resize(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    """Run a resize whose factor does not depend on the length. The last row in use is repeated, as at a border."""
    [x] = op.inputs
    padded, room = tensors[x], tensors.bound(op.output.shape)
    for axis in (1, 2):
        size, resized = x.shape[axis], op.output.shape[axis]
        if not tensors.lengths.is_counted((size, resized)):
            continue
        if op.attrs["align_corners"] or resized * padded.shape[axis] != size * room[axis]:
            return None
        padded = tensors.taken(padded, b.minimum(tensors.rows(size), tensors.lengths.tensor(size - 1)), axis)
    return b.redo(op, padded, size=room[1:3])


def _has_padded_channels(tensors: PaddedTensors, op: Op) -> bool:
    x, *weights = op.inputs
    return x.rank - 1 in tensors.padded_axes(x) or any(map(tensors.padded_axes, weights))


def _padded_image_axes(tensors: PaddedTensors, x: Value) -> tuple[int, ...]:
    return tuple(axis for axis in tensors.padded_axes(x) if axis != 0)


def _margins_before(op: Op, shape: Shape) -> list[dims.Dim]:
    return [before for before, _ in map(same_padding, shape[1:-1], spans_of(op), op.attrs["strides"])]
