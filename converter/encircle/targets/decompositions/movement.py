"""Decomposes splitting, padding, repeating and reordering, in terms of one another."""

import functools
import itertools

from encircle.ir import INT32, Builder, Shape, Value, dims
from encircle.ir.operators.movement import Paddings
from encircle.ir.operators.table import replaced
from encircle.targets.decompositions.registry import BOOLS, FLOATS, SIGNED, decomposes
from encircle.targets.spec.forms import MANY_INPUTS

_MOST_GATHERED = 1 << 18
"""The file holds an index for each of these elements."""
_LONG_AXIS = 1 << 10
"""From this length on, as in audio, an index for each position would outweigh two more operators."""


def with_three_axes(b: Builder, x: Value, first: int, last: int | None = None) -> Value:
    """Reshape `x` to three axes. The axis `first`, or those from `first` to `last`, become the middle one."""
    stop = 1 + (first if last is None else last)
    return b.reshape(x, [dims.product(part) for part in (x.shape[:first], x.shape[first:stop], x.shape[stop:])])


@decomposes("SPLIT_V")
def split_unevenly(b: Builder, x: Value, *, axis: int, sizes: Shape) -> list[Value]:
    ends = itertools.accumulate(sizes, initial=0)
    return [b.slice(x, axis, begin, end) for begin, end in itertools.pairwise(ends)]


@decomposes("SPLIT")
def split(b: Builder, x: Value, *, axis: int, count: int) -> list[Value]:
    return split_unevenly(b, x, axis=axis, sizes=(x.shape[axis] // count,) * count)


@decomposes("CONCATENATION")
def concatenate_in_batches(b: Builder, *parts: Value, axis: int) -> Value | None:
    if len(parts) <= MANY_INPUTS:
        return None
    while len(parts) > 1:
        parts = tuple(b.concat(parts[start : start + MANY_INPUTS], axis) for start in range(0, len(parts), MANY_INPUTS))
    return parts[0]


@decomposes("SLICE")
def slice_(b: Builder, x: Value, *, begin: Shape, size: Shape) -> Value:
    end = tuple(start + length for start, length in zip(begin, size, strict=True))
    return b.emit("STRIDED_SLICE", x, begin=begin, end=end, strides=(1,) * x.rank)


@decomposes("STRIDED_SLICE")
def slice_without_strides(b: Builder, x: Value, *, begin: Shape, end: Shape, strides: Shape) -> Value | None:
    if strides != (1,) * x.rank:
        return None
    return b.emit("SLICE", x, begin=begin, size=tuple(stop - start for start, stop in zip(begin, end, strict=True)))


@decomposes("STRIDED_SLICE")
def slice_by_gathering(b: Builder, x: Value, *, begin: Shape, end: Shape, strides: Shape) -> Value:
    for axis, (start, stop, stride) in enumerate(zip(begin, end, strides, strict=True)):
        if (start, stop, stride) != (0, x.shape[axis], 1):
            x = b.gather(x, b.add(b.mul(b.arange(dims.ceil_divide(stop - start, stride)), stride), start), axis)
    return x


@decomposes("PAD")
def pad_with_zeros(b: Builder, x: Value, *, paddings: Paddings) -> Value:
    return b.emit("PADV2", x, b.like(0, x), paddings=paddings)


@decomposes("PADV2")
def pad_by_joining(b: Builder, x: Value, fill: Value, *, paddings: Paddings) -> Value:
    for axis, amounts in enumerate(paddings):
        before, after = (b.broadcast_to(fill, replaced(x.shape, axis, amount)) for amount in amounts)
        x = b.concat([before, x, after], axis)
    return x


@decomposes("MIRROR_PAD")
def mirror_pad(b: Builder, x: Value, *, paddings: Paddings, mode: str) -> Value:
    skipped = int(mode == "REFLECT")
    for axis, (before, after) in enumerate(paddings):
        size = x.shape[axis]
        if dims.at_least(size, _LONG_AXIS):
            ends = (before - 1 + skipped, before), (size - 1 - skipped, after)
            left, right = (b.gather(x, b.sub(first, b.arange(count)), axis) for first, count in ends)
            x = b.concat([left, x, right], axis)
        elif (before, after) != (0, 0):
            indices = b.sub(b.arange(before + size + after), before)
            indices = b.maximum(indices, b.sub(skipped - 1, indices))
            x = b.gather(x, b.minimum(indices, b.sub(2 * size - 1 - skipped, indices)), axis)
    return x


@decomposes("REVERSE_V2")
def reverse_each_axis(b: Builder, x: Value, *, axes: tuple[int, ...]) -> Value:
    return functools.reduce(b.reverse, axes, x)


@decomposes("REVERSE_V2")
def reverse_by_gathering(b: Builder, x: Value, *, axes: tuple[int, ...]) -> Value:
    for axis in axes:
        x = b.gather(x, b.sub(x.shape[axis] - 1, b.arange(x.shape[axis])), axis)
    return x


@decomposes("TRANSPOSE", of=SIGNED + BOOLS)
def transpose_by_gathering(b: Builder, x: Value, *, perm: tuple[int, ...]) -> Value | None:
    if not isinstance(x.size, int) or x.size > _MOST_GATHERED:
        return None
    return b.gather(b.reshape(x, [x.size]), b.transpose(b.reshape(b.arange(x.size), x.shape), perm), 0)


@decomposes("TILE")
def tile_by_broadcasting(b: Builder, x: Value, *, multiples: Shape) -> Value:
    for axis, times in enumerate(multiples):
        if times != 1:
            copies = b.broadcast_to(b.unsqueeze(x, axis), replaced(x.shape, axis, times, x.shape[axis]))
            x = b.reshape(copies, replaced(x.shape, axis, times * x.shape[axis]))
    return x


@decomposes("BROADCAST_TO")
def broadcast_by_tiling(b: Builder, x: Value, *, shape: Shape) -> Value | None:
    x = b.with_rank(x, len(shape))
    if not all(size in (1, wanted) for size, wanted in zip(x.shape, shape, strict=True)):
        return None
    multiples = tuple(wanted if size == 1 else 1 for size, wanted in zip(x.shape, shape, strict=True))
    return b.emit("TILE", x, multiples=multiples)


@decomposes("BROADCAST_TO", of=SIGNED)
def broadcast_by_adding(b: Builder, x: Value, *, shape: Shape) -> Value:
    x = b.with_rank(x, len(shape))
    grown = [1 if size == wanted else wanted for size, wanted in zip(x.shape, shape, strict=True)]
    return b.add(x, b.cast(b.full(grown, 0, INT32), x.dtype))


@decomposes("BROADCAST_TO", of=FLOATS)
def broadcast_by_gathering(b: Builder, x: Value, *, shape: Shape) -> Value:
    x = b.with_rank(x, len(shape))
    for axis, wanted in enumerate(shape):
        if x.shape[axis] != wanted:
            x = b.gather(x, b.minimum(b.arange(wanted), x.shape[axis] - 1), axis)
    return x


def as_one_image(kind: str, b: Builder, x: Value, *, block_size: int) -> Value | None:
    """Stack the images of a batch into one tall image, which is exact because no block spans two images."""
    n, h, w, c = x.shape
    if n == 1:
        return None
    y = b.emit(kind, b.reshape(x, (1, n * h, w, c)), block_size=block_size)
    return b.reshape(y, (n, y.shape[1] // n, *y.shape[2:]))


for _kind in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"):
    decomposes(_kind)(functools.partial(as_one_image, _kind))


@decomposes("DEPTH_TO_SPACE")
def depth_to_space(b: Builder, x: Value, *, block_size: int) -> Value:
    n, h, w, c = x.shape
    rows = b.transpose(b.reshape(x, (n * h, w, block_size, c // block_size)), (0, 2, 1, 3))
    return b.reshape(rows, (n, h * block_size, w * block_size, c // block_size**2))


@decomposes("SPACE_TO_DEPTH")
def space_to_depth(b: Builder, x: Value, *, block_size: int) -> Value:
    n, h, w, c = x.shape
    h, w = h // block_size, w // block_size
    blocks = b.transpose(b.reshape(x, (n * h, block_size, w, block_size * c)), (0, 2, 1, 3))
    return b.reshape(blocks, (n, h, w, c * block_size**2))
