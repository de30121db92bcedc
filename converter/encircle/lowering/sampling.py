"""Reading an image at coordinates that the graph computes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim
from encircle.ir.dtypes import INT32
from encircle.ir.graph import Value
from encircle.lowering.windows import channels_last


class Tap(NamedTuple):
    """A neighbour of each coordinate along one axis. The places are whole numbers, held as floats."""

    places: Value
    weights: Value


def linear_taps(b: Builder, coordinates: Value) -> list[Tap]:
    below = b.emit("FLOOR", coordinates)
    fraction = b.sub(coordinates, below)
    return [Tap(below, b.sub(1, fraction)), Tap(b.add(below, 1), fraction)]


def clamped(b: Builder, tap: Tap, size: Dim) -> Tap:
    return Tap(b.clip(tap.places, 0, size - 1), tap.weights)


def framed(b: Builder, x: Value) -> Value:
    """Return the images in a frame of zeros. A weight of zero would not do, since a pixel may be infinite or NaN."""
    return b.pad(x, [(0, 0), (0, 0), *[(1, 1)] * (x.rank - 2)])


def in_frame(b: Builder, tap: Tap, size: Dim) -> Tap:
    """Return the tap for the framed image. Any place outside the image lands on the frame."""
    return Tap(b.clip(b.add(tap.places, 1), 0, size + 1), tap.weights)


def sample(
    b: Builder,
    x: Value,
    images: Value,
    taps: Sequence[Sequence[Tap]],
    combine: Callable[[Value, Value], Value] | None = None,
) -> Value:
    """The sum of the weighted neighbours, channels last. `images` are places in the batch, shaped as the taps."""
    batch, channels, *sizes = x.shape
    pixels = b.reshape(channels_last(b, x), (batch * dims.product(sizes), channels))
    corners: list[tuple[Value, list[Value]]] = [(images, [])]
    for size, neighbours in zip(sizes, taps, strict=True):
        steps = [(b.cast(tap.places, INT32), tap.weights) for tap in neighbours]
        corners = [
            (b.add(b.mul(index, size), step), [*weights, weight])
            for index, weights in corners
            for step, weight in steps
        ]
    terms = [
        b.mul(b.gather(pixels, index, 0), b.unsqueeze(functools.reduce(b.mul, weights), -1))
        for index, weights in corners
    ]
    return functools.reduce(combine or b.add, terms)
