"""Equalizes the ranges of a tensor's channels, with factors that the layers around it undo."""

import numpy as np

from encircle.ir.dtypes import FLOAT32, Array
from encircle.ir.graph import Graph, Op, Value
from encircle.passes.patterns import is_per_channel
from encircle.quantization.calibration.int8_weights import along_channels
from encircle.quantization.calibration.job import Job
from encircle.quantization.calibration.ranges import floor_of
from encircle.quantization.kernels.qparams import reals
from encircle.quantization.kernels.weighted_layers import channels_of
from encircle.quantization.tuning.float_layers import (
    bias_of,
    floats,
    has_one_scale,
    is_editable,
    moves_rows,
    set_weights,
    unname,
)

# Finds the channels that can take a positive factor for free, because weights before and after them make up for it.

_HOMOGENEOUS = ("RELU", "LEAKY_RELU", "ABS", "MAX_POOL_2D")
"""f(s * x) = s * f(x), for a positive s."""
_OF_EQUALS = ("ADD", "SUB", "MAXIMUM", "MINIMUM")
"""The same, if both operands have the factor."""


class Channels:
    """`ties` gives each channel of a tensor a number below `count`. Equal numbers need equal factors, and 0 takes none.

    The factors go into the `layers`, and into the `constants`, which get those of their operator's result.
    """

    def __init__(self, graph: Graph, job: Job) -> None:
        self.ties: dict[Value, Array] = {}
        self.layers: list[Op] = []
        self.constants: list[tuple[Op, Value]] = []
        self._roots = [0]
        for op in (*graph.ops, graph.sink):
            if is_editable(op, job):
                self.layers.append(op)
                if op.attrs.get("activation") in (None, "RELU"):
                    self._start(op.output)
            elif op.origin in job.kept or not self._follow(op):
                for x in op.inputs:
                    self._fix(x)
        self.count = len(self._roots)
        roots = np.array([self._root(tie) for tie in range(self.count)])
        self.ties = {x: roots[ties] for x, ties in self.ties.items()}

    def of(self, x: Value) -> Array:
        return self.ties.get(x, np.zeros(channels_of(x), int))

    def _follow(self, op: Op) -> bool:
        """Hands the ties of the operands on to the results, if the operator allows that."""
        is_float = op.outputs and all(y.dtype == FLOAT32 and channels_of(y) for y in op.outputs)
        if not is_float or op.attrs.get("activation") not in (None, "RELU"):
            return False
        if op.kind == "MUL":
            return self._follow_product(op)
        if op.kind in ("CONCATENATION", "SPLIT", "SPLIT_V") and op.attrs["axis"] == op.output.rank - 1:
            ends = np.cumsum([channels_of(y) for y in op.outputs])
            parts = np.split(np.concatenate([self.of(x) for x in op.inputs]), ends[:-1])
            self.ties |= dict(zip(op.outputs, parts, strict=True))
            return True
        if op.kind not in (*_HOMOGENEOUS, *_OF_EQUALS) and not moves_rows(op):
            return False
        tensors, constants = [x for x in reals(op) if not x.constant], [x for x in reals(op) if x.constant]
        if not tensors or any(channels_of(x) != channels_of(op.output) for x in tensors):
            return False
        if constants and op.kind not in ("ADD", "SUB"):  # others need their constants on the tensor's own grid
            return False
        for other in tensors[1:]:
            self._tie(self.of(tensors[0]), self.of(other))
        self.ties |= dict.fromkeys(op.outputs, self.of(tensors[0]))
        self.constants += [(op, constant) for constant in constants]
        return True

    def _follow_product(self, op: Op) -> bool:
        """One operand hands its factors on. Where none can, a scale for each channel takes new ones."""
        for x, other in (op.inputs, op.inputs[::-1]):
            if x is not other and channels_of(x) == channels_of(op.output) and any(map(self._root, self.of(x))):
                self.ties[op.output] = self.ties[x]
                self._fix(other)
                return True
        scale = op.inputs[1]
        if scale.is_constant and is_per_channel(scale) and channels_of(scale) > 1:
            self._start(op.output)
            self.constants.append((op, scale))
        return False

    def _start(self, y: Value) -> None:
        self.ties[y] = np.arange(channels_of(y)) + len(self._roots)
        self._roots += self.ties[y].tolist()

    def _fix(self, x: Value) -> None:
        if x in self.ties:
            self._tie(self.ties[x], np.zeros_like(self.ties[x]))

    def _tie(self, these: Array, those: Array) -> None:
        for pair in zip(these.tolist(), those.tolist(), strict=True):
            low, high = sorted(map(self._root, pair))
            self._roots[high] = low

    def _root(self, tie: int) -> int:
        while (above := self._roots[tie]) != tie:
            self._roots[tie] = self._roots[above]
            tie = above
        return tie


# Stretches the narrow channels of a tensor, which would get few of its steps. The layers around it undo that.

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
