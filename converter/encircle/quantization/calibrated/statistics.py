"""What calibration gathers of a tensor. These run in the child process, so they import only NumPy."""

import copy
import math

import numpy as np

from encircle.analysis.masks import SMALLEST_FILL
from encircle.ir.dtypes import Array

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
