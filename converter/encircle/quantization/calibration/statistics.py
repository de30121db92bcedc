"""Gathers statistics of tensors. This runs in the child process, so it imports only NumPy."""

import copy
import math
from typing import NamedTuple

import numpy as np

from encircle.analysis.masks import SMALLEST_FILL
from encircle.ir.dtypes import Array

# What calibration gathers of a tensor. These run in the child process, so they import only NumPy.

_LONG_ROW = 1024
"""NumPy is slow to reduce many short rows, so several are laid side by side."""


class Extremes:
    """For each channel along the last axis, or for the whole tensor. Both start at 0, which every grid holds.

    A NaN stays.
    """

    def __init__(self, channels: int = 1) -> None:
        self.low = self.high = np.zeros(channels, np.float32)
        self.rows = 0

    def add(self, array: Array) -> None:
        channels = len(self.low)
        rows = array.size // channels
        abreast = math.gcd(rows, 2 ** (_LONG_ROW // channels).bit_length())
        folded = array.reshape(-1, abreast * channels)
        self.low = np.minimum(self.low, folded.min(0, initial=0).reshape(abreast, -1).min(0))
        self.high = np.maximum(self.high, folded.max(0, initial=0).reshape(abreast, -1).max(0))
        self.rows += rows

    def times(self, factors: Array) -> "Extremes":
        """Those of the tensor whose channels have these positive factors."""
        scaled = copy.copy(self)
        scaled.low, scaled.high = self.low * factors, self.high * factors
        return scaled


class LeastRowMaximum:
    """Of all rows, and of those that a mask would not have hidden whole. `length` is that of the longest row."""

    def __init__(self) -> None:
        self.of_all, self.of_shown, self.length = math.inf, math.inf, 1

    def add(self, array: Array) -> None:
        maxima = array.max(-1, initial=-np.inf)
        self.of_all = float(np.min(maxima, initial=self.of_all))
        self.of_shown = float(np.min(maxima, initial=self.of_shown, where=maxima > -SMALLEST_FILL / 2))
        self.length = max(self.length, array.shape[-1])


class LeastOfOctaves:
    """For each power of two, the least positive number from there to the next."""

    def __init__(self) -> None:
        self.least = np.full(256, np.inf, np.float32)

    def add(self, array: Array) -> None:
        positive = array[array > 0]
        np.minimum.at(self.least, positive.view(np.int32) >> 23, positive)

    def first_from(self, bound: float) -> float:
        return float(self.least.min(initial=np.inf, where=self.least >= bound))


class Arrays:
    """The tensor itself, in the first `count` runs."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.arrays: list[Array] = []

    def add(self, array: Array) -> None:
        if len(self.arrays) < self.count:
            self.arrays.append(array.copy())


# What these passes gather of a tensor. It runs in the child process, so it imports only NumPy.


class RowPower:
    """The mean square of a typical row. As a geometric mean, it is not swayed by a few huge rows."""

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
    """How a layer reads its input. Each pair is for height and width."""

    size: tuple[int, ...] = ()
    """Empty for a layer that reads single rows."""
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    is_padded: bool = False
    groups: int = 1


class Moments:
    """The mean and the covariance of the windows that a layer multiplies with its weights, for each group.

    Only `each_run` windows of a sample count, which are picked at random.
    """

    def __init__(self, window: Window, each_run: int, *, with_covariance: bool) -> None:
        self.window, self.each_run, self.with_covariance, self.count = window, each_run, with_covariance, 0
        self.origin = self.sums = self.products = np.zeros((), np.float32)

    def add(self, array: Array) -> None:
        if not array.size:
            return
        rows = np.ascontiguousarray(self._rows(array))
        if not self.count:  # sums around a first guess of the mean do not cancel in float32
            self.origin = rows.mean(1, keepdims=True)
        rows = rows - self.origin
        self.count += rows.shape[1]
        self.sums = self.sums + rows.sum(1, keepdims=True)
        if self.with_covariance:
            products = rows.mT @ rows
            self.products = np.add(products, self.products, out=products)

    @property
    def mean(self) -> Array:
        """[groups, 1, inputs]"""
        return self.origin + self.sums / self.count

    @property
    def covariance(self) -> Array:
        """[groups, inputs, inputs]"""
        offset = self.sums / self.count
        return self.products / self.count - offset.mT * offset

    def _rows(self, array: Array) -> Array:
        """[groups, windows, inputs]"""
        size, strides, dilations, is_padded, groups = self.window
        random = np.random.default_rng(self.count)
        if not size:
            rows = array.reshape(-1, array.shape[-1])
            return rows[None, random.permutation(len(rows))[: self.each_run]]
        spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(size, dilations, strict=True)]
        if is_padded:
            totals = [
                max(span - (n - 1) % step - 1, 0)
                for n, span, step in zip(array.shape[1:3], spans, strides, strict=True)
            ]
            array = np.pad(array, [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(array, tuple(spans), (1, 2))
        windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
        places = random.permutation(math.prod(windows.shape[:3]))[: self.each_run]
        picked: Array = windows[np.unravel_index(places, windows.shape[:3])]
        by_group = picked.reshape(len(places), groups, -1, math.prod(size))
        return by_group.transpose(1, 0, 3, 2).reshape(groups, len(places), -1)
