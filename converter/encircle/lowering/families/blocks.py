"""Moving blocks of pixels between the image axes and the channels."""

import math
from dataclasses import replace

import numpy as np

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir.builder import Builder
from encircle.ir.dtypes import FLOAT32, is_float
from encircle.ir.graph import Value
from encircle.lowering.arguments import ints
from encircle.lowering.families.transposed_convolution import convolve_transposed
from encircle.lowering.limits import limit_table
from encircle.lowering.registry import lowering
from encircle.lowering.windows import Ints, Window, channels_first, channels_last, explicit_windows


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
    """A transposed convolution whose kernel puts each element of a block in its place."""
    unsupported_unless(is_float(x.dtype), f"{x.dtype} is not supported")
    block, image = ints(block_shape, "block_shape"), b.as_dims(image_shape)
    windows = explicit_windows(block, strides, dilations, pads)
    counts, area = list(map(Window.count, windows, image)), math.prod(block)
    batch, channels = x.shape[0], x.shape[1] // area
    trimmed = [
        replace(window, after=window.extent(count) - window.before - size)
        for window, count, size in zip(windows, counts, image, strict=True)
    ]
    limit_table(area**2)
    placing = b.constant(np.eye(area).reshape(area, 1, *block), FLOAT32)
    y = convolve_transposed(b, b.reshape(x, (batch * channels, area, *counts)), placing, None, trimmed)
    return b.reshape(y, (batch, channels, *image))
