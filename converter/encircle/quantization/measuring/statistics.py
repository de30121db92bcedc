"""Gathers statistics of tensors. This runs in the child process, so it imports only NumPy."""

import copy
import math
from typing import NamedTuple

import numpy as np

from encircle.analysis.masks import SMALLEST_FILL
from encircle.runtimes.runner import Array

_LONG_ROW = 1024
"""Short rows are joined to about this length, since NumPy is slow to reduce many short ones."""


class Extremes:
    """Tracks the minimum and the maximum of each channel along the last axis, or of the whole tensor.

    Both start at 0, which must be representable anyway. A NaN propagates.
    """

    def __init__(self, channels: int = 1) -> None:
        self.low = self.high = np.zeros(channels, np.float32)
        self.rows = 0

    def add(self, array: Array) -> None:
        channels = len(self.low)
        rows = array.size // channels
        joined = math.gcd(rows, 2 ** (_LONG_ROW // channels).bit_length())
        folded = array.reshape(-1, joined * channels)
        self.low = np.minimum(self.low, folded.min(0, initial=0).reshape(joined, -1).min(0))
        self.high = np.maximum(self.high, folded.max(0, initial=0).reshape(joined, -1).max(0))
        self.rows += rows

    def times(self, factors: Array) -> "Extremes":
        """Return the extremes after each channel is multiplied by its positive factor."""
        scaled = copy.copy(self)
        scaled.low, scaled.high = self.low * factors, self.high * factors
        return scaled


class LeastRowMaximum:
    """Tracks the least maximum of all rows and of those that are not fully masked, and the longest row's length."""

    def __init__(self, axis: int = -1) -> None:
        self.axis, self.of_all, self.of_unmasked, self.length = axis, math.inf, math.inf, 1

    def add(self, array: Array) -> None:
        maxima = array.max(self.axis, initial=-np.inf)
        self.of_all = float(np.min(maxima, initial=self.of_all))
        self.of_unmasked = float(np.min(maxima, initial=self.of_unmasked, where=maxima > -SMALLEST_FILL / 2))
        self.length = max(self.length, array.shape[self.axis])


class LeastPerExponent:
    """Tracks the least positive number for each float32 exponent."""

    def __init__(self) -> None:
        self.least = np.full(256, np.inf, np.float32)

    def add(self, array: Array) -> None:
        positive = array[array > 0]
        np.minimum.at(self.least, positive.view(np.int32) >> 23, positive)

    def least_from(self, bound: float) -> float:
        """Return the least tracked number that is at least `bound`, or infinity."""
        return float(self.least.min(initial=np.inf, where=self.least >= bound))


class Arrays:
    """Keeps the contents of the tensor from the first `count` runs."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.arrays: list[Array] = []

    def add(self, array: Array) -> None:
        if len(self.arrays) < self.count:
            self.arrays.append(array.copy())


class RowPower:
    """Tracks the geometric mean of the rows' mean squares, which a few huge rows do not sway."""

    def __init__(self) -> None:
        self.logarithms, self.rows = 0.0, 0

    def add(self, array: Array) -> None:
        array = np.atleast_1d(array)
        powers = np.einsum("...i,...i->...", array, array) / max(array.shape[-1], 1)
        counted = powers[np.isfinite(powers) & (powers > 0)]
        self.logarithms += float(np.log(counted).sum(dtype=np.float64))
        self.rows += counted.size

    @property
    def typical(self) -> float:
        return math.exp(self.logarithms / self.rows) if self.rows else 0.0


class Window(NamedTuple):
    """Describes the part of its input that a layer reads for one output. Each tuple is for height and width."""

    size: tuple[int, ...] = ()
    """It is empty for a layer that reads single rows."""
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    is_padded: bool = False
    groups: int = 1


class Moments:
    """Tracks the mean and the covariance of the windows that a layer multiplies by its weights, for each group.

    At most `per_sample` windows of each sample are picked, at random.
    """

    def __init__(self, window: Window, per_sample: int, *, with_covariance: bool) -> None:
        self.window, self.per_sample, self.with_covariance, self.count = window, per_sample, with_covariance, 0
        self.origin = self.sums = self.products = np.zeros((), np.float32)

    def add(self, array: Array) -> None:
        if not array.size:
            return
        rows = np.ascontiguousarray(self._rows(array))
        if not self.count:  # Sums around a first guess of the mean do not cancel in float32.
            self.origin = rows.mean(1, keepdims=True)
        rows = rows - self.origin
        self.count += rows.shape[1]
        self.sums = self.sums + rows.sum(1, keepdims=True)
        if self.with_covariance:
            products = rows.mT @ rows
            self.products = np.add(products, self.products, out=products)

    @property
    def mean(self) -> Array:
        """The shape is [groups, 1, inputs]."""
        return self.origin + self.sums / self.count

    @property
    def covariance(self) -> Array:
        """The shape is [groups, inputs, inputs]."""
        offset = self.sums / self.count
        return self.products / self.count - offset.mT * offset

    def _rows(self, array: Array) -> Array:
        """Return the picked windows, in the shape [groups, windows, inputs]."""
        size, strides, dilations, is_padded, groups = self.window
        random = np.random.default_rng(self.count)
        if not size:
            rows = array.reshape(-1, array.shape[-1])
            return rows[None, random.permutation(len(rows))[: self.per_sample]]
        spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(size, dilations, strict=True)]
        if is_padded:
            totals = [
                max(span - (n - 1) % stride - 1, 0)
                for n, span, stride in zip(array.shape[1:3], spans, strides, strict=True)
            ]
            array = np.pad(array, [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(array, tuple(spans), (1, 2))
        windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
        indices = random.permutation(math.prod(windows.shape[:3]))[: self.per_sample]
        picked: Array = windows[np.unravel_index(indices, windows.shape[:3])]
        by_group = picked.reshape(len(indices), groups, -1, math.prod(size))
        return by_group.transpose(1, 0, 3, 2).reshape(groups, len(indices), -1)
