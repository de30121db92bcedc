"""A tensor's twin holds it at the start of each axis. What lies behind a counted length is arbitrary, even NaN."""

from __future__ import annotations

import functools

from encircle.ir import dims
from encircle.ir.builder import Builder
from encircle.ir.dims import Dim, Shape
from encircle.ir.dtypes import BOOL, is_float
from encircle.ir.graph import Value
from encircle.ir.operators.table import replaced
from encircle.passes.padded_outputs.lengths import Lengths


class Twins:
    """The twins of one graph's tensors. Unless a method says otherwise, it takes the original and gives a twin."""

    def __init__(self, b: Builder, outer: Twins | None = None) -> None:
        self.b = b
        self.lengths: Lengths = Lengths(b, outer.lengths if outer else None)
        self.made: dict[Value, Value] = {}
        self.searches: dict[Value, tuple[Value, Value]] = {}
        """The true places of each mask, and their number. Exporters search a mask anew for each selection."""

    def __getitem__(self, x: Value) -> Value:
        if x.constant:
            return self.lengths.elements(x) if self.holds_lengths(x) else x
        return self.resized(self.made[x], self.bound(x.shape))

    def holds_lengths(self, x: Value) -> bool:
        return bool(x.constant and x.constant.symbolic) and self.lengths.is_counted(tuple(x.array.flat))

    def bound(self, shape: Shape) -> Shape:
        return tuple(map(self.lengths.longest, shape))

    def padded_axes(self, x: Value) -> list[int]:
        return [axis for axis, size in enumerate(x.shape) if self.lengths.is_counted(size)]

    def resized(self, twin: Value, shape: Shape) -> Value:
        """The same tensor in another amount of room, since equal lengths may have unequal bounds."""
        for axis, size in enumerate(shape):
            twin = self.b.slice(twin, axis, 0, dims.minimum(size, twin.shape[axis]))
        return self.b.pad(twin, [(0, size - own) for size, own in zip(shape, twin.shape, strict=True)])

    def rows(self, length: Dim) -> Value:
        """The number of each row that a twin of this length has room for."""
        return self.b.arange(self.lengths.longest(length))

    def filled(self, x: Value, fill: float, axes: tuple[int, ...] | None = None) -> Value:
        """With `fill` in the unused rows of `axes`, or of all axes."""
        b, twin = self.b, self[x]
        for axis in self.padded_axes(x):
            if axes is None or axis in axes:
                used = b.less(self.rows(x.shape[axis]), self.lengths.tensor(x.shape[axis]))
                used = b.reshape(used, replaced((1,) * x.rank, axis, used.size))
                if x.dtype == BOOL and not fill:
                    twin = b.binary("LOGICAL_AND", twin, used)
                elif is_float(x.dtype) or fill:
                    twin = b.select(used, twin, fill)
                else:
                    twin = b.mul(twin, b.cast(used, x.dtype))
        return twin

    def taken(self, twin: Value, places: Value, axis: int) -> Value:
        """A GATHER from `twin`, where the places for unused rows may lie outside it."""
        if twin.shape[axis] == 0:
            return self.b.full(replaced(twin.shape, axis, *places.shape), 0, twin.dtype)
        return self.b.gather(twin, self.b.clip(places, 0, twin.shape[axis] - 1), axis)

    def stretched(self, x: Value, shape: Shape, twin: Value | None = None) -> Value:
        """Ready to broadcast to the twin of `shape`. A counted length may turn out to be 1, which the twin hides."""
        twin, lengths = twin or self[x], self.lengths
        for axis in self.padded_axes(x):
            own, wanted = x.shape[axis], shape[axis - x.rank]
            if all(lengths.tensor(size) is lengths.tensor(own) for size in dims.parts(wanted, "broadcast") or [wanted]):
                twin = self.resized(twin, replaced(twin.shape, axis, lengths.longest(wanted)))
            else:
                twin = self.taken(twin, self.b.minimum(self.rows(wanted), lengths.tensor(own - 1)), axis)
        return twin

    def joined(self, parts: list[Value], lengths: list[Dim], axis: int) -> Value:
        """Twins with these true `lengths`, one after the other and without the gaps between them."""
        b, rows = self.b, self.rows(sum(lengths))
        gaps = []
        for place, part in enumerate(parts[:-1]):
            if self.lengths.is_counted(lengths[place]):
                is_behind = b.less(self.lengths.tensor(sum(lengths[: place + 1]) - 1), rows)
                gaps.append(
                    b.mul(b.cast(is_behind, rows.dtype), self.lengths.tensor(part.shape[axis] - lengths[place]))
                )
        whole = b.concat(parts, axis)
        return self.taken(whole, functools.reduce(b.add, gaps, rows), axis) if gaps else whole
