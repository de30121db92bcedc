"""Measures how far a tensor is from the expected one."""

import math
from dataclasses import dataclass

import numpy as np

from encircle.analysis.masks import INFINITE
from encircle.ir import Array

SMALLEST_SCALE = 5e-3
"""No error is divided by less, since terms that cancel leave a tiny result with their own rounding errors."""


@dataclass(frozen=True)
class Difference:
    """The difference of two tensors.

    `error` is the largest difference over the largest value, and `sqnr` is in dB. Both may be infinite. `share` is the
    part of the values that is beyond the tolerance. Integers have no tolerance.
    """

    error: float
    sqnr: float
    share: float
    description: str
    has_right_shape: bool = True

    @property
    def agrees(self) -> bool:
        return not self.share

    @property
    def is_numeric(self) -> bool:
        """Whether the shapes are equal, and both sides have the same NaNs and infinities."""
        return math.isfinite(self.error)


EQUAL = Difference(0, math.inf, 0, "equal")


def incomparable(description: str, *, has_right_shape: bool = False) -> Difference:
    return Difference(math.inf, -math.inf, 1, description, has_right_shape)


def lack_of_signal(want: Array, *, is_constant: bool = False) -> str | None:
    """Say why a match with `want` would show little, if that is so. Most broken files give zeros or NaN."""
    finite = want[np.isfinite(want)]
    if not finite.size:
        return "has no finite value"
    if want.dtype.kind != "f" or (is_constant and not finite.any()):
        return None
    return "is almost zero" if np.abs(finite).max() < SMALLEST_SCALE / 100 else None


def measure(got: Array, want: Array, tolerance: float) -> Difference:
    if got.shape != want.shape:
        return incomparable(f"shape {list(got.shape)}, where the source gives {list(want.shape)}")
    if np.array_equal(got, want):
        return EQUAL
    if want.dtype.kind != "f":
        wrong = np.count_nonzero(got != want)
        close = _measure_finite(got.astype(np.float64), want.astype(np.float64), tolerance)
        return Difference(close.error, close.sqnr, wrong / want.size, f"{wrong:,} of {want.size:,} values differ")
    if got.dtype == want.dtype == np.float32 and (usual := _measure_usual(got.ravel(), want.ravel(), tolerance)):
        return usual

    finite = np.isfinite(got) & np.isfinite(want)
    if not finite.all():
        odd_got, odd_want = got[~finite], want[~finite]
        if wrong := np.count_nonzero((odd_got != odd_want) & ~(np.isnan(odd_got) & np.isnan(odd_want))):
            return incomparable(
                f"{wrong:,} of {want.size:,} values are NaN or infinite on one side only", has_right_shape=True
            )
        got, want = got[finite], want[finite]
    working = np.promote_types(want.dtype, np.float32)
    return _measure_finite(got.astype(working, copy=False), want.astype(working, copy=False), tolerance)


@np.errstate(all="ignore")
def _measure_usual(got: Array, want: Array, tolerance: float) -> Difference | None:
    """Measure as `_measure_finite` does but faster, or return None if float32 cannot hold the energies."""
    distance = got - want
    farthest, largest = float(np.abs(distance, out=distance).max()), float(max(want.max(), -want.min()))
    if not (1e-12 < farthest < 1e12 and 1e-12 < largest < 1e12):
        return None
    scale = max(largest, SMALLEST_SCALE)
    wrong = np.count_nonzero(distance > tolerance * scale) if farthest > tolerance * scale else 0
    error, signal, noise = farthest / scale, float(want @ want), float(distance @ distance)
    return Difference(error, _sqnr(signal, noise), wrong / want.size, _described(error, farthest, largest))


@np.errstate(all="ignore")
def _measure_finite(got: Array, want: Array, tolerance: float) -> Difference:
    distance, size = np.abs(got - want).ravel(), np.abs(want).ravel()
    if not distance.any():
        return EQUAL
    ordinary = size < INFINITE  # The fill of a mask must not set the scale for the other values.
    largest = float(size.max(where=ordinary, initial=0))
    errors = distance / np.maximum(size, max(largest, SMALLEST_SCALE))
    error, wrong = float(errors.max()), np.count_nonzero(errors > tolerance)
    signal, noise = (float(np.square(values[ordinary], dtype=np.float64).sum()) for values in (size, distance))
    sqnr = _sqnr(signal or size.size * SMALLEST_SCALE**2, noise)
    return Difference(error, sqnr, wrong / size.size, _described(error, distance.max(), largest))


def _sqnr(signal: float, noise: float) -> float:
    """Return the ratio of two energies in dB."""
    return 10 * float(np.log10(signal / noise)) if noise else math.inf


def _described(error: float, farthest: float, largest: float) -> str:
    return f"error {error:.1e} (off by {farthest:.3g}, the largest value is {largest:.3g})"
