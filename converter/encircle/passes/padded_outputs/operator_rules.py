"""Runs each operator on padded tensors. A rule returns None where the unused rows would reach the used ones."""

import functools
from collections.abc import Callable
from typing import TypeVar

from encircle.ir import FLOAT32, INT32, Builder, Dim, Op, Shape, Value, dims, is_integer
from encircle.ir.dims import INT32_MAX
from encircle.ir.dtypes import highest, lowest
from encircle.ir.operators.table import Axes, kinds_with, replaced
from encircle.passes.fixed_nonzero import coordinates, true_indices_first
from encircle.passes.padded_outputs import windows
from encircle.passes.padded_outputs.padded_tensors import PaddedTensors
from encircle.passes.rewriting import Replacement

Rule = Callable[[Builder, PaddedTensors, Op], Replacement]
SomeRule = TypeVar("SomeRule", bound=Rule)
RULES: dict[str, Rule] = {}

_MOST_FLOAT_STEPS = 2**30
"""INT32_MAX rounds up in float32, and would then not fit."""
_FAILS_ON_SECOND_OPERAND = ("DIV", "FLOOR_DIV", "FLOOR_MOD", "POW")


def rule(*kinds: str | Axes) -> Callable[[SomeRule], SomeRule]:
    """Register a rule for these kinds of operator, or for all with this trait. A later rule wins."""

    def add(function: SomeRule) -> SomeRule:
        for kind in kinds:
            RULES.update(dict.fromkeys(kinds_with(kind) if isinstance(kind, Axes) else [kind], function))
        return function

    return add


# These operators keep rows apart.


@rule(Axes.ELEMENTWISE, Axes.SCALED)
def elementwise(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    operands = [tensors[x] for x in op.inputs]
    if op.kind in _FAILS_ON_SECOND_OPERAND and is_integer(op.output.dtype):
        operands[1] = tensors.filled(op.inputs[1], 1)
    return b.redo(op, *(tensors.stretched(x, op.output.shape, own) for x, own in zip(op.inputs, operands, strict=True)))


@rule("TRANSPOSE", "SPLIT", "SPLIT_V", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", Axes.LAST)
def along_other_axes(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    x, *others = op.inputs
    is_disturbed = any(map(tensors.padded_axes, others)) or tensors.lengths.is_counted(tuple(op.attrs.values()))
    if is_disturbed or set(tensors.padded_axes(x)) & set(_mixed_axes(op)):
        return None
    return b.redo(op, tensors[x], *(tensors[other] for other in others))


def _mixed_axes(op: Op) -> list[int]:
    """Return the axes along which an element of the result may come from a later row."""
    match op.kind:
        case "TRANSPOSE":
            return []
        case "SPLIT" | "SPLIT_V":
            return [op.attrs["axis"]]
        case "SPACE_TO_DEPTH":
            return [1, 2, 3]
    return [op.inputs[0].rank - 1]


rule("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "AVERAGE_POOL_2D", "MAX_POOL_2D")(windows.sliding)
rule("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")(windows.transposed)
rule("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")(windows.resize)


# These operators combine rows, and an unused one must add nothing.


@rule("BATCH_MATMUL")
def matmul(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    axes = [x.rank - (2 if is_first else 1) for x, is_first in zip(op.inputs, _sums_first(op), strict=True)]
    zeroed = [tensors.filled(x, 0, (axis,)) for x, axis in zip(op.inputs, axes, strict=True)]
    depth = dims.minimum(*(padded.shape[axis] for padded, axis in zip(zeroed, axes, strict=True)))
    operands = [
        b.slice(tensors.stretched(x, op.output.shape[:-2] + x.shape[-2:], padded), axis, 0, depth)
        for x, padded, axis in zip(op.inputs, zeroed, axes, strict=True)
    ]
    return b.redo(op, *operands)


def _sums_first(op: Op) -> tuple[bool, bool]:
    """Return for each operand of a matrix product whether it is summed along the first of its last two axes."""
    return op.attrs["adj_x"], not op.attrs["adj_y"]


@rule("SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL", "ARG_MAX", "ARG_MIN", "CUMSUM")
def reduction(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    [x], axes = op.inputs, op.attrs["axes"] if "axes" in op.attrs else (op.attrs["axis"],)
    ending = op.kind.rpartition("_")[2]
    neutral = {"MAX": lowest(x.dtype), "MIN": highest(x.dtype), "PROD": 1, "ALL": 1}.get(ending, 0)
    return b.redo(op, tensors.filled(x, neutral, axes))


@rule("MEAN")
def mean(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    [x], axes = op.inputs, op.attrs["axes"]
    count = dims.product(x.shape[axis] for axis in axes)
    if not tensors.lengths.is_counted(count):
        return b.redo(op, tensors[x])
    total = b.reduce("SUM", tensors.filled(x, 0, axes), axes, keep_dims=op.attrs["keep_dims"])
    return b.div(total, b.cast(b.reshape(tensors.lengths.tensor(dims.maximum(count, 1)), ()), x.dtype))


@rule("SOFTMAX", "LOG_SOFTMAX")
def softmax(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    [x] = op.inputs
    return b.redo(op, tensors.filled(x, lowest(x.dtype), (x.rank - 1,)))


@rule("TOPK_V2")
def top_k(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    """Ties go to the lower index, so an unused row comes after every used one."""
    [x], k = op.inputs, op.attrs["k"]
    rows = tensors.filled(x, lowest(x.dtype), (x.rank - 1,))
    tensors.lengths.limit(k, rows.shape[-1])
    return b.redo(op, rows, k=dims.minimum(tensors.lengths.longest(k), rows.shape[-1]))


@rule("NON_MAX_SUPPRESSION_V4")
def suppression(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    (boxes, scores, *thresholds), limit = op.inputs, op.attrs["limit"]
    candidates = tensors.filled(scores, lowest(FLOAT32))
    corners = tensors.resized(tensors.filled(boxes, 0), (*candidates.shape, 4))
    picks, found = b.redo(
        op, corners, candidates, *(tensors[x] for x in thresholds), limit=tensors.lengths.longest(limit)
    )
    if tensors.lengths.is_counted(limit):
        found = b.reshape(b.minimum(b.reshape(found, [1]), tensors.lengths.tensor(limit)), ())
    return [picks, found]


@rule("SCATTER_ND")
def scatter(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    """SCATTER_ND adds, so an unused row adds zero at the first index."""
    indices, updates = (tensors.filled(x, 0) for x in op.inputs)
    shape = tensors.bound(op.attrs["shape"])
    depth = indices.shape[-1]
    assert isinstance(depth, int)
    return b.redo(op, indices, tensors.resized(updates, indices.shape[:-1] + shape[depth:]), shape=shape)


# These operators make rows.


@rule("WHERE")
def where(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    [condition] = op.inputs
    shape = tensors.bound(condition.shape)
    if condition not in tensors.searches:
        tensors.searches[condition] = true_indices_first(b, tensors.filled(condition, 0))
    indices, count = tensors.searches[condition]
    tensors.lengths.define(op.output.shape[0], count, (0, dims.product(shape)))
    return coordinates(b, indices, shape)


@rule("RANGE")
def range_(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    start, limit, delta = op.inputs
    [length] = op.output.shape
    if op.attrs["length"] is None:
        steps = _steps(b, tensors[start], tensors[limit], tensors[delta])
        tensors.lengths.define(length, steps, (0, tensors.lengths.span_of_elements(steps)[1]))
    return b.add(b.mul(b.cast(tensors.rows(length), start.dtype), tensors[delta]), tensors[start])


def _steps(b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    """Return the number of elements of a RANGE as an int32 scalar. Its `limit` is never behind its `start`."""
    steps = limit if start.scalar == 0 else b.sub(limit, start)
    if not is_integer(steps.dtype):
        return b.cast(b.minimum(b.emit("CEIL", b.div(steps, delta)), _MOST_FLOAT_STEPS), INT32)
    if delta.scalar != 1:
        steps = b.emit("NEG", b.binary("FLOOR_DIV", b.emit("NEG", steps), delta))
    return b.cast(b.minimum(steps, INT32_MAX) if steps.dtype.itemsize > INT32.itemsize else steps, INT32)


@rule(Axes.GENERATED)
def random(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    return b.redo(op, shape=tensors.bound(op.attrs["shape"]))


@rule("BROADCAST_TO")
def broadcast(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    return b.broadcast_to(tensors.stretched(op.inputs[0], op.output.shape), tensors.bound(op.output.shape))


# These operators move rows.


@rule("GATHER")
def gather(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    (x, indices), axis = op.inputs, op.attrs["axis"]
    if tensors[x].shape[axis] == 0:
        return b.full(tensors.bound(op.output.shape), 0, x.dtype)
    return b.gather(tensors[x], tensors.filled(indices, 0), axis)


@rule("REVERSE_V2", "TILE", "MIRROR_PAD")
def rearrangement(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    [x] = op.inputs
    changed = op.attrs.get("axes") or [axis for axis in range(x.rank) if x.shape[axis] != op.output.shape[axis]]
    padded = tensors[x]
    if not any(tensors.lengths.is_counted(op.output.shape[axis]) for axis in changed):
        return b.redo(op, padded)
    for axis in changed:
        padded = tensors.taken(padded, _source_rows(b, tensors, op, axis), axis)
    return padded


def _source_rows(b: Builder, tensors: PaddedTensors, op: Op, axis: int) -> Value:
    """Return the row of the input that each row of the result copies."""
    size, length, rows = op.inputs[0].shape[axis], tensors.lengths.tensor, tensors.rows(op.output.shape[axis])
    if op.kind == "REVERSE_V2":
        return b.sub(length(size - 1), rows)
    if op.kind == "TILE":
        return b.binary("FLOOR_MOD", rows, length(dims.maximum(size, 1)))
    repeats_edge = int(op.attrs["mode"] == "SYMMETRIC")
    shifted = b.sub(rows, length(op.attrs["paddings"][axis][0]))
    reflected = b.maximum(shifted, b.sub(-repeats_edge, shifted))
    return b.minimum(reflected, b.sub(length(2 * size - 2 + repeats_edge), reflected))


@rule("STRIDED_SLICE")
def strided_slice(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    padded, lengths = tensors[op.inputs[0]], tensors.lengths
    for axis, (begin, end, stride) in enumerate(zip(*map(op.attrs.get, ("begin", "end", "strides")), strict=True)):
        room, length = padded.shape[axis], op.output.shape[axis]
        lengths.limit(length, room)
        if lengths.is_counted((begin, stride)):
            indices = b.add(b.mul(tensors.rows(length), lengths.tensor(stride)), lengths.tensor(begin))
            padded = tensors.taken(padded, indices, axis)
        else:
            lengths.limit(end, room)
            padded = b.slice(padded, axis, begin, dims.maximum(begin, lengths.longest(end)), stride)
    return padded


@rule("CONCATENATION")
def concatenation(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    axis, shape = op.attrs["axis"], tensors.bound(op.output.shape)
    parts = [tensors.resized(tensors[x], replaced(shape, axis, tensors[x].shape[axis])) for x in op.inputs]
    return tensors.joined(parts, [x.shape[axis] for x in op.inputs], axis)


@rule("PAD", "PADV2")
def pad(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    x, *fill = op.inputs
    padded, filler = tensors[x], tensors[fill[0]] if fill else b.constant(0, x.dtype)
    for axis, (before, after) in enumerate(op.attrs["paddings"]):
        if tensors.lengths.is_counted((before, after)) or (after != 0 and axis in tensors.padded_axes(x)):
            shapes = [replaced(padded.shape, axis, tensors.lengths.longest(amount)) for amount in (before, after)]
            head, tail = (b.broadcast_to(filler, shape) for shape in shapes)
            padded = tensors.joined([head, padded, tail], [before, x.shape[axis], after], axis)
        else:
            padded = b.pad(
                padded, [(before, after) if position == axis else (0, 0) for position in range(x.rank)], filler
            )
    return padded


@rule("RESHAPE")
def reshape(b: Builder, tensors: PaddedTensors, op: Op) -> Replacement:
    [x], shape = op.inputs, op.output.shape
    padded, room = tensors[x], tensors.bound(shape)
    pairs = (x.shape, shape), (padded.shape, room)
    if all(_blocks(tensors, x.shape, old) == _blocks(tensors, shape, new) for old, new in pairs):
        return b.reshape(padded, room)
    # Each element is fetched by its index in the flattened tensor, which both shapes agree on.
    length = tensors.lengths.tensor
    terms = [
        b.reshape(b.mul(tensors.rows(size), length(dims.product(shape[axis + 1 :]))), _along(room, axis))
        for axis, size in enumerate(shape)
    ]
    flat = functools.reduce(b.add, terms, b.constant([0], INT32))
    indices = flat
    for axis in range(x.rank - 1):
        gap = dims.product(padded.shape[axis + 1 :]) - x.shape[axis + 1] * dims.product(padded.shape[axis + 2 :])
        if gap != 0:
            passed = b.binary("FLOOR_DIV", flat, length(dims.maximum(dims.product(x.shape[axis + 1 :]), 1)))
            indices = b.add(indices, b.mul(passed, length(gap)))
    return b.reshape(tensors.taken(b.reshape(padded, [padded.size]), b.reshape(indices, [indices.size]), 0), room)


def _blocks(tensors: PaddedTensors, shape: Shape, sizes: Shape) -> list[Dim]:
    """Return the products of `sizes` between the counted axes of `shape`. A block's used elements come first."""
    starts = [axis for axis, size in enumerate(shape) if tensors.lengths.is_counted(size)]
    return [dims.product(sizes[start:end]) for start, end in zip([0, *starts], [*starts, len(shape)], strict=True)]


def _along(shape: Shape, axis: int) -> Shape:
    return replaced((1,) * len(shape), axis, shape[axis])
