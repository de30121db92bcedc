"""Rounds weights one input at a time, and lets the later ones make up for the error so far.

This is GPTQ (Frantar et al. 2022), in the form that needs no inverse (LDLQ, Chee et al. 2023).
"""

from collections.abc import Callable

import numpy as np

from encircle.ir.dtypes import Array

_DAMPING = 0.01
"""Of the mean variance, added to each input's: the samples do not show every direction that inputs take."""
_BLOCK = 32


def round_with_feedback(weights: Array, covariance: Array, nearest: Callable[[Array, int], Array]) -> Array:
    """The weights [..., outputs, inputs] on their grid, so that inputs of that covariance meet the least error.

    `nearest(column, place)` gives the grid's real numbers next to the weights [..., outputs] of the input at `place`.
    """
    variances = np.diagonal(covariance, axis1=-2, axis2=-1)
    order = np.argsort(-variances.reshape(-1, weights.shape[-1]).sum(0))  # the most weighty have the most to help them
    shares = _shares(covariance[..., order, :][..., order])
    exact = np.ascontiguousarray(weights.mT[..., order, :], np.float32)
    rounded, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[..., block, :] + shares[..., block, :start] @ errors[..., :start, :]
        for step, place in enumerate(order[block], start):
            recent = shares[..., step : step + 1, start:step] @ errors[..., start:step, :]
            rounded[..., place, :] = nearest(wanted[..., step - start, :] + recent[..., 0, :], place)
            errors[..., step, :] = exact[..., step, :] - rounded[..., place, :]
    return rounded.mT


def _shares(covariance: Array) -> Array:
    """At [i, j]: how much of the error of input j's weight goes to that of the later input i."""
    size = covariance.shape[-1]
    level = np.trace(covariance, axis1=-2, axis2=-1)[..., None, None] / size
    damped = covariance / np.where(level > 0, level, np.inf) + _DAMPING * np.eye(size)
    upper = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1]
    return np.ascontiguousarray(upper.mT / np.diagonal(upper, axis1=-2, axis2=-1)[..., None], np.float32)
