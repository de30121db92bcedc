"""Lowers the operators that slice, split, gather or pad a tensor along its axes."""

import itertools
from collections.abc import Sequence

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.engine.scope import Node
from encircle.frontend.lowering.helpers.arguments import IntList, ints, sizes, wrap_indices
from encircle.ir import INT32, Builder, Dim, Value, dims
from encircle.ir.builder import Operand, axis_of
from encircle.ir.dims import INT32_MAX

_LONGEST_STRIDE = 2**30  # Kernels add the stride to an int32 index.
_TO_THE_END = (INT32_MAX, 2**63 - 1)  # onnxruntime takes these for the end in either direction.
Margins = Sequence[tuple[Dim, Dim]]
"""Margins say what each axis gains before and after. Negative amounts crop."""


@lowering("Slice", limits="constant axes")
def slice_(
    b: Builder, x: Value, starts: IntList, ends: IntList, axes: IntList | None = None, steps: IntList | None = None
) -> Value:
    firsts = sizes(b, starts)
    named = _axes(x, range(len(firsts)) if axes is None else axes)
    invalid_unless(len(set(named)) == len(named), "axes {} repeat", named)
    strides = [1] * len(firsts) if steps is None else sizes(b, steps)
    for axis, start, end, step in zip(named, firsts, sizes(b, ends), strides, strict=True):
        invalid_unless(step != 0, "a step is 0")
        x = _slice_axis(b, x, axis, start, end, step)
    return x


def _slice_axis(b: Builder, x: Value, axis: int, start: Dim, end: Dim, step: Dim) -> Value:
    size = x.shape[axis]
    if dims.at_least(step, 0):
        return b.slice(x, axis, *_forward_span(start, end, size), _stride(step))
    if dims.at_least(0, step):
        return b.slice(b.reverse(x, axis), axis, *_backward_span(start, end, size), _stride(-step))
    spans = zip(_backward_span(start, end, size), _forward_span(start, end, size), strict=True)
    begin, end = (dims.if_negative(step, backward, forward) for backward, forward in spans)
    count = dims.ceil_divide(end - begin, _stride(dims.maximum(step, -step)))
    first = dims.if_negative(step, size - 1 - begin, begin)
    return b.gather(x, b.add(b.mul(b.arange(count), step), first), axis)


def _stride(step: Dim) -> Dim:
    return dims.minimum(step, _LONGEST_STRIDE)


def _forward_span(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    return _span(dims.slice_bound(start, size), dims.slice_bound(end, size), size)


def _backward_span(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    """Return the span on the reversed axis, where index i is -1 - i.

    A start before the axis still takes one element.
    """
    begin = dims.minimum(dims.slice_bound(-1 - start, size), dims.maximum(size - 1, 0))
    return _span(begin, size if end in _TO_THE_END else dims.slice_bound(-1 - end, size), size)


def _span(begin: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    return begin, end if begin == 0 or end == size else dims.maximum(begin, end)


@lowering("Split")
def split(
    b: Builder, x: Value, split: IntList = (), *, axis: int = 0, num_outputs: int | None = None, node: Node
) -> tuple[Value, ...]:
    size, count = x.shape[axis_of(axis, x.rank)], len(node.outputs)
    if lengths := sizes(b, split):
        invalid_unless(len(lengths) == count, "{} sizes for {} outputs", len(lengths), count)
    elif num_outputs is None:
        invalid_unless(not dims.differ(size % count, 0), "{} does not split into {} equal parts", size, count)
        return tuple(b.emit_all("SPLIT", x, axis=axis_of(axis, x.rank), count=count)) if count > 1 else (x,)
    else:
        invalid_unless(num_outputs == count, "num_outputs is {}, but the node has {}", num_outputs, count)
        most = dims.ceil_divide(size, count)
        lengths = (*[most] * (count - 1), size - most * (count - 1))
    return tuple(cut(b, x, axis, lengths))


def cut(b: Builder, x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    """Split `x` into parts of `lengths`. Dynamic ones become slices, whose bounds can often be constants."""
    if lengths and dims.is_static(lengths):
        return b.split(x, axis, lengths)
    return [b.slice(x, axis, *span) for span in itertools.pairwise([0, *itertools.accumulate(lengths)])]


@lowering("Gather")
def gather(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather(x, wrap_indices(b, indices, x.shape[axis_of(axis, x.rank)]), axis)


@lowering("ReverseSequence")
def reverse_sequence(b: Builder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    invalid_unless({batch_axis, time_axis} == {0, 1} and x.rank > 1, "batch and time must be the first two axes")
    return b.emit("REVERSE_SEQUENCE", x, b.cast(lengths, INT32), seq_dim=time_axis, batch_dim=batch_axis)


@lowering("Pad", since=2, limits="constant axes")
def pad(
    b: Builder,
    x: Value,
    pads: IntList,
    value: Value | float | None = None,
    axes: IntList | None = None,
    *,
    mode: str = "constant",
) -> Value:
    invalid_unless(mode in ("constant", "reflect", "edge", "wrap"), "'{}' is no mode", mode)
    amounts, named = sizes(b, pads), _axes(x, axes)
    invalid_unless(len(amounts) == 2 * len(named), "{} pads for {} axes", len(amounts), len(named))
    given = dict(zip(named, zip(amounts, amounts[len(named) :], strict=False), strict=True))
    margins = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode == "constant":
        return _fill(b, x, margins, value or 0)
    return _repeat(b, _crop(b, x, margins), _gains(margins), mode)


@lowering("CenterCropPad")
def center_crop_pad(b: Builder, x: Value, shape: Value, *, axes: tuple[int, ...] | None = None) -> Value:
    margins: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, size in zip(_axes(x, axes), sizes(b, shape), strict=True):
        gain = size - x.shape[axis]
        before = dims.if_negative(gain, -(-gain // 2), gain // 2)
        margins[axis] = before, gain - before
    return _fill(b, x, margins, 0)


def _axes(x: Value, axes: IntList | None) -> list[int]:
    given = range(x.rank) if axes is None else ints(axes, "axes")
    return [axis_of(axis, x.rank) for axis in given]


def _gains(margins: Margins) -> Margins:
    return [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in margins]


def _crop(b: Builder, x: Value, margins: Margins) -> Value:
    for axis, (before, after) in enumerate(margins):
        begin, end = dims.maximum(-before, 0), x.shape[axis] - dims.maximum(-after, 0)
        unsupported_unless(not dims.at_least(begin, end + 1), f"the pads crop more than axis {axis} of {x} holds")
        x = b.slice(x, axis, begin, end)
    return x


def _fill(b: Builder, x: Value, margins: Margins, value: Operand) -> Value:
    return _crop(b, b.pad(x, _gains(margins), value), margins)


def _repeat(b: Builder, x: Value, gains: Margins, mode: str) -> Value:
    """Pad with the tensor's own elements: by MIRROR_PAD where one mirror image is enough, else by index."""
    reaches = [(amount, size) for pair, size in zip(gains, x.shape, strict=True) for amount in pair if amount != 0]
    if not reaches:
        return x
    invalid_unless(all(size != 0 for _, size in reaches), "an empty axis has nothing to pad with")
    if mode == "reflect" and not any(dims.at_least(amount, size) for amount, size in reaches):
        return b.emit("MIRROR_PAD", x, paddings=tuple(gains), mode="REFLECT")
    if mode == "edge" and all(amount == 1 for amount, _ in reaches):
        return b.emit("MIRROR_PAD", x, paddings=tuple(gains), mode="SYMMETRIC")
    for axis, ((before, after), size) in enumerate(zip(gains, x.shape, strict=True)):
        if (before, after) != (0, 0):
            indices = b.sub(b.arange(before + size + after), before)
            x = b.gather(x, _sources(b, indices, size, mode), axis)
    return x


def _sources(b: Builder, indices: Value, size: Dim, mode: str) -> Value:
    """Return for each position on the padded axis the index of the element that it repeats."""
    if mode == "edge":
        return b.clip(indices, 0, size - 1)
    if mode == "wrap":
        return b.binary("FLOOR_MOD", indices, size)
    period = dims.maximum(2 * size - 2, 1)
    phase = b.binary("FLOOR_MOD", indices, period)
    return b.minimum(phase, b.sub(period, phase))
