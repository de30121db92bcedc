"""Stands in for each tensor with a padded one, whose shape does not depend on the data.

The padded tensor holds the original at the start of each axis. What lies behind a counted length is arbitrary, even
NaN.
"""

from __future__ import annotations

import functools

from encircle.analysis.intervals import Span, Spans
from encircle.errors import unsupported_unless
from encircle.ir import BOOL, Builder, Dim, Shape, Value, dims, is_float
from encircle.ir.operators.table import replaced
from encircle.passes.dynamic_dimensions import emit_dim

_LONGEST = 1 << 27
"""A bound above this only says that sizes are int32."""


class Lengths(Spans):
    """Knows the bounds of the counted lengths, and the tensors that hold them at run time."""

    def __init__(self, b: Builder, outer: Lengths | None = None) -> None:
        super().__init__(outer)
        self.b = b
        self._tensors: dict[Dim, Value] = dict(outer._tensors) if outer else {}

    def define(self, symbol: Dim, tensor: Value, span: Span) -> None:
        self._tensors[symbol] = self.b.reshape(tensor, [1])
        self.assume(symbol, span)

    def longest(self, dim: Dim) -> Dim:
        """Return the largest size that `dim` can have, which is its size in a padded tensor."""
        if not self.is_counted(dim):
            return dim
        most = dims.maximum(self.span(dim)[1], 0)
        unsupported_unless(
            not dims.at_least(most, _LONGEST), "the length of its result has no known bound for --pad-outputs"
        )
        return most

    def tensor(self, dim: Dim) -> Value:
        """Return `dim` as an int32 vector of one element."""
        if not self.is_counted(dim):
            return self.b.sizes([dim])
        if dim not in self._tensors:
            self._tensors[dim] = emit_dim(self.b, dim, self.tensor, may_compare=True)
        return self._tensors[dim]

    def elements(self, x: Value) -> Value:
        """Compute at run time a constant that holds counted lengths."""
        sizes = x.array.ravel().tolist()
        return self.b.cast(self.b.reshape(self.b.concat([*map(self.tensor, sizes)], 0), x.shape), x.dtype)


class PaddedTensors:
    """Holds the padded tensors of one graph. A method's `x` is an original tensor, and it returns a padded one."""

    def __init__(self, b: Builder, outer: PaddedTensors | None = None) -> None:
        self.b = b
        self.lengths: Lengths = Lengths(b, outer.lengths if outer else None)
        self.made: dict[Value, Value] = {}
        self.searches: dict[Value, tuple[Value, Value]] = {}
        """This holds each mask's true indices and their number. Exporters search a mask anew for each selection."""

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

    def filled(self, x: Value, fill: float, axes: tuple[int, ...] | None = None) -> Value:
        """Return the padded `x` with `fill` in the unused rows of `axes`, or of all axes."""
        b, padded = self.b, self[x]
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
