"""Stretches the narrow channels of a tensor, which would get few of its steps. The layers around it undo that."""

import numpy as np

from encircle.ir.dtypes import Array
from encircle.ir.graph import Graph, Op, Value
from encircle.quantization.accuracy.channels import Channels
from encircle.quantization.accuracy.layers import bias_of, floats, has_one_scale, set_weights, unname
from encircle.quantization.calibrated.gates import floor_of
from encircle.quantization.calibrated.job import Job
from encircle.quantization.calibrated.weights import along_channels
from encircle.quantization.native.layers import channels_of

_STRENGTH = 0.8
"""Below 1, a narrow channel keeps some room for values that the samples did not have."""
_LARGEST_FACTOR = 32
_FEW_ROWS = 4
"""Among so few values a channel is narrow by chance. The doubt fades as they get more."""
_SWEEPS = 4


def equalize_channels(graph: Graph, job: Job) -> bool:
    channels = Channels(graph, job)
    extremes = job.observed.extremes
    tensors = {x: ties for x, ties in channels.ties.items() if ties.any() and x in extremes}
    if not tensors:
        return False
    filled = np.zeros(channels.count)
    for x, ties in tensors.items():
        np.maximum.at(filled, ties, filled_shares(x, job))
    factors = np.maximum(filled, _LARGEST_FACTOR ** (-1 / _STRENGTH)) ** -_STRENGTH
    factors[0] = 1
    if layers := [layer for layer in channels.layers if has_one_scale(layer, job)]:
        for _ in range(_SWEEPS):
            factors = _balanced(layers, channels, factors, filled)
    factors = factors.astype(np.float32)
    _apply(channels, factors)
    extremes |= {x: extremes[x].times(factors[ties]) for x, ties in tensors.items()}  # which spares a run
    return bool((factors != 1).any())


def filled_shares(x: Value, job: Job) -> Array:
    """Each channel's range over the widest one's, as far as the tensor's users tell values apart."""
    found = job.observed.extremes[x]
    widths = found.high - np.maximum(found.low, floor_of(x))
    return np.minimum(_shares(widths) + _FEW_ROWS / max(found.rows, 1), 1)


def _shares(widths: Array) -> Array:
    """Of the widest. A tensor that the samples say nothing about stays as it is."""
    widest = widths.max()
    return widths / widest if 0 < widest < np.inf else np.ones_like(widths)


def _balanced(layers: list[Op], channels: Channels, factors: Array, filled: Array) -> Array:
    """For layers with one scale: a channel's factor widens its rows in one layer, and narrows its columns in the next.

    Each moves to where both fill the same share of their range (Nagel et al. 2019).
    """
    grown, shrunk = filled * factors, np.zeros(channels.count)
    rows = np.zeros(channels.count)
    for layer in layers:
        sources, results = channels.of(layer.inputs[0]), channels.of(layer.output)
        weights = _shares(np.abs(_rescaled(layer, factors[sources], factors[results])))
        np.maximum.at(rows, *_largest_by(weights, along_channels(layer, results)))
        np.maximum.at(shrunk, *_largest_by(weights, _along_inputs(layer, sources)))
    grown = np.where(rows > 0, np.sqrt(rows * grown), grown)
    moves = (shrunk > 0) & (grown > 0)
    moves[0] = False
    balanced: Array = factors * np.sqrt(np.divide(shrunk, grown, out=np.ones_like(grown), where=moves))
    return balanced.clip(_LARGEST_FACTOR**-2, _LARGEST_FACTOR**2)


def _largest_by(weights: Array, ties: Array) -> tuple[Array, Array]:
    """The ties, which broadcast over the weights, each with the largest weight that it meets."""
    shape = (1,) * (weights.ndim - ties.ndim) + ties.shape
    return ties.ravel(), weights.max(tuple(axis for axis, size in enumerate(shape) if size == 1)).ravel()


def _along_inputs(layer: Op, vector: Array) -> Array:
    """An entry for each input channel, in a shape that broadcasts over the weights."""
    outputs, depth = channels_of(layer.output), channels_of(layer.inputs[1])
    if layer.kind == "DEPTHWISE_CONV_2D":
        return vector.repeat(outputs // len(vector))
    groups = len(vector) // depth
    return vector if groups == 1 else vector.reshape(groups, 1, 1, depth).repeat(outputs // groups, 0)


def _rescaled(layer: Op, sources: Array, results: Array) -> Array:
    weights: Array = layer.inputs[1].array * along_channels(layer, results) / _along_inputs(layer, sources)
    return weights


def _apply(channels: Channels, factors: Array) -> None:
    for layer in channels.layers:
        sources, results = factors[channels.of(layer.inputs[0])], factors[channels.of(layer.output)]
        if (sources != 1).any() or (results != 1).any():
            set_weights(layer, _rescaled(layer, sources, results), bias_of(layer) * results)
    for op, constant in channels.constants:
        if ((results := factors[channels.of(op.output)]) != 1).any():
            op.replace_input(constant, floats(constant.array * results))
    for x, ties in channels.ties.items():
        if (factors[ties] != 1).any():
            unname(x)
