"""Stands in for each tensor with a padded one, whose shape does not depend on the data.

The padded tensor holds the original at the start of each axis. What lies behind a counted length is arbitrary, even
NaN.
"""

from __future__ import annotations

import functools

from encircle.ir import BOOL, Builder, Dim, Shape, Value, dims, is_float
from encircle.ir.dims import Atom
from encircle.ir.operators.table import replaced
from encircle.passes.padded_outputs.lengths import Lengths


class PaddedTensors:
    """Holds the padded tensors of one graph. A method's `x` is an original tensor, and it returns a padded one."""

    def __init__(self, lengths: Lengths, known: set[Atom]) -> None:
        self.b, self.lengths = lengths.b, lengths
        self.known = known
        """These symbols follow from the sizes of the model's inputs, so they stay dynamic."""
        self.made: dict[Value, Value] = {}
        self.searches: dict[Value, tuple[Value, Value]] = {}
        """This holds each mask's true indices and their number. Exporters search a mask anew for each selection."""

    def within(self, b: Builder) -> PaddedTensors:
        """Return the padded tensors of the subgraph that `b` builds."""
        return PaddedTensors(Lengths(b, self.lengths.max_length, self.lengths), self.known)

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

    def resized(self, padded: Value, shape: Shape) -> Value:
        """Cut or extend the padding to `shape`, since equal lengths may have unequal bounds."""
        for axis, size in enumerate(shape):
            padded = self.b.slice(padded, axis, 0, dims.minimum(size, padded.shape[axis]))
        return self.b.pad(padded, [(0, size - own) for size, own in zip(shape, padded.shape, strict=True)])

    def rows(self, length: Dim) -> Value:
        """Return the index of each row that a padded axis of this length has."""
        return self.b.arange(self.lengths.longest(length))

    def filled(self, x: Value, fill: float, axes: tuple[int, ...] | None = None, padded: Value | None = None) -> Value:
        """Return the padded `x`, or `padded`, with `fill` in the rows that `x` does not use on `axes` or on all."""
        b, padded = self.b, padded or self[x]
        for axis in self.padded_axes(x):
            if axes is None or axis in axes:
                used = b.less(self.rows(x.shape[axis]), self.lengths.tensor(x.shape[axis]))
                used = b.reshape(used, replaced((1,) * x.rank, axis, used.size))
                if x.dtype == BOOL and not fill:
                    padded = b.binary("LOGICAL_AND", padded, used)
                elif is_float(x.dtype) or fill:
                    padded = b.select(used, padded, fill)
                else:
                    padded = b.mul(padded, b.cast(used, x.dtype))
        return padded

    def taken(self, padded: Value, indices: Value, axis: int) -> Value:
        """Gather from a padded tensor, where the indices for unused rows may lie outside it."""
        if padded.shape[axis] == 0:
            return self.b.full(replaced(padded.shape, axis, *indices.shape), 0, padded.dtype)
        return self.b.gather(padded, self.b.clip(indices, 0, padded.shape[axis] - 1), axis)

    def stretched(self, x: Value, shape: Shape, padded: Value | None = None) -> Value:
        """Prepare `x` to broadcast to the padded `shape`. A counted length may be 1, which the padding hides."""
        padded, lengths = padded or self[x], self.lengths
        for axis in self.padded_axes(x):
            own, wanted = x.shape[axis], shape[axis - x.rank]
            if all(lengths.tensor(size) is lengths.tensor(own) for size in dims.parts(wanted, "broadcast") or [wanted]):
                padded = self.resized(padded, replaced(padded.shape, axis, lengths.longest(wanted)))
            else:
                padded = self.taken(padded, self.b.minimum(self.rows(wanted), lengths.tensor(own - 1)), axis)
        return padded

    def joined(self, parts: list[Value], lengths: list[Dim], axis: int) -> Value:
        """Concatenate padded tensors with these true `lengths`, without the gaps between them."""
        b, rows = self.b, self.rows(sum(lengths))
        gaps = []
        for position, part in enumerate(parts[:-1]):
            if self.lengths.is_counted(lengths[position]):
                is_behind = b.less(self.lengths.tensor(sum(lengths[: position + 1]) - 1), rows)
                gaps.append(
                    b.mul(b.cast(is_behind, rows.dtype), self.lengths.tensor(part.shape[axis] - lengths[position]))
                )
        whole = b.concat(parts, axis)
        return self.taken(whole, functools.reduce(b.add, gaps, rows), axis) if gaps else whole
