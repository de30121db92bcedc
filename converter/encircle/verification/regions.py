"""Describes where a tensor's values are expected to lie, and carries that back through a scaling or a layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from numpy.typing import ArrayLike

from encircle.ir import Array

_REACH = 4  # Normal values seldom lie further from zero.
_FAR = 30  # Ordinary weights change a magnitude by less than this factor.
_LARGEST = 1e18  # float32 holds the square of this, and int64 a few times its value.
_WIDTH_AT_A_LIMIT = 0.05  # This is a share of the limit. Nearer inputs would mostly show the source's own rounding.


class Kind(Enum):
    TYPICAL = auto()
    """Real inputs lie there, as a mean and a standard deviation say."""
    LIMIT = auto()
    """The model changes its behaviour there, but real inputs may never get there."""
    ZERO = auto()
    """Some values are exactly zero."""


@dataclass(frozen=True, eq=False)
class Region:
    """Normal values around `centre`. Both arrays have one shape, which broadcasts against the tensor's."""

    centre: Array
    spread: Array
    kind: Kind

    @property
    def unusual(self) -> Array:
        """For each element, whether standard normal values would miss the region."""
        return np.asarray((np.abs(self.centre) > _REACH) | (self.spread > _FAR) | (self.spread < 1 / _FAR))

    @property
    def is_new(self) -> bool:
        return self.kind is Kind.ZERO or bool(self.unusual.any())

    def before_scaling(self, scale: ArrayLike, shift: ArrayLike) -> "Region":
        """Return the region of x, if this is the region of `x * scale + shift`."""
        if self.kind is Kind.ZERO:
            return self
        return region((self.centre - np.asarray(shift)) / np.asarray(scale), self.spread / np.asarray(scale), self.kind)

    def before_layer(self, weights: Array, sums: Array) -> "Region | None":
        """Return the region of a linear layer's inputs, if ordinary ones miss this region of its results.

        Both matrices have a row for each input and a column for each result. `weights` has the norm of a kernel, which
        multiplies noise, and `sums` has its sum, which multiplies a constant.
        """
        inputs, results = weights.shape
        wanted = self.fitted([results])
        centre = np.broadcast_to(wanted.centre, results)
        if self.kind is Kind.ZERO or (self.kind is Kind.LIMIT and np.abs(centre).max() < _FAR):
            return None  # A small limit is that of an activation, such as ReLU6.
        # Each input is to add the same share to the spread of the results.
        gains = np.sqrt(inputs * np.mean(np.square(weights / wanted.spread), axis=1))
        found = region(0, 1 / gains, Kind.LIMIT)
        if np.linalg.norm(centre) > _FAR * np.linalg.norm(weights):
            solution = np.linalg.lstsq((sums * found.spread[:, None]).T, centre, rcond=1e-3)[0]
            found = around(solution * found.spread, found.spread)
        return found if found.is_new else None

    def fitted(self, shape: Sequence[int]) -> "Region":
        """Return this region for a tensor of `shape`.

        Along an axis that does not fit, one region covers all elements.
        """
        extra = max(self.centre.ndim - len(shape), 0)
        sizes = [*[1] * extra, *shape][len(shape) + extra - self.centre.ndim :]
        axes = tuple(axis for axis, size in enumerate(sizes) if self.centre.shape[axis] != size)
        centre = self.centre.mean(axes, keepdims=True)
        spread = np.hypot(self.centre.std(axes, keepdims=True), self.spread.mean(axes, keepdims=True))
        return replace(self, centre=centre.reshape(centre.shape[extra:]), spread=spread.reshape(spread.shape[extra:]))

    def reshaped(self, shape: Sequence[int]) -> "Region":
        return replace(self, centre=self.centre.reshape(shape), spread=self.spread.reshape(shape))

    def expanded(self, shape: Sequence[int]) -> "Region":
        fitted = self.fitted(shape)
        return replace(self, centre=np.broadcast_to(fitted.centre, shape), spread=np.broadcast_to(fitted.spread, shape))


def region(centre: ArrayLike, spread: ArrayLike, kind: Kind = Kind.TYPICAL) -> Region:
    """Make a region. An element that no input could reach, such as a limit of infinity, gets standard normal values."""
    centres, spreads = np.broadcast_arrays(np.asarray(centre, np.float64), np.abs(np.asarray(spread, np.float64)))
    if not centres.size:
        return region(0, 1, kind)
    is_sound = (np.abs(centres) + spreads <= _LARGEST) & (spreads >= 1 / _LARGEST)
    return Region(np.where(is_sound, centres, 0), np.where(is_sound, spreads, 1), kind)


def around(limit: Array, spread: ArrayLike = 1) -> Region:
    """Return a region on both sides of `limit`."""
    return region(limit, np.maximum(spread, np.abs(limit.astype(np.float64)) * _WIDTH_AT_A_LIMIT), Kind.LIMIT)


def joined(regions: Iterable[Region], shape: Sequence[int]) -> list[Region]:
    """Return each region that standard values miss, once. Those that concern different elements are merged."""
    found: list[Region] = []
    for each in regions:
        fitted = each.fitted(shape)
        if not fitted.is_new or any(is_same(fitted, other) for other in found):
            continue
        for position, other in enumerate(found):
            if other.kind is fitted.kind and not (other.unusual & fitted.unusual).any():
                centre = np.where(fitted.unusual, fitted.centre, other.centre)
                found[position] = region(centre, np.where(fitted.unusual, fitted.spread, other.spread), other.kind)
                break
        else:
            found.append(fitted)
    return found


def is_same(one: Region, other: Region) -> bool:
    same_values = np.array_equal(one.centre, other.centre) and np.array_equal(one.spread, other.spread)
    return one.kind is other.kind and same_values


STANDARD = region(0, 1)
ZEROS = region(0, 1, Kind.ZERO)
