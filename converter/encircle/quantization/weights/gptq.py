"""Rounds a layer's weights one input at a time, and lets the later ones make up for the error so far.

This is GPTQ (Frantar et al. 2022), in the form that needs no inverse (LDLQ, Chee et al. 2023). It serves int8 weights
with a scale for each channel and int4 weights in blocks alike.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from encircle.ir import INT8, Array, Constant, Graph, Op, Value
from encircle.ir.compact_weights import Codes, spread
from encircle.quantization.heuristics import GPTQ_DAMPING
from encircle.quantization.measuring.runner import SampleRunner
from encircle.quantization.measuring.statistics import Moments, Window
from encircle.quantization.qparams import CHANNEL_AXES, channels_of
from encircle.quantization.weights.rounding import INT8_MAX, nearest_integers, row_chunks

COVARIANCE_BUDGET = 2**26
"""One run over the samples gathers covariances of about this many elements in all."""
_CHUNK = 2**24
"""So many weights are rounded at a time."""
_INPUTS_PER_UPDATE = 32
"""The errors so far reach this many inputs in one matrix product."""


def fan_in(layer: Op) -> int:
    """Return the number of inputs in each sum of a layer with constant weights."""
    weights = layer.inputs[1].constant
    assert weights
    return math.prod(weights.shape) // weights.shape[CHANNEL_AXES[layer.kind]]


def input_moments(
    graph: Graph, runner: SampleRunner, layers: Iterable[Op], max_inputs: int, per_sample: Callable[[int], int]
) -> Iterator[tuple[Op, Moments]]:
    """Yield each layer with the moments of its input, unless that is empty or not finite on the samples.

    A layer with a fan-in above `max_inputs` gets only the mean. `per_sample` maps a fan-in to the windows to pick.
    """
    readers: dict[tuple[Value, Window], list[Op]] = {}
    for layer in layers:
        readers.setdefault((layer.inputs[0], _window(layer)), []).append(layer)
    pending = list(readers)
    while pending:
        probes: list[tuple[Value, Moments]] = []
        elements = 0
        while pending and elements <= COVARIANCE_BUDGET:
            x, window = pending.pop(0)
            inputs = fan_in(readers[x, window][0])
            probes.append((x, Moments(window, per_sample(inputs), with_covariance=1 < inputs <= max_inputs)))
            if inputs <= max_inputs:
                elements += window.groups * inputs**2
        for (x, _), moments in zip(probes, runner.measure(graph, probes), strict=True):
            if moments.count and np.isfinite(moments.products).all() and np.isfinite(moments.mean).all():
                yield from ((layer, moments) for layer in readers[x, moments.window])


def _window(layer: Op) -> Window:
    x, weights = layer.inputs[:2]
    if layer.kind == "FULLY_CONNECTED":
        return Window()
    assert weights.constant
    _, height, width, depth = weights.constant.shape
    groups = channels_of(x) if layer.kind == "DEPTHWISE_CONV_2D" else channels_of(x) // depth
    attrs = layer.attrs
    return Window((height, width), attrs["strides"], attrs["dilations"], attrs["padding"] == "SAME", groups)


def as_matrices(layer: Op, weights: Array, groups: int) -> Array:
    """Reshape an array like the layer's weights to [groups, outputs, inputs], the order of `Moments`."""
    return np.moveaxis(weights, CHANNEL_AXES[layer.kind], 0).reshape(groups, -1, fan_in(layer))


def round_layer(layer: Op, nearest: Codes, hessian: Array) -> Codes:
    """Return int8 weights with the scales of `nearest`, rounded for the layer's [groups, inputs, inputs] Hessian."""
    weights, scales, axis = layer.inputs[1].array, nearest.scales.load(), CHANNEL_AXES[layer.kind]
    matrices = as_matrices(layer, weights / scales, len(hessian))  # One scale serves a whole row, so it is the unit.
    codes = round_with_feedback(matrices, hessian, lambda column, _: np.rint(column).clip(-INT8_MAX, INT8_MAX))
    codes = np.moveaxis(codes.reshape(np.moveaxis(weights, axis, 0).shape), 0, axis)
    return replace(nearest, codes=Constant.of(codes.astype(INT8, order="C", copy=False)))


def round_blocks(weights: Constant, nearest: Codes, hessian: Array) -> Codes:
    """Return a matrix in the blocks and with the scales of `nearest`, rounded for this [inputs, inputs] Hessian."""
    numbers, scales = weights.load(), nearest.scales.load()
    parts = [_round_blocks(numbers[rows], scales[rows], hessian, nearest) for rows in row_chunks(numbers, _CHUNK)]
    return replace(nearest, codes=Constant.of(np.ascontiguousarray(np.concatenate(parts))))


def _round_blocks(weights: Array, scales: Array, hessian: Array, nearest: Codes) -> Array:
    by_block = np.ascontiguousarray(scales.T)

    def round_column(column: Array, index: int) -> Array:
        scale = by_block[index // nearest.block[1]]
        rounded: Array = nearest_integers(column / scale, nearest.bits) * scale
        return rounded

    rounded = round_with_feedback(weights, hessian, round_column)
    return nearest_integers(rounded / spread(scales, nearest.block, weights.shape), nearest.bits).astype(INT8)


def round_with_feedback(weights: Array, hessian: Array, round_column: Callable[[Array, int], Array]) -> Array:
    """Round weights [..., outputs, inputs] so that inputs with these second moments meet the least error.

    `round_column(column, index)` returns the representable numbers nearest to the weights of the input `index`.
    """
    variances = np.diagonal(hessian, axis1=-2, axis2=-1)
    # The largest inputs go first, while most others are left to make up for their error.
    order = np.argsort(-variances.reshape(-1, weights.shape[-1]).sum(0))
    feedback = _feedback_matrix(hessian[..., order, :][..., order])
    exact = np.ascontiguousarray(weights.mT[..., order, :], np.float32)
    rounded, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, len(order), _INPUTS_PER_UPDATE):
        batch = slice(start, start + _INPUTS_PER_UPDATE)
        updated = exact[..., batch, :] + feedback[..., batch, :start] @ errors[..., :start, :]
        for turn, index in enumerate(order[batch], start):
            recent = feedback[..., turn : turn + 1, start:turn] @ errors[..., start:turn, :]
            rounded[..., index, :] = round_column(updated[..., turn - start, :] + recent[..., 0, :], index)
            errors[..., turn, :] = exact[..., turn, :] - rounded[..., index, :]
    return rounded.mT


def _feedback_matrix(hessian: Array) -> Array:
    """Return the matrix whose entry [i, j] is the fraction of weight j's error that goes to the later weight i."""
    size = hessian.shape[-1]
    mean_variance = np.trace(hessian, axis1=-2, axis2=-1)[..., None, None] / size
    damped = hessian / np.where(mean_variance > 0, mean_variance, np.inf) + GPTQ_DAMPING * np.eye(size)
    upper = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1]
    return np.ascontiguousarray(upper.mT / np.diagonal(upper, axis1=-2, axis2=-1)[..., None], np.float32)
