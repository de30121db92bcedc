"""Growing and cropping a tensor at its borders."""

from collections.abc import Sequence

from encircle.errors import invalid_unless, unsupported_unless
from encircle.ir import dims
from encircle.ir.builder import Builder, Operand, axis_of
from encircle.ir.dims import Dim
from encircle.ir.graph import Value
from encircle.lowering.arguments import IntList, ints, sizes
from encircle.lowering.registry import lowering

Margins = Sequence[tuple[Dim, Dim]]
"""What each axis gains before and after. Negative amounts crop."""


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
    amounts, places = sizes(b, pads), _places(x, axes)
    invalid_unless(len(amounts) == 2 * len(places), "{} pads for {} axes", len(amounts), len(places))
    given = dict(zip(places, zip(amounts, amounts[len(places) :], strict=False), strict=True))
    margins = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode == "constant":
        return _fill(b, x, margins, value or 0)
    return _repeat(b, _crop(b, x, margins), _gains(margins), mode)


@lowering("CenterCropPad")
def center_crop_pad(b: Builder, x: Value, shape: Value, *, axes: tuple[int, ...] | None = None) -> Value:
    margins: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, size in zip(_places(x, axes), sizes(b, shape), strict=True):
        gain = size - x.shape[axis]
        before = dims.if_negative(gain, -(-gain // 2), gain // 2)
        margins[axis] = before, gain - before
    return _fill(b, x, margins, 0)


def _places(x: Value, axes: IntList | None) -> list[int]:
    return [axis_of(axis, x.rank) for axis in (range(x.rank) if axes is None else ints(axes, "axes"))]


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
            places = b.sub(b.arange(before + size + after), before)
            x = b.gather(x, _sources(b, places, size, mode), axis)
    return x


def _sources(b: Builder, places: Value, size: Dim, mode: str) -> Value:
    """For each place of the padded axis, the index of the element that it repeats."""
    if mode == "edge":
        return b.clip(places, 0, size - 1)
    if mode == "wrap":
        return b.binary("FLOOR_MOD", places, size)
    period = dims.maximum(2 * size - 2, 1)
    phase = b.binary("FLOOR_MOD", places, period)
    return b.minimum(phase, b.sub(period, phase))
