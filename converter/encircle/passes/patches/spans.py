"""Works out, from the last operator of a run to the first, which rows or columns each patch needs of each tensor.

Height and width are independent, so all of this is about one axis. It works on all patches at once, as arrays.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from encircle.ir import Array, Op, Value
from encircle.ir.operators import OPERATORS, Axes
from encircle.ir.operators.windows import Border, Slide, Window

HEIGHT, WIDTH = IMAGE_AXES = (1, 2)
_RANK = 4


class Span(NamedTuple):
    """Holds the first index of each patch, and the one behind its last."""

    begin: Array
    end: Array

    @property
    def length(self) -> Array:
        return self.end - self.begin


class Reading(NamedTuple):
    """Says what one operator does in each patch."""

    result: Span
    operands: dict[Value, Span]
    padding: tuple[Array, Array]
    """So many elements before and after its operand are outside the image."""


class Run(NamedTuple):
    """Holds operators that follow each other, each with its window, and those of their results that are read later."""

    windows: dict[Op, Window]
    exits: list[Value]

    @classmethod
    def of(cls, ops: Sequence[Op]) -> "Run":
        windows = {op: window for op in ops if (window := window_of(op))}
        return cls(windows, [y for op in ops for y in op.outputs if not y.users.keys() <= windows.keys()])


def window_of(op: Op) -> Window | None:
    """Return the window of an operator, or None if it cannot be computed in patches."""
    row, tensors = OPERATORS[op.kind], (*op.inputs, *op.outputs)
    is_sized = all(x.is_static and x.size for x in tensors)
    if not (op.outputs and op.output.rank == _RANK and is_sized) or row.random:
        return None
    images = image_operands(op)
    if all(x.constant for x in images) or any(x.quantization and len(x.quantization.scales) > 1 for x in images):
        return None
    others = [x for x in op.inputs if x not in images]
    if row.axes in (Axes.ELEMENTWISE, Axes.SCALED):
        is_broadcast = all(size == 1 for x in others for size in x.shape[:-1])
        has_one_scale = not op.output.quantization or len(op.output.quantization.scales) == 1
        return Window() if is_broadcast and has_one_scale else None
    if not all(x.constant for x in others):
        return None
    if row.window:
        return row.window(op)
    return Window() if _keeps_to_its_position(op) else None


def _keeps_to_its_position(op: Op) -> bool:
    match OPERATORS[op.kind].axes:
        case Axes.LAST:
            return True
        case Axes.ONE:
            return op.attrs["axis"] not in IMAGE_AXES
        case Axes.REDUCED:
            return set(op.attrs["axes"]).isdisjoint(IMAGE_AXES)
    return False


def image_operands(op: Op) -> list[Value]:
    """Return the inputs of which a patch reads only a part. The others are weights, or are broadcast."""
    takes_several = OPERATORS[op.kind].axes in (Axes.ELEMENTWISE, Axes.ONE)
    return [x for x in (op.inputs if takes_several else op.inputs[:1]) if x.rank == _RANK]


def size_of(value: Value, axis: int) -> int:
    size = value.shape[axis]
    assert isinstance(size, int)
    return size


def share_of(value: Value, axis: int, index: Array, count: Array | int) -> Span:
    """Return the part of an exit that falls to the patch `index` of `count`."""
    size = size_of(value, axis)
    return Span(size * index // count, size * (index + 1) // count)


def readings(run: Run, axis: int, index: Array, count: Array | int) -> dict[Op, Reading]:
    """Return what each operator does in the patches `index` of `count` along this axis."""
    needed = {y: share_of(y, axis, index, count) for y in run.exits}
    found = {}
    for op, window in reversed(run.windows.items()):
        wanted = _hull([needed[y] for y in op.outputs if y in needed])
        found[op] = _reading(op, window.slides[axis - HEIGHT], window.border, axis, wanted)
        for x, span in found[op].operands.items():
            needed[x] = _hull([span, needed[x]]) if x in needed else span
    return found


def _reading(op: Op, slide: Slide, border: Border, axis: int, wanted: Span) -> Reading:
    operands, (reach, stride, before) = image_operands(op), slide
    size, nothing = max(size_of(x, axis) for x in operands), np.zeros_like(wanted.begin)
    reached = Span(wanted.begin * stride - before, (wanted.end - 1) * stride - before + reach)
    read = Span(np.maximum(reached.begin, 0), np.minimum(reached.end, size))
    padding = (read.begin - reached.begin, reached.end - read.end)
    if border is Border.SKIPPED and op.attrs["padding"] == "SAME":
        # SAME lays its windows over a part as over the whole, if whole strides are cut off. Some results are spare.
        read = Span(read.begin - read.begin % stride, read.end + (size - read.end) % stride)
        wanted, padding = Span(read.begin // stride, -(-read.end // stride)), (nothing, nothing)
    broadcast = Span(nothing, nothing + 1)
    return Reading(wanted, {x: read if size_of(x, axis) == size else broadcast for x in operands}, padding)


def _hull(spans: Sequence[Span]) -> Span:
    hull, *others = spans
    for other in others:
        hull = Span(np.minimum(hull.begin, other.begin), np.maximum(hull.end, other.end))
    return hull
