"""Finds the parts of a tensor: groups of channels so different in size that the larger would hide the smaller."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from encircle.analysis.masks import INFINITE
from encircle.errors import first_few
from encircle.fidelity.meanings import INDICES, PROBABILITIES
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


class Part(NamedTuple):
    elements: Array
    """This marks its elements, and broadcasts to each sample."""
    are_indices: bool = False
    are_scores: bool = False
    """Whether these are probabilities beside other values, as a detector's scores are beside its boxes."""

    def label(self, name: str) -> str:
        """Name this part of the tensor `name`, as in y[:, 4:84]."""
        axes = [axis for axis, size in enumerate(self.elements.shape) if size > 1]
        if self.elements.all():
            return name
        if len(axes) > 1:
            return f"{name}[{np.count_nonzero(self.elements):,} values from {np.argwhere(self.elements)[0].tolist()}]"
        edges = np.flatnonzero(np.diff(self.elements.ravel(), prepend=False, append=False)).reshape(-1, 2)
        runs = first_few([f"{start}:{end}" if end > start + 1 else str(start) for start, end in edges])
        before = "..., " if 0 < axes[0] == self.elements.ndim - 1 else ":, " * axes[0]
        return f"{name}[{before}{runs if len(edges) == 1 else f'({runs})'}]"


def find_parts(samples: Sequence[Array], pieces: Array | None, first_axis: int = 0) -> list[Part]:
    """Return the parts of a float output, given its samples and the pieces that the graph joins into it.

    All probabilities are one part, and so are all indices. The rest is split by the size of its pieces, and then by
    that of its channels, which finds parts however they were joined.
    """
    pieces = np.zeros((1,) * samples[0].ndim, int) if pieces is None else pieces
    numbers = np.unique(pieces[pieces >= 0])
    groups = np.zeros(len(numbers), int)
    if len(numbers) > 1:
        extremes = np.array([_extremes(samples, pieces == number) for number in numbers])
        groups = group_by_magnitude(magnitudes_of(*extremes.T), min_share=0)
    probabilities = pieces == PROBABILITIES
    parts = [Part(probabilities, are_scores=not probabilities.all()), Part(pieces == INDICES, are_indices=True)]
    for group in np.unique(groups):
        among = np.isin(pieces, numbers[groups == group])
        channels = parts_by_magnitude(samples, among, first_axis)
        parts += [Part(among & (channels == number)) for number in np.unique(channels)]
    return [part for part in parts if part.elements.any()]


def _extremes(samples: Sequence[Array], among: Array) -> tuple[float, float]:
    """Return the least and the largest of the marked values, or zeros if they are too few to tell their size."""
    values = np.concatenate([each[among & (np.abs(each) < np.float32(INFINITE))] for each in samples])
    return (values.min(), values.max()) if np.count_nonzero(values) >= _MIN_VALUES else (0, 0)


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


def parts_by_magnitude(samples: Sequence[Array], among: Array | None = None, first_axis: int = 0) -> Array:
    """Return the number of each element's part, in a shape that broadcasts to each sample of a tensor.

    The parts lie along the last axis that has any, from `first_axis` on.
    Only the elements that `among` marks are looked at.
    """
    rank = samples[0].ndim
    counted = [
        (np.abs(each) < np.float32(INFINITE)) & (each != 0) & (True if among is None else among) for each in samples
    ]
    for axis in reversed(range(first_axis, rank)):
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
