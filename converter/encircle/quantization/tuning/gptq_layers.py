"""Rounds each layer's weights for the inputs that it meets, and moves the mean error into its bias."""

import math
from collections.abc import Iterator

import numpy as np

from encircle.ir.dtypes import INT8, Array
from encircle.ir.graph import Graph, Op, Value
from encircle.quantization.calibration.int8_weights import STEPS, weight_scales
from encircle.quantization.calibration.job import Job, Weights
from encircle.quantization.calibration.scales import Grids
from encircle.quantization.calibration.statistics import Moments, Window
from encircle.quantization.kernels.weighted_layers import channels_of
from encircle.quantization.tuning.float_layers import bias_of, is_editable
from encircle.quantization.weights.gptq import round_with_feedback

_MOST_INPUTS = 3072
"""A covariance grows with the square of this. Wider layers only get their bias corrected."""
_LEAST_WINDOWS, _WINDOWS_PER_INPUT = 2048, 4
_FEWEST_ROWS = 16
"""A mean of fewer, like a covariance of fewer rows than inputs, would fit the samples and nothing else."""
_AT_ONCE = 2**26
"""The elements of all covariances that one run over the samples gathers."""


def round_for_inputs(graph: Graph, job: Job) -> bool:
    grids = Grids(graph, job.plan, job)
    readers: dict[tuple[Value, Window], list[Op]] = {}
    for op in job.plan.types:
        if is_editable(op, job) and op.kind != "TRANSPOSE_CONV":
            readers.setdefault((op.inputs[0], _window(op)), []).append(op)
    for probes in _batches(list(readers), job.bench.learned):
        for (x, _), moments in zip(probes, job.bench.measure(graph, probes), strict=True):
            if (
                moments.count >= _FEWEST_ROWS
                and np.isfinite(moments.products).all()
                and np.isfinite(moments.mean).all()
            ):
                for layer in readers[x, moments.window]:
                    _round(
                        layer, moments, weight_scales(layer, layer.inputs[1].array, grids.operands[layer][x], job), job
                    )
    return bool(job.plan.weights)


def _window(layer: Op) -> Window:
    x, weights = layer.inputs[:2]
    if layer.kind == "FULLY_CONNECTED":
        return Window()
    assert weights.constant
    _, height, width, depth = weights.constant.shape
    groups = channels_of(x) if layer.kind == "DEPTHWISE_CONV_2D" else channels_of(x) // depth
    return Window(
        (height, width), layer.attrs["strides"], layer.attrs["dilations"], layer.attrs["padding"] == "SAME", groups
    )


def _batches(inputs: list[tuple[Value, Window]], samples: int) -> Iterator[list[tuple[Value, Moments]]]:
    batch: list[tuple[Value, Moments]] = []
    elements = 0
    for x, window in inputs:
        width = math.prod(window.size) * channels_of(x) // window.groups
        each_run = math.ceil(max(_LEAST_WINDOWS, _WINDOWS_PER_INPUT * min(width, _MOST_INPUTS)) / samples)
        batch.append((x, Moments(window, each_run, with_covariance=1 < width <= _MOST_INPUTS)))
        elements += window.groups * width**2 if width <= _MOST_INPUTS else 0
        if elements > _AT_ONCE:
            yield batch
            batch, elements = [], 0
    yield batch


def _round(layer: Op, moments: Moments, scales: Array, job: Job) -> None:
    weights, outputs = layer.inputs[1].array, channels_of(layer.output)
    is_depthwise = layer.kind == "DEPTHWISE_CONV_2D"
    by_output = weights.reshape(-1, outputs).T if is_depthwise else weights.reshape(outputs, -1)
    exact = (by_output / scales[:, None]).reshape(moments.window.groups, -1, by_output.shape[1])
    is_known = moments.with_covariance and moments.count >= by_output.shape[1]
    steps = round_with_feedback(exact, moments.covariance, _nearest) if is_known else np.rint(exact)
    lost = ((exact - steps) @ moments.mean.mT).ravel() * scales
    stored = steps.reshape(outputs, -1).T if is_depthwise else steps
    job.plan.weights[layer] = Weights(stored.reshape(weights.shape).astype(INT8, order="C"), scales)
    job.plan.biases[layer] = bias_of(layer) + lost


def _nearest(steps: Array, place: int) -> Array:
    rounded: Array = np.rint(steps).clip(-STEPS, STEPS)
    return rounded
