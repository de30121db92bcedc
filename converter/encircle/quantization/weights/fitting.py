"""Fits the rounding of each matrix to what its layer reads on samples: by smoothing, and in 4 bits by GPTQ."""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from encircle.ir import FLOAT32, Array, Constant, Graph, Op, Origin, Value
from encircle.ir.compact_weights import Codes
from encircle.modes import Mode
from encircle.quantization.heuristics import GPTQ_INT4_MAX_INPUTS, GPTQ_INT4_SHRINKAGE
from encircle.quantization.measuring.row_moments import RowMoments
from encircle.quantization.measuring.runner import SampleRunner
from encircle.quantization.weights.gptq import COVARIANCE_BUDGET, fan_in, round_blocks
from encircle.quantization.weights.modes import Rounded, WeightPlan, plan_key, rounded_to_nearest, weights_of
from encircle.quantization.weights.output_layers import is_lookup, output_layers
from encircle.quantization.weights.rounding import BLOCK
from encircle.quantization.weights.smoothing import Smoothed, Smoothing, choose_smoothing


def fit_weights(
    graph: Graph, runner: SampleRunner, mode: Mode, keep_float: Container[Origin], plan: WeightPlan
) -> None:
    """Add the matrices of the main graph to the plan, except shared ones: what suits one reader would hurt the other.

    An output layer may share its matrix with lookups, which undo the smoothing in the rows that they read.
    """
    last = output_layers(graph)
    readers: dict[Value, list[Op]] = {}
    for layer in unplanned_layers(graph, mode, keep_float, plan):
        others = [op for op in layer.inputs[1].users if op is not layer]
        if all(layer in last and is_lookup(op) for op in others):
            readers.setdefault(layer.inputs[0], []).append(layer)

    def takes_gptq(layer: Op) -> bool:
        return mode.takes_gptq and layer not in last and BLOCK <= fan_in(layer) <= GPTQ_INT4_MAX_INPUTS

    probes = [(x, RowMoments(with_products=any(map(takes_gptq, layers)))) for x, layers in readers.items()]
    for x, moments in _measured(graph, runner, probes):
        layers = readers[x]
        centres = all(layer in last for layer in layers)
        smoothing = choose_smoothing(moments, [_matrix(layer) for layer in layers], centres=centres)
        for layer in layers:
            weights = smoothing.of_weights(_matrix(layer)) if smoothing else _matrix(layer)
            bits = 8 if layer in last else mode.weight_bits
            compact = rounded_to_nearest(weights, 0, bits, layer.origin)
            if isinstance(compact, Codes) and compact.bits == 4 and takes_gptq(layer):
                compact = round_blocks(weights, compact, _hessian(moments, smoothing))
            if compact:
                smoothed = _smoothed(layer, smoothing) if smoothing else None
                plan[plan_key(_matrix(layer), 0, mode)] = Rounded(compact.widened(), smoothed)


def unplanned_layers(graph: Graph, mode: Mode, keep_float: Container[Origin], plan: WeightPlan) -> list[Op]:
    """Return the layers of the main graph whose matrices are to be rounded, and that no earlier signature has."""
    layers = [op for op in graph.ops if op.kind == "FULLY_CONNECTED" and op.origin not in keep_float]
    return [layer for layer in layers if weights_of(layer) and plan_key(_matrix(layer), 0, mode) not in plan]


def _matrix(layer: Op) -> Constant:
    assert layer.inputs[1].constant
    return layer.inputs[1].constant


def _measured(
    graph: Graph, runner: SampleRunner, probes: Sequence[tuple[Value, RowMoments]]
) -> Iterator[tuple[Value, RowMoments]]:
    """Yield each tensor with its moments if those are usable, from as many runs as keep the memory bounded."""
    pending = list(probes)
    while pending:
        batch, elements = [], 0
        while pending and elements <= COVARIANCE_BUDGET:
            x, moments = pending.pop(0)
            batch.append((x, moments))
            if moments.with_products and isinstance(x.shape[-1], int):
                elements += x.shape[-1] ** 2
        for (x, _), moments in zip(batch, runner.measure(graph, batch), strict=True):
            moments.flush()
            if moments.is_usable:
                yield x, moments


def _hessian(moments: RowMoments, smoothing: Smoothing | None) -> Array:
    """Return the second moments of the smoothed input. The fewer rows there were, the less their correlations count."""
    hessian = moments.products / moments.count
    if smoothing:
        factors = smoothing.factors.load()
        hessian *= np.outer(factors, factors)
    hessian[np.diag_indices_from(hessian)] *= 1 + GPTQ_INT4_SHRINKAGE * len(hessian) / moments.count
    return hessian


def _smoothed(layer: Op, smoothing: Smoothing) -> Smoothed:
    response = smoothing.mean and Constant.of(_matrix(layer).load() @ smoothing.mean.load(), FLOAT32)
    return Smoothed(smoothing, response)
