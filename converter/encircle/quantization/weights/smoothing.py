"""Evens out the channels of a layer's input, and lets the weights make up for it (SmoothQuant, Xiao et al. 2023).

A few huge channels set the step in which a kernel rounds the whole row, and magnify the rounding of their weights. Both
noises grow with the length of the input times that of the weights, and that product is least where each channel has the
same size on both sides.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from encircle.ir import FLOAT32, Array, Builder, Constant, Graph, Op, Value
from encircle.passes.rewriting import Replacement, rewrite
from encircle.quantization.heuristics import MAX_SMOOTHING_FACTOR, MIN_SMOOTHING_GAIN, SMOOTHING_PRIOR
from encircle.quantization.measuring.row_moments import RowMoments


class Smoothing(NamedTuple):
    """Says that a layer reads (x - mean) * factors, and that the columns of its weights are divided by the factors."""

    factors: Constant
    mean: Constant | None = None

    def of_weights(self, weights: Constant) -> Constant:
        return Constant.derived(FLOAT32, weights.shape, np.divide, weights, self.factors)

    def of_input(self, b: Builder, x: Value) -> Value:
        return b.mul(b.sub(x, Value.holding(self.mean)) if self.mean else x, Value.holding(self.factors))


class Smoothed(NamedTuple):
    """Says how to read a matrix whose columns are divided by the factors of `smoothing`."""

    smoothing: Smoothing
    response: Constant | None
    """This is what the float weights make of the mean, which the bias takes without any rounding."""


def read_smoothed(graph: Graph, readers: Mapping[Op, tuple[Smoothed, Value]]) -> None:
    """Let each of these layers and lookups read its smoothed matrix. Layers with one input share its smoothing."""
    inputs: dict[tuple[Value, Smoothing], Value] = {}

    def replacement(b: Builder, op: Op) -> Replacement:
        if op not in readers:
            return None
        (smoothing, response), matrix = readers[op]
        if op.kind == "GATHER":
            return b.mul(b.redo(op, matrix, op.inputs[1])[0], Value.holding(smoothing.factors))
        x, _, *bias = op.inputs
        if (x, smoothing) not in inputs:
            inputs[x, smoothing] = smoothing.of_input(b, x)
        if response:
            bias = [b.add(bias[0], Value.holding(response)) if bias else Value.holding(response)]
        return b.redo(op, inputs[x, smoothing], matrix, *bias)

    rewrite(graph, replacement)


def choose_smoothing(moments: RowMoments, matrices: Sequence[Constant], *, centres: bool) -> Smoothing | None:
    """Return the smoothing for an input that these matrices multiply, or None if it would gain too little.

    With `centres`, the input's mean is subtracted too, which takes one more operator.
    """
    mean, squares = moments.sums / moments.count, moments.squares / moments.count
    spread = np.maximum(squares - mean**2, 0) if centres else squares
    of_weights = np.sum([_column_squares(matrix.load()) for matrix in matrices], 0)
    with np.errstate(all="ignore"):
        factors = (_with_prior(of_weights) / _with_prior(spread)) ** 0.25
        factors = (factors / np.median(factors)).clip(1 / MAX_SMOOTHING_FACTOR, MAX_SMOOTHING_FACTOR)
        noise_before = squares.sum() * of_weights.sum()
        noise_after = (spread * factors**2).sum() * (of_weights / factors**2).sum()
        gain = 10 * np.log10(noise_before / noise_after)
    if not (np.isfinite(gain) and gain >= MIN_SMOOTHING_GAIN):
        return None
    return Smoothing(Constant.of(factors, FLOAT32), Constant.of(mean, FLOAT32) if centres else None)


def _column_squares(matrix: Array) -> Array:
    squares: Array = np.einsum("rc,rc->c", matrix, matrix).astype(np.float64)
    return squares


def _with_prior(squares: Array) -> Array:
    """Raise the small channels, which may be small in the samples only."""
    raised: Array = squares + SMOOTHING_PRIOR * np.median(squares)
    return raised
