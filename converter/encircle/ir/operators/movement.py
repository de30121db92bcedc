"""Operators that move elements to places known from shapes alone. Axes are never negative."""

import functools
import itertools

import numpy as np

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import Array
from encircle.ir.graph import Value
from encircle.ir.operators.table import Result, broadcast_shapes, common_size, operator, replaced

Paddings = tuple[tuple[Dim, Dim], ...]


def _expect_sizes(shape: Shape) -> None:
    invalid_unless(not any(isinstance(dim, int) and dim < 0 for dim in shape), "{} holds a negative size", list(shape))


@operator("RESHAPE", moves=lambda x, shape: x.reshape(shape), operands=(0, "shape"))
def reshape(x: Value, *, shape: Shape) -> Result:
    _expect_sizes(shape)
    invalid_unless(not dims.differ(x.size, dims.product(shape)), "cannot reshape {} to {}", list(x.shape), list(shape))
    return x.dtype, shape


@operator("SQUEEZE", moves=lambda x: x.squeeze())
def squeeze(x: Value) -> Result:
    """Only for targets that cannot RESHAPE to a scalar."""
    return x.dtype, [size for size in x.shape if size != 1]


@operator("TRANSPOSE", moves=lambda x, perm: x.transpose(perm), operands=(0, "perm"))
def transpose(x: Value, *, perm: tuple[int, ...]) -> Result:
    invalid_unless(sorted(perm) == list(range(x.rank)), "{} is no permutation of {} axes", list(perm), x.rank)
    return x.dtype, [x.shape[axis] for axis in perm]


@operator("CONCATENATION", moves=lambda *parts, axis: np.concatenate(parts, axis))
def concatenation(*parts: Value, axis: int) -> Result:
    alike = len({(part.dtype, part.rank) for part in parts}) == 1
    invalid_unless(alike, "cannot join tensors of different types or ranks: {}", parts[:4])
    return parts[0].dtype, [
        sum(sizes) if place == axis else functools.reduce(lambda a, b: common_size(a, b, "sizes to join"), sizes)
        for place, sizes in enumerate(zip(*(part.shape for part in parts), strict=True))
    ]


@operator("PACK", moves=lambda *parts, axis: np.stack(parts, axis))
def pack(*parts: Value, axis: int) -> Result:
    return parts[0].dtype, (*parts[0].shape[:axis], len(parts), *parts[0].shape[axis:])


@operator("UNPACK", moves=lambda x, axis, count: list(np.moveaxis(x, axis, 0)))
def unpack(x: Value, *, axis: int, count: int) -> list[Result]:
    return [(x.dtype, replaced(x.shape, axis))] * count


@operator("SPLIT", moves=lambda x, axis, count: np.split(x, count, axis), operands=("axis", 0))
def split(x: Value, *, axis: int, count: int) -> list[Result]:
    return [(x.dtype, replaced(x.shape, axis, x.shape[axis] // count))] * count


@operator(
    "SPLIT_V",
    moves=lambda x, axis, sizes: np.split(x, list(itertools.accumulate(sizes))[:-1], axis),
    operands=(0, "sizes", "axis"),
)
def split_unevenly(x: Value, *, axis: int, sizes: Shape) -> list[Result]:
    _expect_sizes(sizes)
    common_size(sum(sizes), x.shape[axis], "the sum of the parts and the size to split")
    return [(x.dtype, replaced(x.shape, axis, size)) for size in sizes]


@operator(
    "STRIDED_SLICE",
    moves=lambda x, begin, end, strides: x[tuple(map(slice, begin, end, strides))],
    operands=(0, "begin", "end", "strides"),
)
def strided_slice(x: Value, *, begin: Shape, end: Shape, strides: Shape) -> Result:
    """On every axis, 0 <= begin <= end <= size and the stride is positive."""
    return x.dtype, [dims.ceil_divide(b - a, stride) for a, b, stride in zip(begin, end, strides, strict=True)]


@operator(
    "SLICE",
    moves=lambda x, begin, size: x[tuple(slice(a, a + n) for a, n in zip(begin, size, strict=True))],
    operands=(0, "begin", "size"),
)
def slice_(x: Value, *, begin: Shape, size: Shape) -> Result:
    return x.dtype, size


@operator("PAD", evaluate=lambda x, paddings: np.pad(x, paddings), operands=(0, "paddings"))
@operator(
    "PADV2", evaluate=lambda x, fill, paddings: np.pad(x, paddings, constant_values=fill), operands=(0, "paddings", 1)
)
@operator("MIRROR_PAD", evaluate=lambda x, paddings, mode: np.pad(x, paddings, mode.lower()), operands=(0, "paddings"))
def pad(x: Value, fill: Value | None = None, *, paddings: Paddings, mode: str = "") -> Result:
    """No amount is negative. MIRROR_PAD's `mode` is REFLECT or SYMMETRIC."""
    return x.dtype, [before + size + after for size, (before, after) in zip(x.shape, paddings, strict=True)]


@operator("TILE", moves=lambda x, multiples: np.tile(x, multiples), operands=(0, "multiples"))
def tile(x: Value, *, multiples: Shape) -> Result:
    _expect_sizes(multiples)
    invalid_unless(len(multiples) == x.rank, "{} repeats for {} axes", len(multiples), x.rank)
    return x.dtype, [size * times for size, times in zip(x.shape, multiples, strict=True)]


@operator("BROADCAST_TO", moves=lambda x, shape: np.broadcast_to(x, shape), operands=(0, "shape"))
@operator("FILL", moves=lambda x, shape: np.broadcast_to(x, shape), operands=("shape", 0))
def broadcast_to(x: Value, *, shape: Shape) -> Result:
    _expect_sizes(shape)
    broadcast_shapes(x.shape, shape)
    return x.dtype, shape


@operator("REVERSE_V2", moves=lambda x, axes: np.flip(x, axes), operands=(0, "axes"))
def reverse(x: Value, *, axes: tuple[int, ...]) -> Result:
    return x.dtype, x.shape


def _depth_to_space(x: Array, block_size: int) -> Array:
    n, h, w, _ = x.shape
    blocks = x.reshape(n, h, w, block_size, block_size, -1)
    return blocks.swapaxes(2, 3).reshape(n, h * block_size, w * block_size, -1)


@operator("DEPTH_TO_SPACE", evaluate=_depth_to_space)
def depth_to_space(x: Value, *, block_size: int) -> Result:
    n, h, w, c = x.shape
    invalid_unless(not dims.differ(c % block_size**2, 0), "{} channels do not fill blocks of {}", c, block_size)
    return x.dtype, (n, h * block_size, w * block_size, c // block_size**2)


@operator("SPACE_TO_DEPTH")
def space_to_depth(x: Value, *, block_size: int) -> Result:
    n, h, w, c = x.shape
    invalid_unless(
        not dims.differ(h % block_size + w % block_size, 0), "{}x{} does not fill blocks of {}", h, w, block_size
    )
    return x.dtype, (n, h // block_size, w // block_size, c * block_size**2)
