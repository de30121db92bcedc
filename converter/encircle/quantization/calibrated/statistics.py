"""What calibration gathers of a tensor. These run in the child process, so they import only NumPy."""

import math

import numpy as np

from encircle.ir.dtypes import Array

FILL = -1e4
"""Masks hide a score with this number, or a lower one."""


class Extremes:
    """Both start at 0, which every grid holds. A NaN stays."""

    def __init__(self) -> None:
        self.low = self.high = np.float32(0)
        self.is_empty = True

    def add(self, array: Array) -> None:
        self.low, self.high = array.min(initial=self.low), array.max(initial=self.high)
        self.is_empty &= not array.size


class LeastRowMaximum:
    """Of the rows that a mask does not hide in full. `length` is that of the longest row."""

    def __init__(self) -> None:
        self.least, self.length = math.inf, 1

    def add(self, array: Array) -> None:
        maxima = array.max(-1, initial=-np.inf)
        self.least = float(np.min(maxima, initial=self.least, where=maxima > FILL / 2))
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


class LeastAbove:
    """The least value, once each channel is raised to its floor."""

    def __init__(self, floors: Array) -> None:
        self.floors, self.least = floors, 0.0

    def add(self, array: Array) -> None:
        lows = array.reshape(-1, len(self.floors)).min(0, initial=0)
        self.least = min(self.least, float(np.maximum(lows, self.floors).min()))


class Arrays:
    """The tensor itself, in the first `count` runs."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.arrays: list[Array] = []

    def add(self, array: Array) -> None:
        if len(self.arrays) < self.count:
            self.arrays.append(array.copy())
