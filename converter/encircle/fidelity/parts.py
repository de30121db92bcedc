"""Finds the parts of a tensor: groups of channels so different in size that the larger would hide the smaller."""

from collections.abc import Sequence

import numpy as np

from encircle.analysis.masks import INFINITE
from encircle.ir import Array

_PART_RATIO = 16
"""A part is at least this many times smaller than the one before it, so a shared scale costs it four bits."""
_GAP_RATIO = 4
"""No channel lies in a gap of this ratio between two parts. Sizes that fall off smoothly are one part."""
_NEGLIGIBLE = 1e-7
"""A channel below this fraction of the largest holds only the rounding errors of float32."""
_MIN_SHARE = 1 / 16
"""A smaller share of an axis is taken for dead channels, which most trained networks have."""
_MIN_VALUES = 8
"""A channel with fewer values besides 0 may be small by chance."""


def group_by_magnitude(magnitudes: Array, min_share: float = _MIN_SHARE) -> Array:
    """Return the number of each channel's part, given its largest absolute value. Part 0 has the largest values.

    Channels of magnitude 0 are in part 0, and a group of less than `min_share` of all joins the part before it.
    """
    parts = np.zeros(len(magnitudes), np.intp)
    order = np.argsort(-magnitudes, kind="stable")
    order = order[magnitudes[order] > _NEGLIGIBLE * magnitudes.max(initial=0)]
    falling = magnitudes[order]
    gaps = np.flatnonzero(falling[1:] * _GAP_RATIO <= falling[:-1]) + 1
    starts = [0]
    for gap in gaps:
        if falling[gap] * _PART_RATIO <= falling[starts[-1]]:
            starts.append(int(gap))
    for start, end in zip(starts[1:], [*starts[2:], len(order)], strict=False):
        if end - start >= min_share * len(magnitudes):
            parts[order[start:]] += 1
    return parts


def magnitudes_of(low: Array, high: Array) -> Array:
    """Return the magnitude of each channel from its extremes.

    All channels within [0, 1] get that of the largest of them, since a rare class is no part of its own.
    """
    magnitudes = np.maximum(-low, high)
    are_probabilities = (low >= 0) & (high <= 1)
    return np.where(are_probabilities, magnitudes.max(initial=0, where=are_probabilities), magnitudes)


def parts_by_magnitude(samples: Sequence[Array], among: Array | None = None) -> Array:
    """Return the number of each element's part, in a shape that broadcasts to each sample of a tensor.

    The parts lie along the last axis that has any. Only the elements that `among` marks are looked at.
    """
    rank = samples[0].ndim
    counted = [(np.abs(each) < INFINITE) & (each != 0) & (True if among is None else among) for each in samples]
    for axis in reversed(range(rank)):
        if samples[0].shape[axis] < 2 or len({each.shape[axis] for each in samples}) > 1:
            continue
        others = tuple(other for other in range(rank) if other != axis)
        is_known = sum(np.sum(mask, others) for mask in counted) >= _MIN_VALUES
        if np.count_nonzero(is_known) < 2:
            continue
        pairs = list(zip(samples, counted, strict=True))
        low = np.min([each.min(others, initial=0, where=mask) for each, mask in pairs], 0)
        high = np.max([each.max(others, initial=0, where=mask) for each, mask in pairs], 0)
        parts = group_by_magnitude(np.where(is_known, magnitudes_of(low, high), 0))
        if parts.any():
            return np.expand_dims(parts, others)
    return np.zeros((1,) * rank, np.intp)
