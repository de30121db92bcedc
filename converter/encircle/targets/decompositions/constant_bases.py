"""Decomposes POW of a constant base, for targets that have EXP but no POW."""

import math

import numpy as np

from encircle.ir import FLOAT32, FLOAT64, INT32, Array, Builder, Value
from encircle.targets.decompositions.registry import FLOATS, decomposes

_LAST_EXACT_EXPONENT = 149
"""The least float32 is 0.5 to this power."""


@decomposes("POW", of=FLOATS)
def power_of_constant(b: Builder, x: Value, y: Value) -> Value | None:
    """Compute the power with EXP. As in C's `pow`, any base to the power of 0 is 1, and so is 1 to any power."""
    if not x.is_constant:
        return None
    bases = x.array.astype(FLOAT64)
    with np.errstate(all="ignore"):
        magnitude = _magnitude(b, np.abs(bases), y)
    return b.mul(magnitude, _sign(b, bases, y)) if np.signbit(bases).any() else magnitude


def _magnitude(b: Builder, bases: Array, y: Value) -> Value:
    """Raise positive bases to `y`. The whole part of `y` is looked up, since EXP gives less than 8 for 2 cubed."""
    distinct, rows = np.unique(bases, return_inverse=True)
    reach = _exact_reach(distinct)
    table = distinct[:, None] ** np.arange(-reach, reach + 1)
    whole = b.cast(b.select(b.less(b.emit("ABS", y), reach + 1), y, 0), INT32)
    indices = b.add(whole, rows.reshape(bases.shape) * table.shape[1] + reach)
    looked_up = b.gather(b.constant(table.ravel().astype(FLOAT32), FLOAT32), indices, 0)

    rest, logarithms = b.sub(y, b.cast(whole, FLOAT32)), np.log(bases)
    exponent = b.mul(rest, logarithms)
    # Zero times infinity would be NaN, where the factor is 1.
    if not np.isfinite(logarithms).all():
        exponent = b.select(b.equal(rest, 0), 0, exponent)
    if not logarithms.all():
        exponent = b.select(b.equal(b.like(logarithms, y), 0), 0, exponent)
    return b.mul(looked_up, b.emit("EXP", exponent))


def _exact_reach(bases: Array) -> int:
    """Return the largest exponent, of either sign, at which float32 holds the power of some base exactly."""
    bases = bases[np.isfinite(bases) & (bases != 0) & (bases != 1)]
    for reach in range(1, _LAST_EXACT_EXPONENT):
        powers = np.stack([bases ** (reach + 1), bases ** -(reach + 1)])
        is_exact = (powers.astype(FLOAT32) == powers) & np.isfinite(powers) & (powers != 0)
        bases = bases[is_exact.any(axis=0)]
        if not bases.size:
            return reach
    return _LAST_EXACT_EXPONENT


def _sign(b: Builder, bases: Array, y: Value) -> Value:
    """Return the sign of the power: that of the base for an odd exponent, and NaN for a root of a negative base."""
    is_odd = b.equal(b.sub(y, b.mul(b.emit("FLOOR", b.mul(y, 0.5)), 2)), 1)
    of_whole = b.select(is_odd, b.like(np.copysign(1, bases), y), 1)
    of_fraction = np.where((bases < 0) & np.isfinite(bases), math.nan, 1)
    return b.select(b.equal(b.emit("FLOOR", y), y), of_whole, of_fraction)
