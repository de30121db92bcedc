"""Tells whether the quantized weights of a layer add up to more than an accumulator allows."""

import math

import numpy as np

from encircle.ir import Array, Constant

_LARGEST_WEIGHT = 255
"""An 8-bit weight lies at most this far from its zero point."""


def weights_exceed(weights: Constant, zero_point: int | Array, axis: int, budgets: Array) -> bool:
    """Return whether the magnitudes of some channel's weights add up to more than its budget."""
    others = tuple(other for other in range(len(weights.shape)) if other != axis)
    if math.prod(weights.shape[other] for other in others) * _LARGEST_WEIGHT <= budgets.min(initial=np.inf):
        return False
    return bool((np.abs(weights.load().astype(np.int16) - zero_point).sum(others, np.int64) > budgets).any())
