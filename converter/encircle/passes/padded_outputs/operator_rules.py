"""How each operator works on twins. A rule gives None where the unused rows would reach the used ones."""

import functools
from collections.abc import Callable
from typing import TypeVar

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import FLOAT32, INT32, highest, is_integer, lowest
from encircle.ir.graph import Op
from encircle.ir.operators.table import kinds_with, replaced
from encircle.ir.operators.traits import Axes
from encircle.passes.fixed_nonzero import coordinates, true_places_first
from encircle.passes.padded_outputs.padded_tensors import Twins
from encircle.passes.rewriting import Replacement

Rule = Callable[[Builder, Twins, Op], Replacement]
SomeRule = TypeVar("SomeRule", bound=Rule)
RULES: dict[str, Rule] = {}

_FAILS_ON_SECOND_OPERAND = ("DIV", "FLOOR_DIV", "FLOOR_MOD", "POW")
_ON_IMAGES = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "AVERAGE_POOL_2D"),
    *("MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
)


def rule(*kinds: str | Axes) -> Callable[[SomeRule], SomeRule]:
    """For these operators, or for all with this trait. A later rule wins."""

    def add(function: SomeRule) -> SomeRule:
        for kind in kinds:
            RULES.update(dict.fromkeys(kinds_with(kind) if isinstance(kind, Axes) else [kind], function))
        return function

    return add


# Operators that keep rows apart


@rule(Axes.ELEMENTWISE, Axes.SCALED)
def elementwise(b: Builder, twins: Twins, op: Op) -> Replacement:
    operands = [twins[x] for x in op.inputs]
    if op.kind in _FAILS_ON_SECOND_OPERAND and is_integer(op.output.dtype):
        operands[1] = twins.filled(op.inputs[1], 1)
    return b.redo(op, *(twins.stretched(x, op.output.shape, own) for x, own in zip(op.inputs, operands, strict=True)))


@rule("TRANSPOSE", "SPLIT", "SPLIT_V", "CUMSUM", "TILE", "REVERSE_V2", "MIRROR_PAD", Axes.LAST, *_ON_IMAGES)
def along_other_axes(b: Builder, twins: Twins, op: Op) -> Replacement:
    x, *others = op.inputs
    attrs = op.attrs | ({"shape": twins.bound(op.attrs["shape"])} if "shape" in op.attrs else {})
    is_disturbed = any(map(twins.padded_axes, others)) or twins.lengths.is_counted(tuple(attrs.values()))
    if is_disturbed or set(twins.padded_axes(x)) & set(_mixed_axes(op)):
        return None
    return b.redo(op, twins[x], *(twins[other] for other in others), **attrs)


def _mixed_axes(op: Op) -> list[int]:
    """The axes along which an element of the result may come from a later row."""
    x = op.inputs[0]
    match op.kind:
        case "TRANSPOSE":
            return []
        case "CUMSUM" | "SPLIT" | "SPLIT_V":
            return [op.attrs["axis"]] if op.attrs.get("reverse", True) else []
        case "REVERSE_V2":
            return list(op.attrs["axes"])
        case "TILE" | "MIRROR_PAD":
            return [axis for axis in range(x.rank) if x.shape[axis] != op.output.shape[axis]]
    return list(range(1, x.rank)) if op.kind in _ON_IMAGES else [x.rank - 1]


@rule("BATCH_MATMUL")
def matmul(b: Builder, twins: Twins, op: Op) -> Replacement:
    operands = []
    for x, summed in zip(op.inputs, (-1 - op.attrs["adj_x"], -2 + op.attrs["adj_y"]), strict=True):
        if twins.lengths.is_counted(x.shape[summed]):
            return None
        operands.append(twins.stretched(x, op.output.shape[:-2] + x.shape[-2:]))
    return b.redo(op, *operands)


# Operators that combine rows, to which an unused one adds nothing


@rule("SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL", "ARG_MAX", "ARG_MIN", "MEAN")
def reduction(b: Builder, twins: Twins, op: Op) -> Replacement:
    [x], axes = op.inputs, op.attrs["axes"] if "axes" in op.attrs else (op.attrs["axis"],)
    if op.kind == "MEAN" and set(axes) & set(twins.padded_axes(x)):
        return None
    ending = op.kind.rpartition("_")[2]
    neutral = {"MAX": lowest(x.dtype), "MIN": highest(x.dtype), "PROD": 1, "ALL": 1}.get(ending, 0)
    return b.redo(op, twins.filled(x, neutral, axes))


@rule("TOPK_V2")
def top_k(b: Builder, twins: Twins, op: Op) -> Replacement:
    """Ties go to the lower index, so an unused row comes after every used one."""
    [x], k = op.inputs, op.attrs["k"]
    rows = twins.filled(x, lowest(x.dtype), (x.rank - 1,))
    twins.lengths.limit(k, rows.shape[-1])
    return b.redo(op, rows, k=dims.minimum(twins.lengths.longest(k), rows.shape[-1]))


@rule("NON_MAX_SUPPRESSION_V4")
def suppression(b: Builder, twins: Twins, op: Op) -> Replacement:
    (boxes, scores, *thresholds), limit = op.inputs, op.attrs["limit"]
    candidates = twins.filled(scores, lowest(FLOAT32))
    corners = twins.resized(twins.filled(boxes, 0), (*candidates.shape, 4))
    picks, found = b.redo(op, corners, candidates, *(twins[x] for x in thresholds), limit=twins.lengths.longest(limit))
    if twins.lengths.is_counted(limit):
        found = b.reshape(b.minimum(b.reshape(found, [1]), twins.lengths.tensor(limit)), ())
    return [picks, found]


@rule("SCATTER_ND")
def scatter(b: Builder, twins: Twins, op: Op) -> Replacement:
    """It adds, so an unused row adds zero to the first place."""
    indices, updates = (twins.filled(x, 0) for x in op.inputs)
    shape = twins.bound(op.attrs["shape"])
    depth = indices.shape[-1]
    assert isinstance(depth, int)
    return b.redo(op, indices, twins.resized(updates, indices.shape[:-1] + shape[depth:]), shape=shape)


# Operators that make rows


@rule("WHERE")
def where(b: Builder, twins: Twins, op: Op) -> Replacement:
    [condition] = op.inputs
    shape = twins.bound(condition.shape)
    if condition not in twins.searches:
        twins.searches[condition] = true_places_first(b, twins.filled(condition, 0))
    places, count = twins.searches[condition]
    twins.lengths.define(op.output.shape[0], count, (0, dims.product(shape)))
    return coordinates(b, places, shape)


@rule("RANGE")
def range_(b: Builder, twins: Twins, op: Op) -> Replacement:
    start, _, delta = op.inputs
    return b.add(b.mul(b.cast(twins.rows(op.attrs["length"]), start.dtype), twins[delta]), twins[start])


@rule("BROADCAST_TO")
def broadcast(b: Builder, twins: Twins, op: Op) -> Replacement:
    return b.broadcast_to(twins.stretched(op.inputs[0], op.output.shape), twins.bound(op.output.shape))


# Operators that move rows


@rule("GATHER")
def gather(b: Builder, twins: Twins, op: Op) -> Replacement:
    (x, indices), axis = op.inputs, op.attrs["axis"]
    if twins[x].shape[axis] == 0:
        return b.full(twins.bound(op.output.shape), 0, x.dtype)
    return b.gather(twins[x], twins.filled(indices, 0), axis)


@rule("STRIDED_SLICE")
def strided_slice(b: Builder, twins: Twins, op: Op) -> Replacement:
    twin, lengths = twins[op.inputs[0]], twins.lengths
    for axis, (begin, end, stride) in enumerate(zip(*map(op.attrs.get, ("begin", "end", "strides")), strict=True)):
        room, length = twin.shape[axis], op.output.shape[axis]
        lengths.limit(length, room)
        if lengths.is_counted((begin, stride)):
            places = b.add(b.mul(twins.rows(length), lengths.tensor(stride)), lengths.tensor(begin))
            twin = twins.taken(twin, places, axis)
        else:
            lengths.limit(end, room)
            twin = b.slice(twin, axis, begin, dims.maximum(begin, lengths.longest(end)), stride)
    return twin


@rule("CONCATENATION")
def concatenation(b: Builder, twins: Twins, op: Op) -> Replacement:
    axis, shape = op.attrs["axis"], twins.bound(op.output.shape)
    parts = [twins.resized(twins[x], replaced(shape, axis, twins[x].shape[axis])) for x in op.inputs]
    return twins.joined(parts, [x.shape[axis] for x in op.inputs], axis)


@rule("PAD", "PADV2")
def pad(b: Builder, twins: Twins, op: Op) -> Replacement:
    x, *fill = op.inputs
    twin, filler = twins[x], twins[fill[0]] if fill else b.constant(0, x.dtype)
    for axis, (before, after) in enumerate(op.attrs["paddings"]):
        if twins.lengths.is_counted((before, after)) or (after != 0 and axis in twins.padded_axes(x)):
            shapes = [replaced(twin.shape, axis, twins.lengths.longest(amount)) for amount in (before, after)]
            head, tail = (b.broadcast_to(filler, shape) for shape in shapes)
            twin = twins.joined([head, twin, tail], [before, x.shape[axis], after], axis)
        else:
            twin = b.pad(twin, [(before, after) if place == axis else (0, 0) for place in range(x.rank)], filler)
    return twin


@rule("RESHAPE")
def reshape(b: Builder, twins: Twins, op: Op) -> Replacement:
    [x], shape = op.inputs, op.output.shape
    twin, room = twins[x], twins.bound(shape)
    pairs = (x.shape, shape), (twin.shape, room)
    if all(_blocks(twins, x.shape, old) == _blocks(twins, shape, new) for old, new in pairs):
        return b.reshape(twin, room)
    # Each element is fetched by its place in the flattened tensor, which both shapes agree on.
    length = twins.lengths.tensor
    terms = [
        b.reshape(b.mul(twins.rows(size), length(dims.product(shape[axis + 1 :]))), _along(room, axis))
        for axis, size in enumerate(shape)
    ]
    flat = functools.reduce(b.add, terms, b.constant([0], INT32))
    places = flat
    for axis in range(x.rank - 1):
        gap = dims.product(twin.shape[axis + 1 :]) - x.shape[axis + 1] * dims.product(twin.shape[axis + 2 :])
        if gap != 0:
            passed = b.binary("FLOOR_DIV", flat, length(dims.maximum(dims.product(x.shape[axis + 1 :]), 1)))
            places = b.add(places, b.mul(passed, length(gap)))
    return b.reshape(twins.taken(b.reshape(twin, [twin.size]), b.reshape(places, [places.size]), 0), room)


def _blocks(twins: Twins, shape: Shape, sizes: Shape) -> list[Dim]:
    """The products of `sizes` between the counted axes of `shape`. Within such a block the used elements come first."""
    starts = [axis for axis, size in enumerate(shape) if twins.lengths.is_counted(size)]
    return [dims.product(sizes[start:end]) for start, end in zip([0, *starts], [*starts, len(shape)], strict=True)]


def _along(shape: Shape, axis: int) -> Shape:
    return replaced((1,) * len(shape), axis, shape[axis])
