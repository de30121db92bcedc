"""Resizing as products with matrices: the last resort, for a target that cannot gather."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from encircle.ir.builder import Builder
from encircle.ir.dims import Shape
from encircle.ir.dtypes import FLOAT32
from encircle.ir.graph import Value
from encircle.targets.decompositions.network import resize_bilinear, resize_nearest
from encircle.targets.decompositions.registry import FLOATS, decomposes

_LONGEST = 1024
"""The work grows with the square of an axis."""


def resize_by_products(
    resize: Callable[..., Value], b: Builder, x: Value, *, size: Shape, **attrs: Any
) -> Value | None:
    """The matrix for an axis is what resizing makes of the identity."""
    for axis, wanted in enumerate(size, 1):
        length = x.shape[axis]
        if not isinstance(length, int) or not isinstance(wanted, int) or length > _LONGEST:
            return None
        if wanted != length:
            identity = b.constant(np.eye(length).reshape(1, length, 1, length), FLOAT32)
            matrix = b.reshape(resize(b, identity, size=(wanted, 1), **attrs), (wanted, length))
            x = b.move_axis(b.emit("FULLY_CONNECTED", b.move_axis(x, axis, -1), matrix), -1, axis)
    return x


decomposes("RESIZE_BILINEAR", of=FLOATS)(functools.partial(resize_by_products, resize_bilinear))
decomposes("RESIZE_NEAREST_NEIGHBOR", of=FLOATS)(functools.partial(resize_by_products, resize_nearest))
