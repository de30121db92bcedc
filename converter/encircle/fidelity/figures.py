"""Turns the results of a noisy model and of its source into one figure in dB, for each kind of data.

Each function takes one array for each sample. It returns None if the source's results show nothing, and adds
`standard_errors` over the samples to the noise.
"""

import math
from collections.abc import Sequence

import numpy as np

from encircle.analysis.masks import INFINITE
from encircle.ir import Array

_LENGTH_SLACK = 0.1
"""A length that comes from rounding may differ by this fraction, or by 1."""
_SCORE_SLACK = 0.1
"""A detector's score may move by this fraction of the largest. That lets only rows at the threshold come or go."""
_QUANTILES = np.linspace(0.01, 0.99, 99)


def sqnr_of_values(results: Sequence[Array], references: Sequence[Array], standard_errors: float = 0) -> float | None:
    """Return the energy of the source's values over that of the differences. The fill of a mask counts for neither."""
    signal, noises = 0.0, []
    for result, reference in zip(results, references, strict=True):
        expected = reference.astype(np.float64)
        ordinary = np.abs(expected) < INFINITE
        expected = expected[ordinary]
        signal += float(np.square(expected).sum())
        noises.append(float(np.square(result[ordinary] - expected).sum()))
    return _decibels(signal, noises, standard_errors)


def sqnr_of_scores(results: Sequence[Array], references: Sequence[Array], standard_errors: float = 0) -> float | None:
    """Return the SQNR of scores that an app compares with a threshold. An error within the slack counts a tenth."""
    slack = _SCORE_SLACK * max(float(each.max(initial=0)) for each in references)
    pairs = zip(results, references, strict=True)
    forgiven = [ours - 0.9 * np.clip(ours - theirs, -slack, slack) for ours, theirs in pairs]
    return sqnr_of_values(forgiven, references, standard_errors)


@np.errstate(all="ignore")
def sqnr_of_logits(results: Sequence[Array], references: Sequence[Array], standard_errors: float = 0) -> float | None:
    """Return the SQNR of the square roots of the probabilities that logits give along their last axis.

    The noise is about half of the Kullback-Leibler divergence, so 10 dB stand for a perplexity that is a fifth higher.
    """
    ours, theirs = ([_root_of_softmax(each) for each in side] for side in (results, references))
    return sqnr_of_values(ours, theirs, standard_errors)


def sqnr_of_decisions(wrong: Sequence[Array], standard_errors: float = 0) -> float | None:
    """Return the figure of indices, given which of them are wrong: 10 dB for one in ten, and 20 for one in a hundred.

    One standard error is forgiven, since among a few samples one close call is a large share.
    """
    counts = [float(np.count_nonzero(each)) for each in wrong]
    return _decibels(sum(each.size for each in wrong), counts, standard_errors - 1)


def sqnr_of_stretched(results: Sequence[Array], references: Sequence[Array]) -> float | None:
    """Return the figure of signals whose lengths differ by rounding, so that their elements cannot be paired.

    What a shift in time leaves alone is compared: the quantiles of the values, and those of their steps.
    """
    figures = []
    for ours, theirs in zip(results, references, strict=True):
        sizes = zip(ours.shape, theirs.shape, strict=True)
        if any(abs(size - wanted) > max(_LENGTH_SLACK * wanted, 1) for size, wanted in sizes):
            return -math.inf
    pairs = [
        (ours, theirs) for ours, theirs in zip(results, references, strict=True) if min(ours.size, theirs.size) > 1
    ]
    for order in (0, 1):
        got, want = ([_quantiles(pair[side], order) for pair in pairs] for side in (0, 1))
        figures.append(sqnr_of_values(got, want))
    return min((figure for figure in figures if figure is not None), default=None)


def _quantiles(signal: Array, order: int) -> Array:
    return np.quantile(np.diff(signal.astype(np.float64).ravel(), order), _QUANTILES)


def _root_of_softmax(logits: Array) -> Array:
    roots = np.exp((logits - logits.max(-1, keepdims=True, initial=-np.inf)) / 2, dtype=np.float32)
    normalized: Array = roots / np.linalg.norm(roots, axis=-1, keepdims=True)
    return normalized


def _decibels(signal: float, noises: Sequence[float], standard_errors: float) -> float | None:
    if not signal:
        return None
    if not math.isfinite(sum(noises)):
        return -math.inf
    noise = sum(noises) + standard_errors * float(np.std(noises)) * math.sqrt(len(noises))
    return 10 * math.log10(signal / noise) if noise > 0 else math.inf
