"""Stretches the narrow channels of a tensor, which would get few quantized values under its one scale.

The weights of the layers before the tensor apply the factors, and those of the layers after it undo them.
"""

import numpy as np

from encircle.analysis.patterns import is_per_channel
from encircle.ir import FLOAT32, Array, Graph, Op, Value
from encircle.quantization import heuristics
from encircle.quantization.calibration.ranges import gate_floor
from encircle.quantization.calibration.state import Calibration
from encircle.quantization.qparams import CHANNEL_AXES, along_axis, channels_of, float_inputs
from encircle.quantization.tuning.float_layers import (
    bias_of,
    float_constant,
    has_one_scale,
    is_editable,
    moves_rows,
    set_weights,
    unname,
)

_HOMOGENEOUS = ("RELU", "LEAKY_RELU", "ABS", "MAX_POOL_2D")
"""For these operators f(s * x) = s * f(x), if s is positive."""
_JOINTLY_HOMOGENEOUS = ("ADD", "SUB", "MAXIMUM", "MINIMUM")
"""For these operators f(s * x, s * y) = s * f(x, y), if s is positive."""


class _ChannelGroups:
    """Groups the channels of all tensors that must have the same factor, by union-find.

    `groups` gives each channel the number of its group, below `count`. Group 0 cannot take a factor. The factors go
    into the `layers`, and into the `constants`, which get those of their operator's result.
    """

    def __init__(self, graph: Graph, calib: Calibration) -> None:
        self.groups: dict[Value, Array] = {}
        self.layers: list[Op] = []
        self.constants: list[tuple[Op, Value]] = []
        self._roots = [0]
        for op in (*graph.ops, graph.sink):
            if is_editable(op, calib):
                self.layers.append(op)
                if op.activation in (None, "RELU"):
                    self._start(op.output)
            elif op.origin in calib.keep_float or not self._follow(op):
                for x in op.inputs:
                    self._pin(x)
        self.count = len(self._roots)
        roots = np.array([self._root(group) for group in range(self.count)])
        self.groups = {x: roots[groups] for x, groups in self.groups.items()}

    def of(self, x: Value) -> Array:
        return self.groups.get(x, np.zeros(channels_of(x), int))

    def _follow(self, op: Op) -> bool:
        """Pass the groups of the inputs on to the results, and return whether the operator allows that."""
        is_float = op.outputs and all(y.dtype == FLOAT32 and channels_of(y) for y in op.outputs)
        if not is_float or op.activation not in (None, "RELU"):
            return False
        if op.kind == "MUL":
            return self._follow_product(op)
        if op.kind in ("CONCATENATION", "SPLIT", "SPLIT_V") and op.attrs["axis"] == op.output.rank - 1:
            ends = np.cumsum([channels_of(y) for y in op.outputs])
            parts = np.split(np.concatenate([self.of(x) for x in op.inputs]), ends[:-1])
            self.groups |= dict(zip(op.outputs, parts, strict=True))
            return True
        if op.kind not in (*_HOMOGENEOUS, *_JOINTLY_HOMOGENEOUS) and not moves_rows(op):
            return False
        tensors = [x for x in float_inputs(op) if not x.constant]
        constants = [x for x in float_inputs(op) if x.constant]
        if not tensors or any(channels_of(x) != channels_of(op.output) for x in tensors):
            return False
        if constants and op.kind not in ("ADD", "SUB"):  # In others, constants share the tensor's scale.
            return False
        for other in tensors[1:]:
            self._unite(self.of(tensors[0]), self.of(other))
        self.groups |= dict.fromkeys(op.outputs, self.of(tensors[0]))
        self.constants += [(op, constant) for constant in constants]
        return True

    def _follow_product(self, op: Op) -> bool:
        """Pass the groups of one input on. If neither has any, a constant for each channel can start new groups."""
        for x, other in (op.inputs, op.inputs[::-1]):
            if x is not other and channels_of(x) == channels_of(op.output) and any(map(self._root, self.of(x))):
                self.groups[op.output] = self.groups[x]
                self._pin(other)
                return True
        scale = op.inputs[1]
        if scale.is_constant and is_per_channel(scale) and channels_of(scale) > 1:
            self._start(op.output)
            self.constants.append((op, scale))
        return False

    def _start(self, y: Value) -> None:
        self.groups[y] = np.arange(channels_of(y)) + len(self._roots)
        self._roots += self.groups[y].tolist()

    def _pin(self, x: Value) -> None:
        if x in self.groups:
            self._unite(self.groups[x], np.zeros_like(self.groups[x]))

    def _unite(self, these: Array, those: Array) -> None:
        for pair in zip(these.tolist(), those.tolist(), strict=True):
            low, high = sorted(map(self._root, pair))
            self._roots[high] = low

    def _root(self, group: int) -> int:
        while (above := self._roots[group]) != group:
            self._roots[group] = self._roots[above]
            group = above
        return group


def equalize_channels(graph: Graph, calib: Calibration) -> bool:
    channels = _ChannelGroups(graph, calib)
    extremes = calib.observations.extremes
    tensors = {x: groups for x, groups in channels.groups.items() if groups.any() and x in extremes}
    if not tensors:
        return False
    ranges = np.zeros(channels.count)
    for x, groups in tensors.items():
        np.maximum.at(ranges, groups, relative_ranges(x, calib))
    strength = heuristics.EQUALIZATION_STRENGTH
    factors = np.maximum(ranges, heuristics.EQUALIZATION_MAX_FACTOR ** (-1 / strength)) ** -strength
    factors[0] = 1
    if layers := [layer for layer in channels.layers if has_one_scale(layer, calib)]:
        for _ in range(heuristics.EQUALIZATION_SWEEPS):
            factors = _balanced(layers, channels, factors, ranges)
    factors = factors.astype(np.float32)
    _apply(channels, factors)
    extremes |= {x: extremes[x].times(factors[groups]) for x, groups in tensors.items()}  # This spares a run.
    return bool((factors != 1).any())


def relative_ranges(x: Value, calib: Calibration) -> Array:
    """Return each channel's range as a fraction of the widest, counting only values that its readers tell apart."""
    found = calib.observations.extremes[x]
    widths = found.high - np.maximum(found.low, gate_floor(x))
    return np.minimum(_relative(widths) + heuristics.EQUALIZATION_PRIOR_ROWS / max(found.rows, 1), 1)


def _relative(widths: Array) -> Array:
    """Divide by the largest. Return ones if that is 0 or infinite, so that the tensor stays as it is."""
    widest = widths.max()
    return widths / widest if 0 < widest < np.inf else np.ones_like(widths)


def _balanced(layers: list[Op], channels: _ChannelGroups, factors: Array, ranges: Array) -> Array:
    """Return factors that also suit these layers, whose weights have one scale (Nagel et al. 2019).

    A factor widens a channel's weights in one layer and narrows them in the next. It moves to where both fill the same
    fraction of their layer's range.
    """
    grown, shrunk, rows = ranges * factors, np.zeros(channels.count), np.zeros(channels.count)
    for layer in layers:
        sources, results = channels.of(layer.inputs[0]), channels.of(layer.output)
        weights = _relative(np.abs(_rescaled(layer, factors[sources], factors[results])))
        np.maximum.at(rows, *_largest_by(weights, _along_outputs(layer, results)))
        np.maximum.at(shrunk, *_largest_by(weights, _along_inputs(layer, sources)))
    grown = np.where(rows > 0, np.sqrt(rows * grown), grown)
    moves = (shrunk > 0) & (grown > 0)
    moves[0] = False
    balanced: Array = factors * np.sqrt(np.divide(shrunk, grown, out=np.ones_like(grown), where=moves))
    return balanced.clip(heuristics.EQUALIZATION_MAX_FACTOR**-2, heuristics.EQUALIZATION_MAX_FACTOR**2)


def _largest_by(weights: Array, groups: Array) -> tuple[Array, Array]:
    """Return the `groups`, which broadcast over the weights, and the largest weight that each meets."""
    shape = (1,) * (weights.ndim - groups.ndim) + groups.shape
    return groups.ravel(), weights.max(tuple(axis for axis, size in enumerate(shape) if size == 1)).ravel()


def _along_outputs(layer: Op, vector: Array) -> Array:
    return along_axis(vector, CHANNEL_AXES[layer.kind], layer.inputs[1].rank)


def _along_inputs(layer: Op, vector: Array) -> Array:
    """Reshape a vector with an entry for each input channel so that it broadcasts over the weights."""
    outputs, depth = channels_of(layer.output), channels_of(layer.inputs[1])
    if layer.kind == "DEPTHWISE_CONV_2D":
        return vector.repeat(outputs // len(vector))
    groups = len(vector) // depth
    return vector if groups == 1 else vector.reshape(groups, 1, 1, depth).repeat(outputs // groups, 0)


def _rescaled(layer: Op, sources: Array, results: Array) -> Array:
    weights: Array = layer.inputs[1].array * _along_outputs(layer, results) / _along_inputs(layer, sources)
    return weights


def _apply(channels: _ChannelGroups, factors: Array) -> None:
    for layer in channels.layers:
        sources, results = factors[channels.of(layer.inputs[0])], factors[channels.of(layer.output)]
        if (sources != 1).any() or (results != 1).any():
            set_weights(layer, _rescaled(layer, sources, results), bias_of(layer) * results)
    for op, constant in channels.constants:
        if ((results := factors[channels.of(op.output)]) != 1).any():
            op.replace_input(constant, float_constant(constant.array * results))
    for x, groups in channels.groups.items():
        if (factors[groups] != 1).any():
            unname(x)
