"""Declares the operators that move elements to positions known from shapes alone. Axes are never negative."""

import functools
import itertools
from typing import Any

import numpy as np

from encircle.errors import invalid_unless
from encircle.ir import dims
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import Array
from encircle.ir.graph import Op, Value
from encircle.ir.operators.table import Axes, Effect, Result, Scales, broadcast_shapes, common_size, operator, replaced
from encircle.ir.operators.versions import (
    INT8_THEN_INT16,
    always,
    rank_above,
)
from encircle.ir.operators.windows import Border, Slide, Window

Paddings = tuple[tuple[Dim, Dim], ...]
_mover = functools.partial(operator, effect=Effect.MOVES, scales=Scales.SHARED)
_copier = functools.partial(_mover, copies=True)
_rearranger = functools.partial(_copier, keeps_all=True)


def axis_after_reshape(old: Shape, new: Shape, axis: int) -> int | None:
    """Return the axis of the shape `new` that `axis` of `old` becomes, or None if the reshape splits or merges it."""
    before = dims.product(old[:axis])
    return next((at for at, size in enumerate(new) if size == old[axis] and dims.product(new[:at]) == before), None)


def _expect_sizes(shape: Shape) -> None:
    invalid_unless(not any(isinstance(dim, int) and dim < 0 for dim in shape), "{} holds a negative size", list(shape))


@_rearranger("RESHAPE", Axes.RESHAPED, moves=lambda x, shape: x.reshape(shape), operands=(0, "shape"))
def reshape(x: Value, *, shape: Shape) -> Result:
    _expect_sizes(shape)
    invalid_unless(not dims.differ(x.size, dims.product(shape)), "cannot reshape {} to {}", list(x.shape), list(shape))
    return x.dtype, shape


@operator("SQUEEZE", Axes.FIXED, Effect.MOVES, moves=lambda x: x.squeeze(), options="Squeeze")
def squeeze(x: Value) -> Result:
    """This serves only targets that cannot RESHAPE to a scalar."""
    return x.dtype, [size for size in x.shape if size != 1]


@_rearranger(
    "TRANSPOSE",
    Axes.PERMUTED,
    moves=lambda x, perm: x.transpose(perm),
    operands=(0, "perm"),
    versions={2: "int8", 3: "bool", 4: rank_above(4), 5: "int16", 6: rank_above(5), 8: rank_above(6)},
)
def transpose(x: Value, *, perm: tuple[int, ...]) -> Result:
    invalid_unless(sorted(perm) == list(range(x.rank)), "{} is no permutation of {} axes", list(perm), x.rank)
    return x.dtype, [x.shape[axis] for axis in perm]


@_mover(
    "CONCATENATION",
    Axes.ONE,
    moves=lambda *parts, axis: np.concatenate(parts, axis),
    keeps_all=True,
    options="Concatenation",
    versions={2: "int8", 3: "int16", 4: "uint32"},
)
def concatenation(*parts: Value, axis: int) -> Result:
    alike = len({(part.dtype, part.rank) for part in parts}) == 1
    invalid_unless(alike, "cannot join tensors of different types or ranks: {}", parts[:4])
    return parts[0].dtype, [
        dims.total(sizes)
        if position == axis
        else functools.reduce(lambda a, b: common_size(a, b, "sizes to join"), sizes)
        for position, sizes in enumerate(zip(*(part.shape for part in parts), strict=True))
    ]


@_copier(
    "SPLIT",
    Axes.ONE,
    moves=lambda x, axis, count: np.split(x, count, axis),
    operands=("axis", 0),
    options="Split",
    implied=lambda op: {"num_splits": len(op.outputs)},
    versions={2: "int8", 3: "int32", 4: "int16"},
)
def split(x: Value, *, axis: int, count: int) -> list[Result]:
    return [(x.dtype, replaced(x.shape, axis, x.shape[axis] // count))] * count


@_copier(
    "SPLIT_V",
    Axes.ONE,
    moves=lambda x, axis, sizes: np.split(x, list(itertools.accumulate(sizes))[:-1], axis),
    operands=(0, "sizes", "axis"),
    options="SplitV",
    implied=lambda op: {"num_splits": len(op.outputs)},
    versions={2: "int8"},
)
def split_unevenly(x: Value, *, axis: int, sizes: Shape) -> list[Result]:
    _expect_sizes(sizes)
    common_size(dims.total(sizes), x.shape[axis], "the sum of the parts and the size to split")
    return [(x.dtype, replaced(x.shape, axis, size)) for size in sizes]


@_copier(
    "STRIDED_SLICE",
    Axes.EACH,
    moves=lambda x, begin, end, strides: x[tuple(map(slice, begin, end, strides))],
    operands=(0, "begin", "end", "strides"),
    options="StridedSlice",
    versions={2: "int8", 3: "bool", 4: rank_above(4), 7: "uint32"},
)
def strided_slice(x: Value, *, begin: Shape, end: Shape, strides: Shape) -> Result:
    """On every axis, 0 <= begin <= end <= size and the stride is positive."""
    return x.dtype, [dims.ceil_divide(b - a, stride) for a, b, stride in zip(begin, end, strides, strict=True)]


@_copier(
    "SLICE",
    Axes.EACH,
    moves=lambda x, begin, size: x[tuple(slice(a, a + n) for a, n in zip(begin, size, strict=True))],
    operands=(0, "begin", "size"),
    versions={2: "int8", 4: "int16", 5: rank_above(4), 6: "uint32"},
)
def slice_(x: Value, *, begin: Shape, size: Shape) -> Result:
    return x.dtype, size


def _pad(x: Array, fill: Array | int = 0, *, paddings: Any, mode: Any = None) -> Array:
    return np.pad(x, paddings, mode.lower()) if mode else np.pad(x, paddings, constant_values=fill)


def _pad_window(op: Op) -> Window:
    return Window(tuple(Slide(before=before) for before, _ in op.attrs["paddings"][1:3]), Border.FILLED)


_padder = functools.partial(_mover, evaluate=_pad, versions={2: "int8", 3: "int16", 4: rank_above(4), 5: "bool"})


@_padder("PAD", Axes.EACH, operands=(0, "paddings"), keeps_all=True, window=_pad_window, options="Pad")
@_padder("PADV2", Axes.EACH, operands=(0, "paddings", 1), keeps_all=True, window=_pad_window, options="PadV2")
@_padder("MIRROR_PAD", Axes.EACH, operands=(0, "paddings"), options="MirrorPad", versions=INT8_THEN_INT16)
def pad(x: Value, fill: Value | None = None, *, paddings: Paddings, mode: str = "") -> Result:
    """No amount is negative. MIRROR_PAD's `mode` is REFLECT or SYMMETRIC."""
    for size, amounts in zip(x.shape, paddings, strict=True) if mode else ():
        too_wide = any(amount != 0 and dims.at_least(amount, size + (mode == "SYMMETRIC")) for amount in amounts)
        invalid_unless(not too_wide, "an axis of {} is too short to mirror {}", size, list(amounts))
    return x.dtype, [before + size + after for size, (before, after) in zip(x.shape, paddings, strict=True)]


@_rearranger(
    "TILE",
    Axes.EACH,
    moves=lambda x, multiples: np.tile(x, multiples),
    operands=(0, "multiples"),
    versions={3: "int8"},
)
def tile(x: Value, *, multiples: Shape) -> Result:
    _expect_sizes(multiples)
    invalid_unless(len(multiples) == x.rank, "{} repeats for {} axes", len(multiples), x.rank)
    return x.dtype, [size * times for size, times in zip(x.shape, multiples, strict=True)]


@_rearranger(
    "BROADCAST_TO",
    Axes.EXPANDED,
    moves=lambda x, shape: np.broadcast_to(x, shape),
    operands=(0, "shape"),
    versions={2: always, 3: "int8 int16"},  # Version 1 was withdrawn.
)
def broadcast_to(x: Value, *, shape: Shape) -> Result:
    _expect_sizes(shape)
    broadcast_shapes(x.shape, shape)
    return x.dtype, shape


@_rearranger(
    "REVERSE_V2",
    Axes.REVERSED,
    moves=lambda x, axes: np.flip(x, axes),
    operands=(0, "axes"),
    versions={2: "bool", 3: "int8"},
)
def reverse(x: Value, *, axes: tuple[int, ...]) -> Result:
    return x.dtype, x.shape


def _depth_to_space(x: Array, block_size: int) -> Array:
    n, h, w, _ = x.shape
    blocks = x.reshape(n, h, w, block_size, block_size, -1)
    return blocks.swapaxes(2, 3).reshape(n, h * block_size, w * block_size, -1)


@_mover("DEPTH_TO_SPACE", Axes.FIXED, evaluate=_depth_to_space, options="DepthToSpace", versions={2: "int8"})
def depth_to_space(x: Value, *, block_size: int) -> Result:
    n, h, w, c = x.shape
    invalid_unless(not dims.differ(c % block_size**2, 0), "{} channels do not fill blocks of {}", c, block_size)
    return x.dtype, (n, h * block_size, w * block_size, c // block_size**2)


@_mover("SPACE_TO_DEPTH", Axes.FIXED, options="SpaceToDepth", versions={2: "int8"})
def space_to_depth(x: Value, *, block_size: int) -> Result:
    n, h, w, c = x.shape
    invalid_unless(
        not dims.differ(h % block_size + w % block_size, 0), "{}x{} does not fill blocks of {}", h, w, block_size
    )
    return x.dtype, (n, h // block_size, w // block_size, c * block_size**2)
