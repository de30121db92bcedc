"""Lowers the operators that read a tensor's shape or rearrange its elements."""

import math

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.frontend.lowering.engine.registry import lowering
from encircle.frontend.lowering.families.convolution import convolve_transposed
from encircle.frontend.lowering.helpers.arguments import IntList, fixed, ints, sizes
from encircle.frontend.lowering.helpers.sliding_windows import (
    Ints,
    Window,
    channels_first,
    channels_last,
    explicit_windows,
)
from encircle.frontend.onnx.work_limits import limit_table
from encircle.ir import FLOAT32, INT64, Builder, Dim, Value, dims, is_float
from encircle.ir.builder import axis_of


@lowering("Shape")
def shape_of(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.sizes(x.shape[start:end], INT64)


@lowering("Size")
def size_of(b: Builder, x: Value) -> Value:
    return b.constant(x.size, INT64)


@lowering("Reshape", limits="the length of the shape must be known")
def reshape(b: Builder, x: Value, shape: IntList = (), *, allowzero: int = 0) -> Value:
    wanted = list(sizes(b, shape))
    invalid_unless(wanted.count(-1) <= 1, "shape {} has more than one -1", wanted)
    if not allowzero:
        invalid_unless(0 not in wanted[x.rank :], "shape {} copies an axis that {} lacks", wanted, x)
        for axis, (size, own) in enumerate(zip(wanted, x.shape, strict=False)):
            wanted[axis] = dims.if_equal(size, 0, own, size) if _may_be_code(size) else size
    if any(size == -1 or dims.is_data(size) for size in wanted):
        given = dims.product(dims.if_negative(size, 1, size) if _may_be_code(size) else size for size in wanted)
        unsupported_unless(given != 0 or -1 not in wanted, f"the -1 of shape {wanted} could be any size")
        rest = x.size // (dims.maximum(given, 1) if _may_be_code(given) else given)
        wanted = [dims.if_equal(size, -1, rest, size) if _may_be_code(size) else size for size in wanted]
    return b.reshape(x, wanted)


def _may_be_code(size: Dim) -> bool:
    """Return whether `size` may be Reshape's special 0 or -1.

    A size computed from other shapes is assumed not to be.
    """
    return isinstance(size, int) or dims.is_data(size)


@lowering("Flatten")
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    invalid_unless(-x.rank <= axis <= x.rank, "axis {} is outside a tensor of {} axes", axis, x.rank)
    return b.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@lowering("Squeeze", limits="constant axes; without axes, known sizes")
def squeeze(b: Builder, x: Value, axes: IntList = ()) -> Value:
    named = ints(axes, "axes")
    if not named:
        return b.reshape(x, [size for size in fixed(x.shape, "without axes, every size") if size != 1])
    for axis in named:
        invalid_unless(not dims.differ(x.shape[axis_of(axis, x.rank)], 1), "axis {} of {} is not of size 1", axis, x)
    return b.squeeze(x, *named)


@lowering("Unsqueeze", limits="constant axes")
def unsqueeze(b: Builder, x: Value, axes: IntList) -> Value:
    return b.unsqueeze(x, *ints(axes, "axes"))


@lowering("Transpose")
def transpose(b: Builder, x: Value, *, perm: tuple[int, ...] | None = None) -> Value:
    return b.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@lowering("Concat")
def concat(b: Builder, *parts: Value, axis: int = 1) -> Value:
    return b.concat(parts, axis)


@lowering("Expand", limits="the length of the shape must be known")
def expand(b: Builder, x: Value, shape: Value) -> Value:
    return b.broadcast_to(x, sizes(b, shape))


@lowering("Tile", since=6)
def tile(b: Builder, x: Value, repeats: Value) -> Value:
    multiples = sizes(b, repeats)
    return x if multiples == (1,) * x.rank else b.emit("TILE", x, multiples=multiples)


@lowering("DepthToSpace")
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    if _is_builtin_order(mode):
        return channels_first(b, b.emit("DEPTH_TO_SPACE", channels_last(b, x), block_size=blocksize))
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    blocks = b.transpose(b.reshape(x, (batch, depth, blocksize, blocksize, height, width)), (0, 1, 4, 2, 5, 3))
    return b.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@lowering("SpaceToDepth")
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    if _is_builtin_order(mode):
        return channels_first(b, b.emit("SPACE_TO_DEPTH", channels_last(b, x), block_size=blocksize))
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = b.transpose(b.reshape(x, (batch, channels, rows, blocksize, columns, blocksize)), (0, 1, 3, 5, 2, 4))
    return b.reshape(blocks, (batch, channels * blocksize**2, rows, columns))


def _is_builtin_order(mode: str) -> bool:
    invalid_unless(mode in ("DCR", "CRD"), "'{}' is not a mode", mode)
    return mode == "DCR"


@lowering("Col2Im", limits="floats only; block_shape is constant")
def columns_to_image(
    b: Builder,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Lower Col2Im as a transposed convolution whose kernel moves each element of a block to its position."""
    unsupported_unless(is_float(x.dtype), f"{x.dtype} is not supported")
    block, image = ints(block_shape, "block_shape"), b.as_dims(image_shape)
    windows = explicit_windows(block, strides, dilations, pads)
    counts, area = list(map(Window.count_on, windows, image)), math.prod(block)
    batch, channels = x.shape[0], x.shape[1] // area
    trimmed = [
        window._replace(after=window.extent(count) - window.before - size)
        for window, count, size in zip(windows, counts, image, strict=True)
    ]
    limit_table(area**2)
    placing = b.constant(np.eye(area).reshape(area, 1, *block), FLOAT32)
    y = convolve_transposed(b, b.reshape(x, (batch * channels, area, *counts)), placing, None, trimmed)
    return b.reshape(y, (batch, channels, *image))
